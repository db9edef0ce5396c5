from ageval.extensions import AgentContext, Command, Executor, Message, Options, Request, Turn, run_command


class ReaderOptions(Options):
    file: str = "notes.txt"


class Reader:
    """Reads one file in the workspace, shows it to the model, and gives the model's answer."""

    def __init__(self, context: AgentContext, options: ReaderOptions) -> None:
        self._context = context
        self._options = options

    async def take_turn(self, turn: Turn) -> None:
        context, conversation = self._context, turn.conversation
        notes = await run_command(context.environment, Command(["cat", self._options.file]))
        conversation.messages.append(Message(role="user", content=f"Notes: {notes.stdout}", step=turn.step))
        reply = await context.model.complete(Request(context.settings, conversation.name, conversation.context()))
        conversation.messages.append(reply.model_copy(update={"step": turn.step}))

    async def close(self) -> None:
        pass


READER = Executor(ReaderOptions, Reader, shows_calls=False)

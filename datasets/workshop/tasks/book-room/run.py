"""Passes words between the agent and the caller until she hangs up."""

from lib.caller import OPENING, Caller

from ageval_sdk import RunContext

MOST_TURNS = 8


async def run(ctx: RunContext) -> None:
    caller = Caller()
    said: str | None = (ctx.task_root / "prompts" / "desk.md").read_text(encoding="utf-8") + OPENING
    async with ctx.agent.session("solver", max_turns=MOST_TURNS) as desk:
        for _ in range(MOST_TURNS):
            if said is None:
                break
            answer = await desk.invoke(said)
            if not answer["ok"]:
                break
            said = caller.reply(answer["text"], is_booked=(ctx.workspace_root / "booking.json").is_file())

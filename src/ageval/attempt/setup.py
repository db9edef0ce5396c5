"""Sets up a workspace with a task's own script, and applies a solution that no agent is there to apply."""

from collections.abc import Sequence
from dataclasses import dataclass

from ageval.agents.builtin import apply_solution
from ageval.attempt.context import AttemptContext
from ageval.attempt.plan import WorkspaceSetup
from ageval.environments import commands
from ageval.environments.protocol import Command, Environment
from ageval.errors import AttemptError
from ageval.files import Entry, walk

SETUP_SCRIPT = "setup.sh"


@dataclass(frozen=True)
class ScriptedSetup(WorkspaceSetup):
    solution: tuple[Entry, ...] | None = None
    """Applied at once, for a task in which the oracle gets no turn."""
    image_has_files: bool = False
    """The workspace is a folder of the image, so it holds more than `files`."""

    async def prepare(self, context: AttemptContext, environment: Environment) -> Sequence[Entry]:
        before = await super().prepare(context, environment)
        if self.script_files:
            await self._run_script(context, environment)
        if self.solution is not None:
            context.logs["solution"] = await apply_solution(environment, self.solution, context.parameter_variables)
        if self.script_files or self.solution is not None or self.image_has_files:
            await environment.get(environment.layout.workspace, context.scratch / "before")
            return list(walk(context.scratch / "before"))
        return before

    async def _run_script(self, context: AttemptContext, environment: Environment) -> None:
        folder = f"{environment.layout.root}/environment"
        await environment.put(self.script_files, folder)
        command = Command(["sh", SETUP_SCRIPT], cwd=folder, variables=context.parameter_variables)
        ran = await commands.run(environment, command)
        context.logs[SETUP_SCRIPT] = ran.output
        if ran.exit_code:
            script = next(entry.source for entry in self.script_files if entry.name == SETUP_SCRIPT)
            content = script if isinstance(script, bytes) else script.read_bytes()
            hint = "; it has Windows line endings" if b"\r\n" in content else ""
            message = f"{SETUP_SCRIPT} ended with exit code {ran.exit_code}{hint}\n{ran.output[-1000:]}"
            raise AttemptError("environment_setup_failed", message.strip())

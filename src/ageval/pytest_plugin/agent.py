"""The agent that `build_agent` makes: the engine's tool loop, with Python functions and bash as its tools."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

import pytest

from ageval.agents.bash import run_bash
from ageval.agents.loop import ToolLoop
from ageval.agents.protocol import Turn, take_timed_turn
from ageval.agents.tools import BASH, Returned, Tool
from ageval.environments.choice import choose_kind
from ageval.environments.protocol import EnvironmentSpec
from ageval.environments.shell import Shell
from ageval.environments.start import AUTO, ENVIRONMENTS, LIGHT_SANDBOX, start_environment
from ageval.errors import AgentFailure, InputError, suggest
from ageval.models.config import model_id
from ageval.models.live import LiveModel, check_ready
from ageval.models.protocol import Model, ModelSettings
from ageval.models.script import SCRIPTED, ScriptedModel, load_script
from ageval.patterns import Pattern
from ageval.pytest_plugin import background
from ageval.pytest_plugin.functions import Caller, function_tool, in_thread_serving, on_loop
from ageval.pytest_plugin.telling import conversation_text
from ageval.transcript import Message, ToolCall, Transcript

BASH_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class AgentOptions:
    model: str | None = None
    base_url: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    response_script: str | Path | None = None
    """Stands in for the model. A relative path starts at the test's own folder."""
    system_prompt: str = "You are a careful assistant. Use your tools to do what the user asks."
    tools: Sequence[Callable[..., Any] | Literal["bash"]] = ("bash",)
    deny: Sequence[str] | Mapping[str, Any] = ()
    """Names of tools, or a mapping from a name to the pattern of the arguments that are denied."""
    environment: str = "auto"
    network: bool = False
    max_rounds: int = 20
    timeout_seconds: float | None = 300
    """For each turn."""

    def __post_init__(self) -> None:
        if isinstance(self.tools, str) or callable(self.tools):
            raise TypeError(f"`tools` must be a list, such as [{self.tools!r}]")


class BuiltAgent:
    """Call it with a prompt, or await `invoke_async`. Each prompt continues the one conversation."""

    def __init__(self, options: AgentOptions, work_dir: Path, test: pytest.Item) -> None:
        self.transcript = Transcript()
        self._conversation = self.transcript.begin("solver")
        if options.system_prompt:
            self._conversation.messages.append(Message(role="system", content=options.system_prompt))
        self._options, self._work_dir, self._test = options, work_dir, test
        self._caller: Caller | None = None
        self._shell: Shell | None = None
        self._started = AsyncExitStack()
        tools = [self._tool(each) for each in options.tools]
        self._denied = _denied(options.deny, [tool.schema.name for tool in tools])
        model, settings = _model(options, test.path.parent)
        self._loop = ToolLoop(model, settings, tools, max_rounds=options.max_rounds, show_exit_code=True)

    @property
    def messages(self) -> list[Message]:
        return self._conversation.messages

    def __call__(self, prompt: str) -> str:
        """Take a turn, and return the answer."""
        __tracebackhide__ = True
        jobs: SimpleQueue[background.Job | None] = SimpleQueue()
        return background.finish(self._turn(prompt, in_thread_serving(jobs)), jobs)

    async def invoke_async(self, prompt: str) -> str:
        __tracebackhide__ = True
        return await asyncio.wrap_future(background.start(self._turn(prompt, on_loop(asyncio.get_running_loop()))))

    def close(self) -> None:
        background.finish(self._started.aclose())

    async def _turn(self, prompt: str, caller: Caller) -> str:
        if self._caller:
            raise RuntimeError("this agent is already taking a turn; build one agent for each concurrent prompt")
        self._caller, earlier = caller, len(self.messages)
        self.messages.append(Message(role="user", content=prompt))
        seconds = self._options.timeout_seconds
        try:
            await take_timed_turn(
                self._loop,
                Turn(self._conversation, denial=self._denial),
                deadline=None if seconds is None else asyncio.get_running_loop().time() + seconds,
                on_timeout=self._timed_out,
            )
        finally:
            self._caller = None
            self._test.add_report_section("call", "ageval conversation", conversation_text(self.messages[earlier:]))
        return self.messages[-1].text

    def _timed_out(self) -> AgentFailure:
        reason = f"the agent had no answer after {self._options.timeout_seconds:g} seconds"
        return AgentFailure(reason, limit="timeout_seconds")

    def _denial(self, call: ToolCall) -> str | None:
        pattern = self._denied.get(call.name)
        return f"this call to {call.name} is not allowed" if pattern and pattern.matches(call.arguments) else None

    def _tool(self, wanted: Callable[..., Any] | Literal["bash"]) -> Tool:
        if wanted == "bash":
            return Tool(BASH, functools.partial(self._bash, _environment_kind(self._options)))
        return function_tool(wanted, self._call_in_test)

    async def _call_in_test(self, function: Callable[[], Any]) -> Any:
        assert self._caller
        return await self._caller(function)

    async def _bash(self, kind: str, call: ToolCall) -> Returned:
        if self._shell is None:
            network = "bridge" if self._options.network else "none"
            environment = await start_environment(EnvironmentSpec(kind, network=network, host_workspace=self._work_dir))
            self._started.push_async_callback(environment.close)
            self._shell = Shell(environment)
            self._started.push_async_callback(self._shell.close)
        return await run_bash(self._shell, call, limit_seconds=BASH_SECONDS)


def _model(options: AgentOptions, test_folder: Path) -> tuple[Model, ModelSettings]:
    if options.response_script:
        return ScriptedModel(load_script(test_folder / options.response_script)), ModelSettings(SCRIPTED)
    settings = ModelSettings(model_id(options.model or ""), base_url=options.base_url, options=options.sampling)
    check_ready([settings], need_price=False)
    return LiveModel(), settings


def _environment_kind(options: AgentOptions) -> str:
    if options.environment != AUTO:
        ENVIRONMENTS.get(options.environment)
    try:
        return choose_kind(options.environment, live_shell=not options.response_script, prefer=LIGHT_SANDBOX)
    except InputError as error:
        fix = "`ageval doctor` says what is missing; AGEVAL_INTEG_ENVIRONMENT=local accepts a shell with no sandbox"
        raise InputError.of(error.problems[0].cause, fix=fix) from None


def _denied(deny: Sequence[str] | Mapping[str, Any], tools: Sequence[str]) -> dict[str, Pattern]:
    if twice := [name for name in tools if tools.count(name) > 1]:
        raise InputError.of(f"two tools are named {twice[0]!r}", fix="rename one of them")
    rules = deny if isinstance(deny, Mapping) else dict.fromkeys([deny] if isinstance(deny, str) else deny)
    for name, pattern in rules.items():
        if name not in tools:
            raise InputError.of(f"`deny` names {name!r}, which is not one of the tools", fix=suggest(name, tools))
        if not isinstance(pattern, Mapping | None):
            fix = "write a pattern over the arguments, such as {'command': {'contains': 'rm '}}"
            raise InputError.of(f"`deny` has {pattern!r} for {name!r}, which no call can match", fix=fix)
    return {name: Pattern(pattern or {}) for name, pattern in rules.items()}

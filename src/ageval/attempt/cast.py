"""Who plays each of a task's roles."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, replace
from typing import Any

from ageval.agents.builtin import SOLUTION_RESPONSES, SOLUTION_SCRIPT
from ageval.agents.protocol import AGENTS, TOOL_LOOP, Executor, Options
from ageval.case.rules import beyond_outside_agents
from ageval.dataset.binding import RoleProfile
from ageval.dataset.entries import below
from ageval.dataset.harbor.task import HarborTask
from ageval.dataset.task import Task
from ageval.errors import InputError, Location
from ageval.files import Entry
from ageval.models.config import ModelConfig, merge
from ageval.models.protocol import ModelSettings, Price
from ageval.models.script import Script, load_script


@dataclass(frozen=True)
class Player:
    name: str
    """What records call the agent."""
    executor_name: str
    options: Options
    settings: ModelSettings
    script: Script | None = None
    overlays: tuple[Entry, ...] = ()
    solution: tuple[Entry, ...] | None = None
    names_model: bool = True
    config: ModelConfig = dataclasses.field(default_factory=ModelConfig)

    @functools.cached_property
    def executor(self) -> Executor[Any]:
        return AGENTS.get(self.executor_name)

    @property
    def is_live(self) -> bool:
        return self.executor.calls_model and self.script is None and (self.names_model or self.executor.needs_model)

    @property
    def needs_sandbox(self) -> bool:
        """Nobody knows beforehand which commands it will run."""
        return self.executor.calls_model and self.executor.runs_commands and self.script is None


def player_for(task: Task, role: str | None, binding: RoleProfile, price: Price | None) -> Player:
    """`role` is None for the agent of a task that has no roles."""
    case = task.case if role and role == task.roles[0] else None
    chosen = binding.model.standalone() if binding.model.name else binding.model
    config = merge(case.model, chosen) if case else chosen
    config = replace(config, price=config.price or price)
    settings = config.resolve(needs_price=bool(case and case.needs_price))
    if binding.executor == "oracle":
        return replace(_oracle(task, settings, plays_scripts=role is not None), config=config)
    executor = AGENTS.get(binding.executor)
    executor.check(binding.options)
    is_outsider = executor.calls_model and executor.runs_commands and binding.executor != TOOL_LOOP
    if case and is_outsider and (problems := beyond_outside_agents(case, shows_calls=executor.shows_calls)):
        raise InputError(*problems)
    if case and executor.calls_model and not executor.runs_commands and case.tools:
        cause = f"the {binding.executor} executor makes one model call, and cannot use the case's tools"
        raise InputError(case.document.problem(("context", "tools"), cause, fix="run with `--agent yama`"))
    path = binding.script_for(task.folder, task.dataset_root)
    if path is None and case and not (binding.model.name or binding.model.base_url):
        path = case.response_script
    script = load_script(path, task.parameters) if path and executor.calls_model else None
    name = binding.label or _name_of(binding)
    return Player(
        name,
        binding.executor,
        binding.options,
        settings,
        script,
        binding.overlays,
        names_model=binding.model.name is not None,
        config=config,
    )


def has_solution(task: Task) -> bool:
    if isinstance(task, HarborTask):
        return all(step.solution for step in task.steps)
    return any(entry.name.startswith("solution/") for entry in task.entries)


def _name_of(binding: RoleProfile) -> str:
    entry = getattr(binding.options, "entry", None)
    return f"{binding.executor}:{entry}" if entry else binding.executor


def _oracle(task: Task, settings: ModelSettings, *, plays_scripts: bool) -> Player:
    solution = task.folder / "solution"
    if plays_scripts and task.has(f"solution/{SOLUTION_RESPONSES}"):
        return Player(
            "oracle", TOOL_LOOP, Options(), settings, load_script(solution / SOLUTION_RESPONSES, task.parameters)
        )
    if not has_solution(task):
        fix = f"add solution/{SOLUTION_SCRIPT}, solution/{SOLUTION_RESPONSES}, or the finished files"
        raise InputError.of(
            "the oracle has no solution to apply", fix=fix, at=Location(task.folder), code="no_solution"
        )
    return Player("oracle", "oracle", Options(), settings, solution=below(task.entries, "solution"))

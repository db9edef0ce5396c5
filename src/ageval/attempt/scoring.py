"""Runs the evaluator in an environment that the agent never touched."""

from __future__ import annotations

import asyncio
import dataclasses
from pathlib import Path
from typing import Any, Self

from ageval import secrets
from ageval.attempt import handover
from ageval.attempt.apart import Apart, exec_result
from ageval.attempt.collect import artifacts_in
from ageval.attempt.drive import case_for_scripts
from ageval.attempt.script import SDK, WORKER, Refusal, ScriptRaised, call_script
from ageval.attempt.sessions import Sessions
from ageval.attempt.verdict import evaluation_from
from ageval.attempt.work import Work
from ageval.environments import commands
from ageval.environments.protocol import Command, Environment, EnvironmentSpec
from ageval.records.models import Evaluation

_HAS_PYTHON = Command(["python3", "-S", "-c", "import sys; sys.exit(sys.version_info < (3, 9))"], needs_eof=False)


class Scoring:
    """Leaving the `with` block releases every environment that it started."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._starting: list[asyncio.Task[Environment]] = []
        self._main: asyncio.Task[Environment] | None = None
        self._named: dict[str, asyncio.Task[Environment]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for starting in self._starting:
            self._work.venue.release(starting)

    def start_early(self) -> None:
        """Start the scoring environment while the agent works. It stays empty until the agent is gone."""
        if self._work.plan.task.evaluator and not self._main:
            self._main = self._start(self._work.plan.scoring)

    async def evaluate(self) -> None:
        work = self._work
        if work.failure or not work.plan.task.evaluator:
            return
        if missing := self._missing_inputs():
            work.evaluation = _failed(f"the agent left no {missing}")
            return
        self.start_early()
        assert self._main is not None
        main = await self._main
        home = await self._home_for_evaluator(main)
        in_container = home.isolation.environment == "docker"
        await handover.hand_over(
            work, main, handover.evaluator_files(work.plan.task) if in_container and home is main else ()
        )
        if in_container and home is not main:
            await handover.hand_over(work, home, handover.evaluator_files(work.plan.task))
        if work.isolation:
            work.isolation = work.isolation.model_copy(
                update={
                    "scored_in": "separate_container" if in_container else "separate_process",
                    "scoring_image_id": home.isolation.image_id,
                    "scoring_container_id": home.isolation.container_id,
                }
            )
        work.evaluation = await self._verdict(home, home if in_container else main)

    async def _home_for_evaluator(self, main: Environment) -> Environment:
        spec, known = self._work.plan.scoring, self._work.venue.images_with_python
        if spec.kind == "bubblewrap":
            return await self._start(EnvironmentSpec("local", host_workspace=main.host_workspace))
        if spec.kind != "docker" or spec.image is None:
            return main
        if (image_id := main.isolation.image_id) not in known:
            known[image_id] = (await commands.run(main, _HAS_PYTHON)).exit_code == 0
            await main.stop_processes()
        return main if known[image_id] else await self._start(dataclasses.replace(spec, image=None))

    async def _verdict(self, home: Environment, holder: Environment) -> Evaluation:
        """The evaluator runs in `home`, and finds the outputs in the folders of `holder`."""
        work, task, layout = self._work, self._work.plan.task, holder.layout
        worker, path = str(SDK / WORKER), [str(task.folder), str(task.dataset_root)]
        if home.isolation.environment == "docker":
            worker = f"{layout.root}/{handover.SDK_FOLDER}/{WORKER}"
            path = [f"{layout.root}/{handover.task_folder_of(task)}", f"{layout.root}/{handover.DATASET_FOLDER}"]
        variables = {
            "AGEVAL_ATTEMPT_ID": work.id,
            "AGEVAL_ARTIFACTS": layout.artifacts,
            "AGEVAL_EVALUATION": layout.evaluation,
            "AGEVAL_APART": f"{layout.root}/{handover.APART_FOLDER}",
        }
        job = {"entrypoint": task.spec.evaluation.entrypoint, "path": path, "attempt_id": work.id}
        sessions, apart = Sessions(work, self._environment_named, None), Apart(work, holder)
        methods = {**sessions.methods, **apart.methods, "exec": self._exec}
        process = await home.spawn(Command([home.python, "-u", worker], variables=variables, needs_eof=False))
        try:
            returned = await call_script(
                process, job | {"inputs": self._inputs(holder)}, methods, str(task.evaluator), work.logs
            )
        except ScriptRaised as raised:
            sessions.raise_hidden_fault()
            if reason := self._agents_fault(raised):
                return _failed(reason)
            raise
        finally:
            apart.close()
            await sessions.close()
        sessions.raise_hidden_fault()
        return evaluation_from(returned)

    def _inputs(self, holder: Environment) -> dict[str, Any]:
        work, layout, task = self._work, holder.layout, self._work.plan.task
        return {
            "artifacts": {key: f"{layout.artifacts}/{name}" for key, name in artifacts_in(work.outputs).items()},
            "artifacts_dir": layout.artifacts,
            "workspace_dir": layout.workspace,
            "evaluation_dir": layout.evaluation,
            "inputs": [row.model_dump(exclude_none=True) for row in task.spec.evaluation.inputs],
            "parameters": dict(task.parameters),
            "transcript": [message.to_dict() for message in work.transcript.messages],
            "case": case_for_scripts(work.case) if work.case else None,
        }

    def _absent_artifacts(self) -> dict[str, str]:
        present = artifacts_in(self._work.outputs)
        return {
            each.id: each.path for each in self._work.plan.task.spec.artifacts.publishable if each.id not in present
        }

    def _missing_inputs(self) -> str:
        absent, rows = self._absent_artifacts(), self._work.plan.task.spec.evaluation.inputs
        return " and no ".join(
            absent[row.artifact] for row in rows if row.artifact in absent and row.target != "workspace"
        )

    def _agents_fault(self, raised: ScriptRaised) -> str | None:
        """An evaluator may trip over what the agent left undone. That is a verdict, not a reason for another try."""
        if raised.title == "SubmissionError":
            return raised.message
        for artifact_id, path in self._absent_artifacts().items():
            by_key = raised.title == "KeyError" and raised.message == repr(artifact_id)
            if by_key or (raised.title == "FileNotFoundError" and Path(raised.message.rstrip("'")).stem == artifact_id):
                return f"the agent left no {path}"
        return None

    def _start(self, spec: EnvironmentSpec) -> asyncio.Task[Environment]:
        self._starting.append(asyncio.create_task(self._work.venue.start(spec)))
        return self._starting[-1]

    async def _environment_named(self, name: str | None) -> Environment:
        specs = self._work.plan.named_scoring
        if name is None or (name and not specs):
            assert self._main is not None
            return await self._main
        if name not in specs:
            raise Refusal(f"there is no scoring environment {name!r}; the task has: {', '.join(specs) or 'one'}")
        if name not in self._named:
            self._named[name] = asyncio.create_task(self._furnished(self._start(specs[name])))
        return await self._named[name]

    async def _furnished(self, starting: asyncio.Task[Environment]) -> Environment:
        environment = await starting
        await handover.hand_over(self._work, environment)
        return environment

    async def _exec(
        self, name: str, argv: list[str], timeout: float | None, variables: dict[str, str]
    ) -> dict[str, Any]:
        environment, host = await self._environment_named(name), self._work.plan.variables
        if unset := [each for each in variables.values() if each not in host]:
            raise Refusal(f"the values of `env` are names of the host's variables, and {', '.join(unset)} is not set")
        passed = {inside: host[outside] for inside, outside in variables.items()}
        secrets.remember_variables(passed)
        command = Command(argv, variables={"AGEVAL_EVALUATION": environment.layout.evaluation} | passed)
        return exec_result(await commands.run(environment, command, timeout=timeout))


def _failed(reason: str) -> Evaluation:
    return Evaluation(status="FAIL", score=0.0, reason=reason)

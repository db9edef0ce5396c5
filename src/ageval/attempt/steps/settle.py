"""Fits a Harbor task to the job: its network, and the variables that it takes from the host."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from ageval import secrets
from ageval.dataset.harbor.task import Box, HarborTask, Step
from ageval.errors import InputError, Location
from ageval.progress import reporter

_FROM_HOST = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}", re.DOTALL)


def settled(task: HarborTask, *, network: str | None, host: Mapping[str, str], installs: tuple[str, ...]) -> HarborTask:
    """`network` is what the user asked for, which then holds in every container and phase."""
    if task.network_conflict and network is None:
        cause = "a container's network cannot be switched for one phase"
        fix = "pass --network none or --network bridge, or give the task a separate verifier"
        raise InputError.of(cause, fix=fix, at=task.network_conflict, code="unsupported_capability")

    def value_of(text: str) -> str:
        if not (named := _FROM_HOST.fullmatch(text)):
            return text
        if named[1] in host:
            secrets.remember_variables({named[1]: host[named[1]]})
            reporter().notice(f"{task.id} passes this machine's {named[1]} into its containers")
            return host[named[1]]
        if named[2] is None:
            cause, fix = f"the task needs the variable {named[1]}, which is not set", "export it, or put it in .env"
            raise InputError.of(cause, fix=fix, at=Location(task.document.path), code="missing_credential")
        return named[2]

    def resolved(variables: Mapping[str, str]) -> dict[str, str]:
        return {name: value_of(text) for name, text in variables.items()}

    def box_of(box: Box, added: tuple[str, ...] = ()) -> Box:
        spec = box.spec
        spec = dataclasses.replace(
            spec, network=network or spec.network, variables=resolved(spec.variables), installs=added
        )
        return dataclasses.replace(box, spec=spec)

    def step_of(step: Step) -> Step:
        verifier = step.verifier
        verifier = dataclasses.replace(
            verifier, box=verifier.box and box_of(verifier.box), variables=resolved(verifier.variables)
        )
        return dataclasses.replace(step, verifier=verifier)

    return dataclasses.replace(
        task,
        box=box_of(task.box, installs),
        steps=tuple(map(step_of, task.steps)),
        solution_variables=resolved(task.solution_variables),
    )

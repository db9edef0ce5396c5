"""The environments of a task: the agent's, the evaluator's, and any that the evaluator reaches by name."""

from __future__ import annotations

import dataclasses
import re

from ageval.dataset.entries import below, without
from ageval.dataset.job import Job
from ageval.dataset.profiles import ScoringOptions
from ageval.dataset.task import COMPOSE, Task
from ageval.documents import read_text
from ageval.environments.compose_file import read_compose
from ageval.environments.protocol import Build, EnvironmentSpec
from ageval.files import Entry

DOCKERFILE = "environment/Dockerfile"
SCORING_DOCKERFILE = "environment/evaluate.Dockerfile"
_COPIES_SHARED = re.compile(r'^[ \t]*(?i:COPY|ADD)\b.*[ \t"](\.?/)?shared(/\S*)?("?,|[ \t]+\S)', re.MULTILINE)
"""As a source, and so not the line's last word."""


def kept_from_agent(task: Task) -> tuple[str, ...]:
    """The files and folders of a task that hold answers or say how it is scored."""
    scoring = (task.spec.evaluation.script, "evaluator.py", SCORING_DOCKERFILE, "environment/evaluate")
    return ("evaluation", "solution", "case.yaml", *scoring)


def agent_spec(task: Task, job: Job, kind: str) -> EnvironmentSpec:
    spec = _spec(task, job.options, kind)
    if kind != "docker":
        return spec
    visible = without(task.entries, kept_from_agent(task))
    image = job.options.image or (_build(task, DOCKERFILE, visible) if task.has(DOCKERFILE) else None)
    compose = read_compose(task.folder / COMPOSE, visible, "environment") if task.has(COMPOSE) else None
    return dataclasses.replace(
        spec, image=image, workdir=job.options.workdir, resources=task.resources, compose=compose
    )


def scoring_spec(task: Task, job: Job, agent: EnvironmentSpec) -> EnvironmentSpec:
    spec = _spec(task, job.scoring_options, agent.kind)
    if agent.kind != "docker":
        return spec
    image = task.spec.evaluation.docker_image or agent.image
    if task.has(SCORING_DOCKERFILE) and not task.spec.evaluation.docker_image:
        image = _build(task, SCORING_DOCKERFILE, without(task.entries, ["solution"]))
    resources = dataclasses.replace(task.resources, gpus=task.reserved.verifier_gpus)
    return dataclasses.replace(spec, image=image, workdir=agent.workdir, resources=resources)


def named_scoring_specs(task: Task, scoring: EnvironmentSpec) -> dict[str, EnvironmentSpec]:
    specs = {}
    for name, recipe in task.spec.evaluation.environments.items():
        context = without(task.entries, ["solution"])
        if recipe.context not in (None, "."):
            context = below(context, str(recipe.context))
        image = recipe.docker_image or _build(task, str(recipe.dockerfile), context)
        specs[name] = dataclasses.replace(scoring, image=image)
    return specs


def _spec(task: Task, options: ScoringOptions, kind: str) -> EnvironmentSpec:
    return EnvironmentSpec(
        kind,
        network=options.network,
        user=options.user,
        platform=options.platform,
        python_version=options.python_version,
        hidden=(task.dataset_root,),
    )


def _build(task: Task, dockerfile: str, context: tuple[Entry, ...]) -> Build:
    path = task.folder / dockerfile
    # Only a Dockerfile that names shared/ can get it: `COPY .` does not bring it in by accident.
    shared = task.shared if _COPIES_SHARED.search(re.sub(r"\\\s*\n", " ", read_text(path))) else ()
    return Build(path, (*context, *shared), f"{task.id}/{dockerfile}")

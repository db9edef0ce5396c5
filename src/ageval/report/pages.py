"""The pages, as text. A report writes them to a file and the viewer serves them."""

from __future__ import annotations

import base64
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ageval.records.attempt import AttemptResult
from ageval.records.run import PlannedTask, Slot
from ageval.records.store import RunStore
from ageval.report import charts, comparing, phrases, turns, words
from ageval.report.commands import resume_command
from ageval.report.excerpts import IN_A_FILE, ExcerptLimits
from ageval.report.views import AttemptView, RunView, link_key
from ageval.stats.comparison import Comparison, Flip

TEMPLATES = Path(__file__).with_name("templates")
MAX_ATTEMPTS = 1_000
MAX_CHARACTERS = 15_000_000
"""These two limit the attempts in one page, to keep a report quick to open and small enough to attach."""
MAX_FLIPS = 200


class Pair(NamedTuple):
    flip: Flip
    sides: list[Markup | None]
    """An attempt of A and one of B, rendered. Empty if the page had no room for them."""


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def attempt_fragment(store: RunStore, task: PlannedTask, result: AttemptResult, limits: ExcerptLimits) -> Markup:
    return Markup(render("attempt.html", view=AttemptView(store, task, result, limits)))


def run_page(store: RunStore, *, version: str = "") -> str:
    """Render a run's page, with as many attempts embedded as fit.

    With a `version`, render the viewer's page instead, which fetches each attempt when it is opened.
    """
    view, served = RunView(store), bool(version)
    attempts = {} if served else dict(_attempts_that_fit(store, view.attempts_to_embed()))
    finished = view.summary.planned - view.summary.unfinished
    resume = resume_command(store.header, store.header.id)
    values = {"run": view, "attempts": attempts, "finished": finished, "resume": resume}
    return render("run.html", **values, served=served, version=version)


def comparison_page(comparison: Comparison, a: RunStore, b: RunStore, *, served: bool = False) -> str:
    tasks_a, tasks_b = ({task.id: task for task in store.header.tasks} for store in (a, b))
    pairs, room = [], MAX_CHARACTERS
    for flip in comparing.greatest_flips(comparison, MAX_FLIPS):
        sides = []
        if room > 0:
            gained = flip.difference > 0
            sides = [_example(a, tasks_a[flip.task_id], not gained), _example(b, tasks_b[flip.task_id], gained)]
            room -= sum(len(side or "") for side in sides)
        pairs.append(Pair(flip, sides))
    cautions = [*comparison.notes]
    for name, store in (("A", a), ("B", b)):
        if any(task.setup.scripted for task in store.header.tasks):
            cautions.append(f"The model of {name} was scripted, so its rate says nothing about a live model.")
    values = {"comparison": comparison, "headers": (a.header, b.header), "pairs": pairs, "cautions": cautions}
    return render("comparison.html", **values, served=served)


def _attempts_that_fit(store: RunStore, slots: list[Slot]) -> Iterator[tuple[str, Markup]]:
    tasks, room = {task.id: task for task in store.header.tasks}, MAX_CHARACTERS
    for slot in slots[:MAX_ATTEMPTS]:
        if room > 0 and (result := store.result(slot)):
            fragment = attempt_fragment(store, tasks[slot.task_id], result, IN_A_FILE)
            room -= len(fragment)
            yield f"{link_key(slot.task_id)}/{slot.number}", fragment


def _example(store: RunStore, task: PlannedTask, passing: bool) -> Markup | None:
    """Render the attempt that shows the flip best: a pass on the better side, and a failure on the worse."""
    order = ("PASS", "FAIL", "ERROR") if passing else ("FAIL", "ERROR", "PASS")
    results = filter(None, (store.result(Slot(task.id, number)) for number in range(1, task.attempts + 1)))
    result = min(results, key=lambda result: order.index(result.status), default=None)
    return attempt_fragment(store, task, result, IN_A_FILE) if result else None


def _shown(value: object) -> object:
    return words.printable(value) if type(value) is str else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    script = (TEMPLATES / "page.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals.update(
        charts=charts,
        formatting=comparing,
        script=Markup(script),
        script_hash=script_hash,
        stylesheet=Markup((TEMPLATES / "page.css").read_text(encoding="utf-8")),
    )
    environment.filters.update(
        as_text=turns.as_text,
        attached=turns.attached_to,
        attachment_name=turns.attachment_name,
        counted=words.count,
        duration=words.duration,
        interval=phrases.interval_of,
        money=words.money,
        percent=words.percent,
        points=words.points,
        score=phrases.score_of,
        short_digest=words.short_digest,
        thousands="{:,}".format,
    )
    return environment

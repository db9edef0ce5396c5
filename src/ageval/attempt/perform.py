"""The course of an attempt, from start to verdict."""

from __future__ import annotations

import contextlib
import errno
import traceback
from collections.abc import Iterator

from ageval.attempt.collect import collect
from ageval.attempt.drive import drive, recheck_case
from ageval.attempt.furnish import furnish
from ageval.attempt.scoring import Scoring
from ageval.attempt.steps import course
from ageval.attempt.work import Work
from ageval.dataset.harbor.task import HarborTask
from ageval.errors import AttemptError, RunStopped
from ageval.files import copy_entries, walk
from ageval.records.models import Attempt, ErrorInfo


async def perform(work: Work) -> Attempt:
    """Raises only `RunStopped`."""
    task = work.plan.task
    with _errors_recorded(work):
        await (course.work_through(work, task) if isinstance(task, HarborTask) else _act_and_score(work))
    return work.finished()


async def score_again(work: Work, stored: Attempt) -> Attempt:
    """Give `stored` the verdict of today's checks and evaluator. The agent is not called."""
    result, details = stored.result, stored.details
    work.transcript.conversations += (each for each in details.transcript.conversations if each.kind != "judge")
    work.logs |= {name: text for name, text in details.logs.items() if name != work.plan.task.evaluator}
    work.phases |= {name: seconds for name, seconds in result.phases.items() if name != "evaluate"}
    work.limit = None if result.limit == "evaluate_seconds" else result.limit
    work.isolation, work.invocations, work.failure = result.isolation, result.agent_invocations, details.failure
    work.changes, work.changes_left_out, work.refused = details.changes, details.changes_left_out, [*details.refused]
    work.case, work.outputs_digest = details.case, result.outputs_digest
    work.earlier = details.transcript
    (work.outputs / "artifacts").mkdir(parents=True)
    if stored.outputs:
        copy_entries(walk(stored.outputs), work.outputs)
    if result.error and result.error.phase != "evaluate":
        work.error = result.error
        return work.finished()
    with _errors_recorded(work), Scoring(work) as scoring:
        if isinstance(work.plan.task, HarborTask):
            await course.grade_again(work, work.plan.task)
        else:
            async with work.during("evaluate"):
                await recheck_case(work)
            await _score(work, scoring)
    return work.finished()


async def _act_and_score(work: Work) -> None:
    with Scoring(work) as scoring, contextlib.ExitStack() as agent_side:
        async with work.during("environment", work.plan.task.spec.limits.environment_seconds):
            environment = await work.venue.start(work.plan.environment)
            agent_side.callback(work.venue.release, environment)
            work.isolation = environment.isolation
            scoring.start_early()
            before = await furnish(work, environment)
        async with work.during("run"):
            await drive(work, environment, before)
        async with work.during("collect"):
            await collect(work, environment, before)
        agent_side.close()
        await _score(work, scoring)


async def _score(work: Work, scoring: Scoring) -> None:
    if work.case and work.case.status == "ERROR":
        # A judge or checker that broke after the last turn left the agent's work whole, and fit to be scored again.
        steps = work.plan.task.case.spec.steps if work.plan.task.case else ()
        work.phase = "evaluate" if len(work.case.steps) == len(steps) else "run"
        work.logs["case.yaml"] = work.case.traceback or ""
        title = work.case.error_title or "case_error"
        raise AttemptError(title, work.case.reason.removeprefix(f"{title}: "))
    async with work.during("evaluate", work.plan.task.spec.limits.evaluate_seconds):
        await scoring.evaluate()


@contextlib.contextmanager
def _errors_recorded(work: Work) -> Iterator[None]:
    try:
        yield
    except RunStopped:
        raise
    except AttemptError as error:
        work.error = ErrorInfo(phase=work.phase, title=error.title, message=error.message)
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise RunStopped(f"the disk is full below {work.scratch.parent}", "free some space") from error
        work.logs["ageval"] = traceback.format_exc()
        work.error = ErrorInfo(phase=work.phase, title="internal_error", message=f"{type(error).__name__}: {error}")

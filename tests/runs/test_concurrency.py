import asyncio
from collections import Counter

import pytest

from ageval.request import RunRequest
from ageval.runs.execute import TaskConcurrency
from ageval.runs.run import new_header
from ageval.sources.planner import plan_run
from tests.support.plugins import plugin, step


@pytest.mark.parametrize(
    ("cases_at_once", "repeat_concurrency", "most"), [(1, "null", (1, 4)), (1, 2, (1, 2)), (3, 1, (3, 3))]
)
async def test_limits_are_reached_and_never_passed(tmp_path, cases_at_once, repeat_concurrency, most):
    case = step() + f"execution: {{repeat: 6, repeat_concurrency: {repeat_concurrency}}}"
    plugin(tmp_path, None, {f"__evals__/cases/{name}.yaml": case for name in "abcd"})
    plan = plan_run(RunRequest(folder=tmp_path))
    limits = TaskConcurrency(plan.tasks, cases_at_once)
    slots, running, seen, done = limits.order(new_header(plan).slots()), Counter(), set(), set()

    async def work():
        for slot in slots:
            async with limits.turn(slot.task_id):
                running[slot.task_id] += 1
                seen.add((len(+running), running.total()))
                await asyncio.sleep(0)
                running[slot.task_id] -= 1
            done.add(slot)

    await asyncio.gather(*(work() for _ in range(4)))
    assert (max(seen), len(done)) == (most, 24)

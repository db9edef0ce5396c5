import asyncio
from collections import Counter

import pytest

from ageval.environments.protocol import EnvironmentSpec
from ageval.errors import RunStopped
from ageval.request import RunRequest
from ageval.runs.execute import Observer, RunInterrupted, TaskConcurrency, UnsavedRun
from ageval.runs.probe import probe_run
from ageval.runs.run import RunListener, new_header, start_run
from ageval.sources.planner import plan_run
from tests.support.attempts import answer_task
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


async def test_an_interrupted_run_that_has_no_record_is_not_offered_for_resuming(tmp_path):
    class Unsaved(RunListener):
        def create_store(self, folder, header):
            return UnsavedRun(folder, header)

        def attempt_made(self, arm, attempt):
            running.cancel()

    case = step("assistant_contains: Done", head="context: {}\nresponse_script: s.yaml\n")
    plugin(tmp_path, case, {"__evals__/s.yaml": "[{content: Done}]"})
    request = RunRequest(folder=tmp_path, attempts=50)

    async def run():
        with pytest.raises(asyncio.CancelledError) as raised:
            await start_run(request, Observer(), Unsaved())
        return raised.value

    running = asyncio.create_task(run())
    assert not isinstance(await running, RunInterrupted)


async def test_a_probe_that_is_stopped_leaves_no_environment_starting(tmp_path, monkeypatch):
    root, starting = answer_task(tmp_path), set()

    async def start(_resources, spec):
        if spec.image is None:
            await asyncio.sleep(0)
            raise RunStopped("the engine is gone", "start it")
        starting.add(spec.image)
        try:
            await asyncio.Event().wait()
        finally:
            starting.remove(spec.image)

    specs = [EnvironmentSpec("local"), EnvironmentSpec("local", image="slow")]
    monkeypatch.setattr("ageval.attempt.plan.Procedure.environments", lambda _: specs)
    monkeypatch.setattr("ageval.attempt.context.RunResources.start", start)
    with pytest.raises(RunStopped):
        await probe_run(RunRequest(dataset=str(root), environment="local", agent="nop"))
    assert not starting

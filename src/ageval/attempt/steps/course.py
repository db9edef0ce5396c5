"""For each step: prepare, let the agent work, collect, and run the verifier."""

from __future__ import annotations

import contextlib
import dataclasses

from ageval.attempt.drive import deadline_in, play_case
from ageval.attempt.steps import artifacts, rewards
from ageval.attempt.steps.boxes import as_root, bash, start_box, wait_until_healthy
from ageval.attempt.work import Work
from ageval.dataset.harbor.task import HarborTask, Step, Verifier
from ageval.dataset.harbor.translate import uploaded
from ageval.environments.protocol import Container
from ageval.errors import AttemptError
from ageval.files import Entry
from ageval.records.store import outputs_digest

_CLEAR = f"rm -rf /tests {rewards.FOLDER}/* {rewards.FOLDER}/.[!.]*"
_CLEAR_REWARDS = f"rm -rf {rewards.FOLDER}/reward.txt {rewards.FOLDER}/reward.json"


async def work_through(work: Work, task: HarborTask) -> None:
    graded: list[tuple[str | None, rewards.Rewards]] = []
    with contextlib.ExitStack() as agent_side:
        async with work.during("environment", task.box.start_seconds):
            container = await start_box(work, task.box, agent_side)
        shares = any(step.verifier.box is None for step in task.steps)
        scored_in = "agent_container" if shares else "separate_container"
        work.isolation = container.isolation.model_copy(update={"scored_in": scored_in, "workspace_crossed": shares})
        for index, step in enumerate(task.steps):
            async with work.during("environment", task.box.start_seconds):
                if index and task.steps[index - 1].verifier.box is None:
                    await as_root(container, _CLEAR)
                await _prepare(work, container, step)
            async with work.during("run"):
                await _act(work, task, container, step)
            is_last_use = step is task.steps[-1] and step.verifier.box is not None
            async with work.during("collect"):
                await artifacts.run_hooks(work, container, step)
                if is_last_use:
                    await container.stop_processes()
                await artifacts.save(work, container, step)
                work.outputs_digest = outputs_digest(work.outputs)
            if is_last_use:
                agent_side.close()
            graded.append((step.name, await _grade(work, step, container)))
            if not rewards.meets(graded[-1][1], step.min_rewards):
                break
    work.evaluation = rewards.evaluation_of(graded, last_counts=task.last_reward_counts)


async def grade_again(work: Work, task: HarborTask) -> None:
    graded = []
    for step in task.steps:
        if step.verifier.box is None or not artifacts.folder_for(work, step).is_dir():
            work.phase = "run"
            raise AttemptError("not_recorded", f"the stored outputs are not enough to grade {step.name or 'the task'}")
        graded.append((step.name, await _grade(work, step, None)))
        if not rewards.meets(graded[-1][1], step.min_rewards):
            break
    work.evaluation = rewards.evaluation_of(graded, last_counts=task.last_reward_counts)


async def _prepare(work: Work, container: Container, step: Step) -> None:
    agents = container.as_user(step.user)
    await agents.put(step.files, container.layout.workspace)
    await agents.put([entry for player in work.plan.cast.values() for entry in player.overlays], container.layout.home)
    if any(entry.name == "setup.sh" for entry in step.files):
        ran = await bash(agents, "bash setup.sh")
        work.log("setup.sh", ran.output)
        if ran.exit_code:
            raise AttemptError("environment_setup_failed", f"setup.sh ended with exit code {ran.exit_code}")
    await wait_until_healthy(container, step.healthcheck)
    await container.spare_running_processes()


async def _act(work: Work, task: HarborTask, container: Container, step: Step) -> None:
    """However the agent ends, the verifier has the last word."""
    deadline = await deadline_in(step.seconds)
    seat = work.seat(task.roles[0], container.as_user(step.user))
    if seat.solution is not None:
        files = uploaded(task.entries, step.solution.relative_to(task.folder).as_posix()) if step.solution else ()
        seat = dataclasses.replace(seat, solution=files, solution_variables=task.solution_variables)
    played = await play_case(work, step.case, seat, deadline)
    if played.status == "ERROR":
        raise AttemptError(played.error_title or "case_error", played.reason)
    if played.cut_short or played.limit:
        work.log("agent", f"{played.reason}\n")
        work.limit = played.limit or work.limit
    if played.limit:
        await container.stop_processes()


async def _grade(work: Work, step: Step, agents: Container | None) -> rewards.Rewards:
    with contextlib.ExitStack() as verifier_side:
        container = agents
        if box := step.verifier.box:
            async with work.during("evaluate", box.start_seconds):
                container = await start_box(work, box, verifier_side)
                await artifacts.restore(work, container, step)
            assert work.isolation is not None
            ids = {
                "scoring_image_id": container.isolation.image_id,
                "scoring_container_id": container.isolation.container_id,
            }
            work.isolation = work.isolation.model_copy(update=ids)
        assert container is not None
        async with work.during("evaluate"):
            return await _run_tests(
                work, container, step.verifier, f"test.sh ({step.name})" if step.name else "test.sh"
            )


async def _run_tests(work: Work, container: Container, verifier: Verifier, name: str) -> rewards.Rewards:
    # What the agent put under these names must not be read, nor a link of its own be followed.
    remake = f"for each in /logs {rewards.FOLDER}; do [ ! -h $each ] || rm $each; mkdir -p -m 777 $each; done"
    await as_root(container, f"{remake}; {_CLEAR_REWARDS}" + ("; rm -rf /tests" if verifier.tests else ""))
    as_verifier = container.as_user(verifier.user)
    await as_verifier.put(
        [Entry("tests", "folder"), *(entry.under("tests") for entry in verifier.tests)] if verifier.tests else (), "/"
    )
    await as_root(container, "chmod +x /tests/test.sh")
    ran = await bash(as_verifier, "/tests/test.sh 2>&1", variables=verifier.variables, timeout=verifier.seconds)
    work.logs[name] = ran.output
    if ran.timed_out:
        work.limit = "evaluate_seconds"
        raise AttemptError("evaluate_timeout", f"test.sh did not finish in {verifier.seconds:g} s")
    return await rewards.read_rewards(container)

"""`--reuse` takes the attempts that a new run would only make again, and no others."""

import shutil

import pytest

import ageval as api
from ageval.records.store import RunStore, verify
from tests.support.arms import DOLLAR_A_CALL, GREETS, greeters, greets_if_good
from tests.support.attempts import answer_task
from tests.support.commands import ageval
from tests.support.files import write_files
from tests.support.model_server import Fault, ModelServer
from tests.support.plugins import SKILL, plugin, step


def origins(run):
    return [result.reused_from and result.reused_from.attempt_id for result in run.results()]


def ids(run):
    return [result.id for result in run.results()]


def test_attempts_are_taken_in_order_whatever_their_verdict_but_no_error_and_none_twice(tmp_path):
    root = greeters(tmp_path)
    with ModelServer(["No", Fault(400), "Hi", "Hi", "Hi"]) as server:
        options = {"model": "openai/m", "base_url": server.url, "price": DOLLAR_A_CALL, "concurrency": 1, "reuse": True}
        first = api.run(root, attempts=3, **options)
        failed, _, passed = ids(first)
        assert [result.status for result in first.results()] == ["FAIL", "ERROR", "PASS"]
        assert origins(api.run(root, attempts=1, budget=0, **options)) == [failed]
        more = api.run(root, attempts=4, budget=1, **options)
        assert (origins(more), more.header.status) == ([failed, passed, None], "stopped")
        more = api.run(resume=more, budget=2)
    assert (origins(more), more.header.status, len(server.requests)) == ([failed, passed, None, None], "finished", 5)
    assert next(more.results()).reused_from.run_id == first.id


def test_another_checkout_reuses_all_but_the_changed_task_with_its_outputs(tmp_path, monkeypatch):
    monkeypatch.setenv("AGEVAL_RUNS_DIR", str(tmp_path / "runs"))
    base = answer_task(answer_task(tmp_path / "base"), name="two")
    head = shutil.copytree(base, tmp_path / "head")
    write_files(head, {"tasks/two/data/new.txt": "new"})
    first = api.run(base, agent="oracle", environment="local")
    shutil.rmtree(base)
    second = api.run(head, agent="oracle", environment="local", reuse=True)
    assert origins(second) == [ids(first)[0], None]
    for run in (first, second):
        verify(RunStore.open(run.folder))
    assert ageval("regrade", second.id, cwd=head).code == 0
    assert origins(api.open_run()) == origins(second)


@pytest.mark.parametrize("change", [{"model": "openai/bad"}, {"price": "1,1"}, {"skill": "refunds"}])
def test_nothing_is_reused_under_another_set_up(tmp_path, change):
    head = "context: {skills: [refunds], tools: [{builtin: skill}]}\n"
    root = plugin(tmp_path, step("assistant_contains: Hi", head=head))
    with ModelServer(greets_if_good) as server:
        options = {"model": "openai/good", "base_url": server.url, "reuse": True}
        first = api.run(root, **options)
        assert origins(api.run(root, **options | change)) == [None]
        assert origins(api.run(root, **options)) == ids(first)


def test_a_server_that_a_variable_names_is_part_of_the_set_up(tmp_path, monkeypatch):
    root = greeters(tmp_path)
    with ModelServer(["Hi"]) as one, ModelServer(["No"]) as other:
        for server in (one, other):
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            assert origins(api.run(root, model="openai/m", reuse=True)) == [None]


def test_regrades_replays_and_damaged_attempts_are_passed_over(tmp_path):
    root = greeters(tmp_path)
    first = api.run(root, attempts=2)
    assert [ageval(command, first.id, cwd=root).code for command in ("regrade", "replay")] == [0, 0]
    next(first.folder.glob("attempts/*/1/details.json")).write_text("{}")
    second = api.run(root, attempts=3, reuse=True)
    assert origins(second) == [ids(first)[1], None, None]
    assert "not used" in second.header.warnings[-1]


def test_two_arms_never_get_the_same_attempt(tmp_path):
    root = greeters(tmp_path)
    first = api.run(root, agent="nop", attempts=3)
    arms = api.run_matrix(root, {"agent": ["nop"], "model": ["openai/a", "openai/b"]}, attempts=2, reuse=True)
    assert [origin for arm in arms for origin in origins(arm)] == [*ids(first), None]


def test_each_model_of_a_case_gets_its_own_attempts(tmp_path):
    repeat = "execution: {repeat: [{model: {name: openai/bad}, times: 1}, {model: {name: openai/good}, times: 1}]}\n"
    root = plugin(tmp_path, GREETS.replace("response_script: hi.yaml\n", repeat))
    with ModelServer(lambda request: Fault(400) if len(server.requests) == 1 else greets_if_good(request)) as server:
        first, second = (api.run(root, base_url=server.url, concurrency=1, reuse=True) for _ in range(2))
    assert origins(second) == [None, ids(first)[1]]


@pytest.mark.parametrize("kind", ["plugin", "dataset"])
def test_a_baseline_is_paid_for_once_however_the_skill_is_edited(tmp_path, kind):
    case = step("assistant_contains: Hi", head="context: {skills: [refunds], tools: [{builtin: skill}]}\n")
    name = "skills/refunds/SKILL.md" if kind == "plugin" else "shared/skills/refunds/SKILL.md"
    root = tmp_path / "source"
    plugin(root, case) if kind == "plugin" else answer_task(root, {"case.yaml": case, "evaluator.py": None}, task="")
    write_files(tmp_path, {"old/SKILL.md": SKILL})
    made = []
    with ModelServer(greets_if_good) as server:
        options = {"model": "openai/good", "base_url": server.url, "environment": "local", "reuse": True}
        for edit in ("One.", "Two."):
            write_files(root, {name: SKILL + edit})
            made.append(api.run_matrix(root, {"skill": [None, tmp_path / "old", "current"]}, **options))
    assert list(map(origins, made[1])) == [ids(made[0][0]), ids(made[0][1]), [None]]

import json
import shutil

import pytest

import ageval as api
from tests.support.attempts import CASE, SOLVE, answer_task, attempt, script_of
from tests.support.commands import ageval
from tests.support.datasets import refusal
from tests.support.files import write_files
from tests.support.model_server import ModelServer, Reply


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A live run, after which its server and its key are gone."""
    root = answer_task(tmp_path / "d", {"data/hint.txt": "forty-two"})
    replies = [Reply(calls=[("bash", {"command": f"pwd; cat hint.txt; {SOLVE}"})]), "Done."]
    with monkeypatch.context() as patched, ModelServer(replies) as server:
        patched.setenv("OPENAI_API_KEY", "sk-for-this-run-only")
        patched.setenv("OPENAI_BASE_URL", server.url)
        done = attempt(root, model="openai/m")
    assert done.verdict == "PASS"
    return root, done


def test_regrade_scores_stored_outputs_with_todays_evaluator_and_checks(recorded, tmp_path):
    root, done = recorded
    moved = shutil.move(root, tmp_path / "moved")
    write_files(moved, {"tasks/one/evaluation/answer.txt": "43"})
    regraded = ageval("regrade", done.run.id, cwd=moved)
    assert (regraded.code, regraded.json["source_run_id"]) == (1, done.run.id)
    assert [(each["before"], each["after"][:8]) for each in regraded.json["differences"]] == [("PASS (1)", "FAIL (0)")]

    case = CASE.replace("answer.txt.}", "answer.txt., assert: {hard: [{tool_called: {name: bash, times: 2}}]}}")
    write_files(moved, {"tasks/one/evaluation/answer.txt": "42", "tasks/one/case.yaml": case})
    assert "tool_called" in ageval("regrade", done.run.id, cwd=moved).json["attempts"][0]["reason"]
    assert api.open_run(moved / ".ageval/runs" / done.run.id).summary.passed == 1


def test_replay_needs_no_key_and_reports_the_first_difference(recorded):
    root, done = recorded
    same = ageval("replay", "latest", cwd=root)
    assert (same.code, same.json["differences"], same.json["metrics"]["usage"]["cost_usd"]) == (0, [], 0)

    write_files(root, {"tasks/one/data/hint.txt": "forty-three"})
    changed = ageval("replay", done.run.id, cwd=root)
    (first,) = changed.json["differences"]
    assert (changed.code, first["kind"], first["message"]) == (1, "tool_result", 4)
    assert (first["before"][-9:], first["after"][-11:]) == ("forty-two", "forty-three")

    write_files(root, {"tasks/one/prompts/system.md": "Be brief."})
    assert "one #1: prompt at message 1 of solver" in ageval("replay", done.run.id, cwd=root).stderr


@pytest.mark.parametrize("part", ["outputs/artifacts/answer.txt", "details.json", "result.json", "../../../run.json"])
def test_u19_an_edited_output_transcript_verdict_or_plan_fails_verification(tmp_path, part):
    done = attempt(answer_task(tmp_path / "d"), "echo 41 > answer.txt")
    path = done.folder / part
    edited = path.read_text().replace("41", "42").replace('"FAIL"', '"PASS"').replace('"attempts": 1', '"attempts": 0')
    assert edited != path.read_text()
    path.write_text(edited)

    def verify():
        from ageval.records.store import RunStore

        store = RunStore.open(done.run.folder)
        return [store.load(result) for result in store.results()]

    assert refusal(verify).code == "record_damaged"


def test_u19_a_copied_pass_or_a_deleted_failure_does_not_raise_the_rate(tmp_path):
    run = api.run(answer_task(tmp_path / "d"), environment="local", agent="oracle", attempts=2)
    shutil.rmtree(second := run.folder / "attempts/one/2")
    assert api.open_run(run.folder).summary.pass_rate.value == 0.5
    shutil.copytree(run.folder / "attempts/one/1", second)
    assert "another attempt" in refusal(lambda: api.open_run(run.folder).summary).cause


def test_lift_runs_without_and_with_the_skill_and_the_baseline_cannot_reach_it(tmp_path):
    case = """
        context: {skills: [answers], tools: [{builtin: bash}, {builtin: skill}]}
        steps: [{id: work, user: Answer., assert: {hard: [{skill_loaded: answers}]}}]
    """
    skill = "---\nname: answers\ndescription: Knows it.\n---\nIt is SECRET-42.\n"
    root = answer_task(tmp_path / "d", {"case.yaml": case, "prompts/skills/answers/SKILL.md": skill})
    answer_task(root, name="unrelated")

    def model(request):
        messages = request.body["messages"]
        if len(messages) == 2:
            return Reply(calls=[("skill", {"name": "answers"})])
        return Reply(calls=[("bash", {"command": SOLVE})]) if "SECRET" in messages[-1]["content"] else "Done."

    with ModelServer(model) as server:
        done = ageval(
            "run",
            root,
            "--lift",
            "answers",
            "-k",
            6,
            "--environment",
            "local",
            "--model",
            "openai/m",
            "--base-url",
            server.url,
        )
    assert (done.code, done.json["verdict"], done.json["difference"], done.json["skill"]) == (0, "better", 1, "answers")
    # The arms take turns, and only the one with the skill is offered the tool that reads it.
    bodies = [request.body for request in server.requests if len(request.body["tools"]) == 1]
    assert len(bodies) == 12
    baseline = json.dumps(bodies)
    assert "SECRET" not in baseline
    assert "Knows it" not in baseline


def test_u17_results_carry_their_set_up_and_a_comparison_names_each_difference(tmp_path):
    root = answer_task(tmp_path / "d", task="parameters: {n: 1}\n")
    first = attempt(root, agent="oracle").run
    script = write_files(tmp_path, {"other.yaml": script_of("true")}) / "other.yaml"

    def differences(**options):
        return {
            each.name for each in api.compare(first, attempt(root, **options).run, allow_changed=True).setup_differences
        }

    assert differences(agent="oracle") == set()
    assert differences(agent="oracle", parameters={"n": 2}) == {"overrides.n"}
    assert differences(response_script=script) == {"agent", "options.solver.response_script"}
    answer_task(root, task="parameters: {n: 1}\nlimits: {wall_time_seconds: 9}\n")
    assert differences(agent="oracle") == {"task_digest", "limits.wall_time_seconds"}


JUDGED = """
    context: {}
    steps:
      - {id: first, user: Begin.}
      - {id: second, user: Greet., assert: {judge: {dimensions: [{name: kind, min_score: 3}]}}}
"""


def test_a_judge_that_shares_the_agents_script_says_the_same_when_regraded(tmp_path):
    replies = [{"content": text} for text in ("Begun.", "Hello.", '{"dimensions": [{"name": "kind", "score": 5}]}')]
    files = {"case.yaml": JUDGED, "evaluator.py": None, "solution/responses.yaml": json.dumps(replies)}
    done = attempt(root := answer_task(tmp_path / "d", files, task=""), agent="oracle")
    regraded = ageval("regrade", "latest", cwd=root)
    assert (done.verdict, regraded.code, regraded.json["differences"]) == ("PASS", 0, [])

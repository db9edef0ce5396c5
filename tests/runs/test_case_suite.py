import pytest

import ageval
from tests.support.attempts import answer_task
from tests.support.model_server import ModelServer
from tests.support.plugins import TOOLS, play, plugin, script, step, yama_in

EVERY_FIFTH = """
def check(step_result, transcript, state, config):
    return state["run"] != 5

def note(context, config):
    context["tool_state"]["run"] = context["run_index"]
    return []
"""
TOLERANT = step(
    "{python: {checker: 'lib/own.py:check'}, tag: tolerant}",
    head="context: {builders: [{position: after_system, use: python, callable: 'lib/own.py:note'}]}\n",
)


def test_runs_on_different_scripts_are_different_set_ups(tmp_path):
    case = step("assistant_contains: Done", head=TOOLS)
    runs = [play(tmp_path, case, reply, flags=()).json[0]["suite_run_id"] for reply in ("Done", "Done.")]
    comparison = ageval.compare(*(tmp_path / ".ageval/runs" / run for run in runs))
    assert [each.name for each in comparison.setup_differences] == ["options.response_script"]


def test_a_tasks_attempts_meet_a_threshold_together_but_never_outvote_its_evaluator(tmp_path):
    def summary(evaluator):
        files = {"case.yaml": TOLERANT, "lib/own.py": EVERY_FIFTH, "evaluator.py": evaluator}
        root = answer_task(tmp_path, files | {"solution/responses.yaml": "[{content: Done}]"}, task="")
        return ageval.run(root, agent="oracle", environment="local", attempts=5).summary

    pooled = summary("def evaluate(inputs): return {'status': 'PASS'}")
    assert (pooled.passed, pooled.tasks[0].status, pooled.exit_code) == (4, "PASS", 0)
    strict = summary("def evaluate(inputs): return {'status': inputs['case']['status']}")
    assert (strict.passed, strict.tasks[0].status, strict.exit_code) == (4, "FAIL", 1)


@pytest.mark.parametrize("flag", ["--model", "--base-url"])
def test_a_blank_flag_does_not_let_the_cases_own_script_pass_for_a_model(tmp_path, flag):
    case = step("assistant_contains: Done", head=TOOLS + "response_script: s.yaml\n")
    done = yama_in(plugin(tmp_path, case, {"__evals__/s.yaml": script("Done")}), flag, "")
    assert (done.code, f"{flag} is blank" in done.stderr) == (2, True)


def test_a_check_on_an_unknown_cost_is_refused_before_any_call_in_plugins_and_tasks(tmp_path):
    case = step("cost_usd: {max: 1}", "assistant_contains: Done", head="context: {}\n")
    task = answer_task(tmp_path / "d", {"case.yaml": case})
    with ModelServer() as server:
        done = yama_in(plugin(tmp_path / "p", case), "--model", "our-own", "--base-url", server.url)
        with pytest.raises(ageval.InputError, match="--price"):
            ageval.run(task, environment="local", model="our-own", base_url=server.url)
    assert (done.code, "--price" in done.stderr, server.requests) == (2, True, [])


def test_a_checker_named_as_a_module_is_part_of_the_cases_digest(tmp_path):
    def digest(verdict):
        case = step("python: {checker: 'own:check'}", head="context: {}\n")
        plugin(tmp_path, case, {"__evals__/own.py": f"def check(**_): return {verdict}"})
        return ageval.load(tmp_path).tasks[0].digest

    assert digest(True) != digest(False)

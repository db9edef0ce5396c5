import json
import subprocess
import sys

import pytest

from ageval.cli.printing import json_pieces
from ageval.compat.ageval_cli_json import run_json
from ageval.records.models import Attempt, AttemptDetails, SkillTrigger, TagTally
from ageval.stats.summary import summarize
from ageval.transcript import Usage
from tests.support.stored_runs import header_of, results_of, stored


def printed(store, *, single):
    document = run_json(store, summarize(store.header, store.results(superseded=True)), single=single)
    return json.loads(b"".join(json_pieces(document)))


def summary_of(sketch, **header):
    return summarize(header_of(sketch, **header), iter(results_of(sketch)))


def test_u14_rates_divide_by_planned_attempts_with_errors_and_unfinished_beside_them():
    summary = summary_of({"a": "PPPPE", "b": "PPPF."})
    assert (summary.planned, summary.passed, summary.scored, summary.errors, summary.unfinished) == (10, 7, 8, 1, 1)
    assert summary.pass_rate.value == summary.pass_at_k[1].value == summary.mean_score == 0.7
    assert summary.pass_power_k[5].value == 0


def test_a_task_is_flaky_when_it_both_passed_and_failed():
    assert summary_of({"steady": "PP", "flaky": "PF", "outage": "PE", "broken": "FF"}).flaky == ("flaky",)


@pytest.mark.parametrize(
    ("sketch", "header", "code"),
    [
        ({"a": "PP"}, {}, 0),
        ({"a": "PF"}, {}, 1),
        ({"a": "F", "b": "E"}, {}, 2),
        ({"a": "F", "b": "E"}, {"kind": "plugin"}, 1),
        ({"a": "P", "b": "E"}, {"kind": "plugin"}, 2),
        ({"a": "PPPPPPPFFF"}, {"min_pass_rate": 0.7}, 0),
        ({"a": "PPPPPPFFFF"}, {"min_pass_rate": 0.7}, 1),
        ({"a": "PPPE"}, {"min_pass_rate": 0.75}, 0),
        ({"a": "PPPE"}, {"min_pass_rate": 0.8}, 2),
        ({"a": "PPPF", "b": "P"}, {"bars": {"a": 0.75}}, 0),
        ({"a": "PPPF", "b": "F"}, {"bars": {"a": 0.75}}, 1),
        ({"a": "PF", "b": "PP"}, {"bars": {"a": 0.75}, "min_pass_rate": 0.5}, 1),
        ({"a": "PF"}, {"bars": {"a": 0.5}, "min_pass_rate": 0.9}, 1),
        ({"a": "P."}, {"min_pass_rate": 0.5, "status": "stopped"}, 2),
        ({"a": "P."}, {"status": "interrupted"}, 130),
    ],
)
def test_exit_codes(sketch, header, code):
    assert summary_of(sketch, **header).exit_code == code


def test_a_retried_error_counts_once_and_is_paid_for_twice():
    [error], [retry] = (results_of({"a": mark}, usage=Usage(cost_usd=1.0), seconds=2) for mark in "EP")
    summary = summarize(header_of({"a": "P"}), [retry.model_copy(update={"retry": 1}), error])
    assert (summary.passed, summary.errors, summary.usage.cost_usd, summary.seconds) == (1, 0, 2, 4)


def test_skill_checks_add_up_to_precision_and_recall():
    def saw(task, marks, expected, loaded):
        return results_of({task: marks}, skills=[SkillTrigger(skill="pdf", expected=expected, loaded=loaded)])

    results = [*saw("a", "PPP", True, True), *saw("b", "FF", True, False), *saw("c", "F", False, True)]
    results += [*saw("d", "P", False, False), *saw("e", "E", True, False)]
    [skill] = summarize(header_of({"a": "PPP", "b": "FF", "c": "F", "d": "P", "e": "E"}), results).skills
    assert (skill.true_positives, skill.false_negatives, skill.false_positives, skill.true_negatives) == (3, 2, 1, 1)
    assert (skill.precision.value, skill.recall.value) == (0.75, 0.6)
    [unused] = summarize(header_of({"d": "P"}), saw("d", "P", False, False)).skills
    assert (unused.precision, unused.recall) == (None, None)


def test_the_json_of_a_run(tmp_path):
    store = stored(tmp_path, {"a": "FP", "b": "EE", "c": ".."}, status="stopped", stop_reason="no budget")
    store.save(Attempt(results_of({"b": "F"})[0], AttemptDetails()))
    document = printed(store, single=False)
    assert document["counts"] == {"pass": 1, "fail": 2, "error": 1, "skipped": 2}
    assert (document["status"], document["exit_code"], len(document["attempts"])) == ("ERROR", 2, 4)
    assert [(task["status"], task["c"], task["n"]) for task in document["tasks"]] == [
        ("PASS", 1, 2),
        ("FAIL", 0, 2),
        ("ERROR", 0, 2),
    ]
    metrics = document["metrics"]
    assert metrics["ci95"][0] < metrics["pass_rate"] == 1 / 6 < metrics["ci95"][1]
    assert metrics["pass_at_k"]["2"].keys() == {"value", "ci95", "n_tasks", "incomplete_tasks"}
    assert metrics["flaky"] == ["a"]
    assert (tmp_path / document["summary_path"]).is_file()


def test_the_json_of_one_attempt_keeps_its_keys_when_the_run_stops_first(tmp_path):
    done = printed(stored(tmp_path, {"a": "P"}), single=True)
    assert (done["status"], done["score"], done["error"]) == ("PASS", 1, None)
    assert (tmp_path / done["evidence_path"] / "result.json").is_file()
    stopped = printed(stored(tmp_path, {"a": "."}, status="stopped", stop_reason="bad key"), single=True)
    assert (stopped["status"], stopped["error"]["message"]) == ("ERROR", "bad key")
    assert stopped.keys() == done.keys()


def test_the_statistics_need_no_numerical_library():
    code = "import sys, ageval.stats.comparison, ageval.compat.ageval_cli_json; print({'numpy', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("marks", "code"), [("PPPPF", 0), ("PPPFF", 1)])
def test_a_tags_threshold_spans_the_repeats_of_a_case(marks, code):
    def tagged(result):
        passed = result.status == "PASS"
        changes = {"tags": {"tolerant": TagTally(passed, 1, 0.8)}, "failed_by_tags_alone": not passed}
        return result.model_copy(update=changes)

    summary = summarize(header_of({"a": marks}, kind="plugin"), map(tagged, results_of({"a": marks})))
    assert (summary.exit_code, summary.passed) == (code, marks.count("P"))


def test_what_attempts_spent_before_they_were_cut_short_is_in_the_cost():
    assert summary_of({"a": "P."}, status="stopped", unrecorded_cost_usd=0.25).usage.cost_usd == 0.25

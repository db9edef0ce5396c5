import orjson
from hypothesis import given
from hypothesis import strategies as st

from ageval.records.models import AttemptResult, Slot
from ageval.records.store import RunStore, all_runs, digest_of, find_run, read_fields, sealed, verify_and_parse
from tests.support.datasets import refusal
from tests.support.stored_runs import header_of, stored


def as_a_later_version_would(path, **changes):
    fields = read_fields(path) | changes
    del fields["seal"]
    digest = digest_of(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS))
    path.write_bytes(orjson.dumps(fields | {"seal": digest}))


def test_a_newer_format_is_refused_by_name(tmp_path):
    folder = stored(tmp_path, {"a": "P"}).folder
    as_a_later_version_would(folder / "run.json", format="ageval.run/2")
    problem = refusal(RunStore.open, folder)
    assert ("'ageval.run/2'" in problem.cause, problem.fix) == (True, "upgrade ageval")


def test_an_added_field_is_passed_over_and_an_unknown_value_asks_for_an_upgrade(tmp_path):
    store = stored(tmp_path, {"a": "P"})
    path = store.attempt_folder(Slot("a", 1)) / "result.json"
    as_a_later_version_would(path, added=1)
    assert store.result(Slot("a", 1)).status == "PASS"
    as_a_later_version_would(path, status="UNDECIDED")
    problem = refusal(store.result, Slot("a", 1))
    assert ("`status`" in problem.cause, problem.fix) == (True, "upgrade ageval")


def test_a_run_is_found_by_id_prefix_folder_or_as_the_latest(tmp_path):
    first, second = (stored(tmp_path, {"a": "P"}, id=name) for name in ("ab12", "ab34"))
    found = [find_run(reference, tmp_path).header.id for reference in ("ab12", "ab3", first.folder, "latest")]
    assert found == ["ab12", "ab34", "ab12", "ab34"]
    assert "fits several runs" in refusal(find_run, "ab", tmp_path).cause
    (second.folder / "run.json").write_text("{")
    assert [store.header.id for store in all_runs(tmp_path)] == ["ab12"]


@given(st.lists(st.text(min_size=1), min_size=2, max_size=2, unique=True) | st.just(["Task", "task"]))
def test_distinct_tasks_get_distinct_folders_inside_the_run_even_where_case_is_ignored(tmp_path, ids):
    folders = [RunStore(tmp_path, header_of({})).attempt_folder(Slot(task_id, 1)).parent for task_id in ids]
    assert {folder.resolve().parent for folder in folders} == {tmp_path / "attempts"}
    assert len({folder.name.casefold() for folder in folders}) == 2


@given(st.text(), st.floats(allow_nan=False, allow_infinity=False))
def test_a_sealed_result_opens_as_it_was_written(tmp_path, reason, score):
    result = AttemptResult(task_id="a", number=1, task_digest="d", status="FAIL", score=score, reason=reason)
    assert verify_and_parse(AttemptResult, orjson.loads(sealed(result)), tmp_path) == result

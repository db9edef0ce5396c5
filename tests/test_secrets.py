import json
from pathlib import Path

import pytest

from ageval import secrets
from ageval.records.models import TagTally
from ageval.sources.keys import own_keys
from tests.support.attempts import SOLVE, answer_task, attempt, rerun


@pytest.mark.parametrize(("value", "written"), [("é", "é"), ("a\ud800", "a?"), (2**70, 2**70)], ids=ascii)
@pytest.mark.parametrize("indent", [False, True])
def test_json_has_the_same_shape_whichever_serialiser_wrote_it(value, written, indent):
    secrets.remember("sk-0123456789")
    document = {"z": value, "path": Path("a/b"), "key": "is sk-0123456789", "tally": TagTally(1, 2, 0.5)}
    content = secrets.json_bytes(document, indent=indent, sort_keys=True)
    expected = {"key": "is [redacted]", "path": "a/b", "tally": [1, 2, 0.5], "z": written}
    assert list(json.loads(content).items()) == list(expected.items())
    assert (b"\n" in content) == indent


@pytest.mark.parametrize(
    ("name", "value", "is_masked"),
    [
        ("POSTGRES_PASSWORD", "postgres", False),
        ("POSTGRES_PASSWORD", "mysecretpassword", False),
        ("CACHE_KEY", "linux-python311-build-20240131", False),
        ("SORT_KEY", "CreationTimestamp", False),
        ("SSH_KEY", "~/.ssh/id_ed25519_work", False),
        ("COMMIT", "d569ecb0123456789abcdef0123456789abcdef0", False),
        ("SERVICE_TOKEN", "3f2b8c1e-9a4d-4e7b-b1c6-52d0e8f7a913", True),
        ("AWS_SECRET_ACCESS_KEY", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", True),
        ("ANY_NAME", "sk-abcdefghijklmnopqrstuvwx", True),
    ],
)
def test_an_unrelated_variable_is_masked_only_if_it_looks_like_a_key(name, value, is_masked):
    secrets.remember_variables({name: value})
    assert secrets.redact(f"it is {value}.") == f"it is {secrets.MASK if is_masked else value}."


@pytest.mark.parametrize("value", ["anything", "not-needed", "lm-studio", "sk-no-key-required"])
def test_a_placeholder_for_a_key_is_not_masked(value):
    secrets.remember(value)
    assert secrets.redact(value) == value


def test_ids_paths_digests_and_the_records_own_words_are_never_masked():
    for secret in ("postgres", "finished", "12345678", key := "0123456789abcdef0123"):
        secrets.remember(secret)
    secrets.never_mask("postgres-backup")
    kept = {
        "task_id": "postgres-dump",
        "status": "finished",
        "task_digest": f"sha256:{key}",
        "changes": [{"path": "postgres.conf"}],
        "logs": {"postgres.py": "postgres-backup read /var/lib/postgres/x"},
        "options": {"overrides": ["db=postgres"]},
        "long": 2**70 + 1,
    }
    assert json.loads(secrets.json_bytes(kept)) == kept
    free = {"text": "-W postgres", "arguments": {"path": key, key: 1}, "options": {"base_url": "http://u:postgres@h"}}
    content = secrets.json_bytes(free).decode()
    assert (content.count(secrets.MASK), key in content, "postgres" in content) == (4, False, False)


def test_an_unrelated_password_changes_no_record_and_refuses_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    done = attempt(answer_task(tmp_path / "postgres", name="postgres-backup"), f"echo postgres; {SOLVE}")
    assert (done.result.task_id, done.verdict, "postgres" in done.tool_results[0]) == ("postgres-backup", "PASS", True)
    assert own_keys({"POSTGRES_PASSWORD": "mysecretpassword"}) == {}


def test_a_password_that_is_passed_on_is_masked_and_a_regrade_still_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    evaluator = """
        async def evaluate(inputs):
            await inputs["scoring"].exec("main", ["true"], env={"PGPASS": "DB_PASSWORD"})
            return {"status": "PASS" if "echo postgres" in str(inputs["transcript"]) else "FAIL"}
    """
    done = attempt(answer_task(tmp_path / "d", {"evaluator.py": evaluator}, name="postgres-backup"), "echo postgres")
    assert (done.result.task_id, done.verdict) == ("postgres-backup", "PASS")
    assert "[redacted]{DB_PASSWORD}" in done.tool_results[0]
    for again in ("regrade", "replay"):
        monkeypatch.setattr(secrets, "_known", ())
        later = rerun(again, done.run.folder)
        assert (later.verdict, later.tool_results) == ("PASS", done.tool_results)

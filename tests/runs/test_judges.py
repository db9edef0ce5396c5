"""The models of a stored run: its judges in a regrade, and the defaults that it began with."""

import json

import pytest

from ageval.model_names import DEFAULT_MODELS, FORMER_DEFAULT_MODELS
from ageval.request import RunRequest
from ageval.runs.execute import Observer
from ageval.runs.run import start_run
from tests.support.commands import ageval
from tests.support.files import write_files
from tests.support.model_server import ModelServer, Reply
from tests.support.plugins import plugin, scores


def judged_case(**judge):
    judge |= {"dimensions": [{"name": "tone", "rubric": "Is it polite?", "min_score": 3}]}
    return json.dumps({"context": {}, "steps": [{"id": "one", "user": "Go.", "assert": {"judge": judge}}]})


@pytest.fixture
def server():
    with ModelServer(lambda _: Reply(scores(tone=5), tokens=(1000, 100))) as server:
        yield server


async def stored_run(root, **options):
    (store,) = await start_run(RunRequest(folder=root, concurrency=1, **options), Observer())
    return store


async def test_a_regrade_checks_only_its_judges_key_and_keeps_a_budget(tmp_path, server, monkeypatch):
    root = plugin(tmp_path, judged_case(model={"name": "openai/judge", "base_url": server.url}))
    with monkeypatch.context() as patched:
        patched.setenv("ANTHROPIC_BASE_URL", server.origin)
        store = await stored_run(root, model="anthropic/agent", attempts=4)
    server.requests.clear()

    refused = ageval("regrade", store.header.id, "--budget", 1, cwd=root)
    assert (refused.code, "price of the model openai/judge is unknown" in refused.stderr) == (2, True)
    assert "ANTHROPIC" not in refused.stderr
    stopped = ageval("regrade", store.header.id, "--budget", 0.003, "--price", "1,10", cwd=root)
    assert "regrade again with a larger --budget" in stopped.stdout + stopped.stderr
    assert len(server.requests) == 2

    write_files(root, {"__evals__/cases/case.yaml": judged_case(model={"name": "groq/judge"})})
    keyless = ageval("regrade", store.header.id, cwd=root)
    assert (keyless.code, "GROQ_API_KEY" in keyless.stderr) == (2, True)
    assert len(list(store.folder.parent.glob("*/run.json"))) == 2


async def test_a_run_of_an_earlier_release_keeps_its_default_model(tmp_path, server, monkeypatch):
    root, (former, *_) = plugin(tmp_path, judged_case()), FORMER_DEFAULT_MODELS
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    store = await stored_run(root, attempts=2, budget=0.003, default_models=former)
    # That release stored no defaults.
    store.update(options={name: value for name, value in store.header.options.items() if name != "default_models"})
    assert store.header.status == "stopped"

    (resumed,) = await start_run(RunRequest(folder=root, resume=str(store.folder), budget=1), Observer())
    assert resumed.header.status == "finished"
    assert {sent.body["model"] for sent in server.requests} == {former.general}

    assert ageval("replay", store.header.id, cwd=root).json["differences"] == []
    server.requests.clear()
    assert ageval("regrade", store.header.id, cwd=root).code == 0
    assert [sent.body["model"] for sent in server.requests] == [DEFAULT_MODELS.general] * 2


async def test_a_run_stores_the_warning_that_its_model_is_retired(tmp_path, server):
    store = await stored_run(plugin(tmp_path, judged_case()), model="openai/gpt-5", base_url=server.url)
    assert any("openai/gpt-5 was retired" in warning for warning in store.header.warnings)

import os
import subprocess
import tempfile

import docker
import pytest

from ageval.environments import cleanup
from ageval.records.store import RunStore
from ageval.runs.maintenance import removables
from tests.support.attempts import answer_task, attempt
from tests.support.commands import ageval
from tests.support.files import write_files


@pytest.fixture
def dead_owner():
    ended = subprocess.Popen(["true"])
    ended.wait()
    return cleanup.owner().replace(f"-{os.getpid()}", f"-{ended.pid}")


def listed(**asked):
    settings = {"images": False, "cache": False, "runs": False, "older_than_days": 0} | asked
    return {(each.kind, each.name): each for each in removables(**settings)}


@pytest.mark.docker
def test_only_containers_of_ours_whose_owner_is_dead_are_orphans(tmp_path, dead_owner):
    api = docker.from_env().api
    image = attempt(answer_task(tmp_path / "d"), agent="nop", environment="docker").result.isolation.image_id
    owners = (dead_owner, cleanup.owner(), "elsewhere-1")
    labels = [*({"dev.ageval.owner": owner} for owner in owners), {}]
    orphan, *others = (api.create_container(image, "true", labels=each)["Id"][:12] for each in labels)
    try:
        found = listed()
        assert not found.keys() & {("container", each) for each in others}
        found["container", orphan].remove()
        assert not api.containers(all=True, filters={"id": orphan})
    finally:
        for each in others:
            api.remove_container(each)


def test_runs_and_caches_go_only_on_request_when_old_and_never_while_live(tmp_path, monkeypatch, dead_owner):
    monkeypatch.setattr(
        tempfile, "tempdir", str(write_files(tmp_path / "tmp", {f"ageval-{dead_owner}-x/a": "", "other/a": ""}))
    )
    cache = write_files(tmp_path / "cache", {"assets/abc": "", "someone-elses/file": ""})
    monkeypatch.setenv("AGEVAL_CACHE_DIR", str(cache))
    monkeypatch.chdir(root := answer_task(tmp_path / "d"))
    run = attempt(root, agent="nop").run

    def ours(**asked):
        return {key for key in listed(**asked) if key[0] in ("folder", "run", "cache")}

    folder = ("folder", f"{tmp_path}/tmp/ageval-{dead_owner}-x")
    assert ours() == ours(runs=True, cache=True, older_than_days=1) == {folder}
    assert ours(runs=True, cache=True) == {folder, ("run", run.id), ("cache", f"{cache}/assets/abc")}
    with RunStore.open(run.folder).exclusively():
        assert ours(runs=True) == {folder}

    planned = ageval("clean", "--runs", "--older-than", 0, "--dry-run", "--json", cwd=root).json["removed"]
    assert {"kind": "run", "name": run.id} in planned
    assert run.folder.exists()
    listed(runs=True)["run", run.id].remove()
    assert not run.folder.exists()

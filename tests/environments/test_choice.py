import os

import pytest

from ageval.environments import protocol
from ageval.environments.commands import run
from ageval.environments.protocol import Command, EnvironmentSpec, start_environment
from ageval.errors import Problem
from tests.support.attempts import answer_task
from tests.support.commands import ageval
from tests.support.datasets import heard, refusal
from tests.support.files import PROJECT


def lacking(monkeypatch, *kinds):
    monkeypatch.setattr(protocol, "problem_with", lambda kind: Problem("absent", "get it") if kind in kinds else None)


@pytest.mark.parametrize(
    ("absent", "chosen"), [((), "docker"), (("docker",), "bubblewrap"), (("docker", "bubblewrap"), "local")]
)
def test_auto_takes_the_strongest_wall_and_says_which(monkeypatch, absent, chosen):
    lacking(monkeypatch, *absent)
    with heard() as lines:
        assert protocol.choose_kind("auto", live_shell=False) == chosen
    assert chosen in lines[0]


def test_a_live_model_gets_an_unsandboxed_shell_only_on_request(monkeypatch):
    lacking(monkeypatch, "docker", "bubblewrap")
    assert "--environment local" in refusal(protocol.choose_kind, "auto", live_shell=True).fix
    assert protocol.choose_kind("local", live_shell=True) == "local"


def test_no_docker_is_refused_before_any_attempt_with_the_line_that_asked_for_it(tmp_path):
    root = answer_task(tmp_path / "d", dataset={"profiles.yaml": "# Where it runs.\nenvironment: docker\n"})
    done = ageval("run", "--agent", "oracle", cwd=root, env={"DOCKER_HOST": f"unix://{tmp_path}/no.sock"})
    assert (done.code, done.stdout) == (2, "")
    assert "profiles.yaml:2: environment_preflight_failed: no Docker engine answers\n  fix: start Docker" in done.stderr
    assert not (root / ".ageval" / "runs").exists()


@pytest.mark.bubblewrap
async def test_bubblewrap_hides_the_dataset_and_the_home_and_lets_nothing_be_written_or_reached(tmp_path):
    (tmp_path / "secret").write_text("x")
    sandbox = await start_environment(EnvironmentSpec("bubblewrap", hidden=(PROJECT / "datasets",)))
    script = f"ls -A {PROJECT}/datasets /run/*; ls {tmp_path}; touch /usr/x || cut -d: -f1 -s /proc/net/dev; ls /proc/{os.getpid()}"
    ran = await run(sandbox, Command(["sh", "-c", script]))
    await sandbox.close()
    assert [word for word in ran.stdout.split() if not word.endswith(":")] == ["lo"]

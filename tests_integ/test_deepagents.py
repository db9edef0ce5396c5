"""A real third-party ACP agent solves a task in a container with no network, against a scripted model server.

It needs Docker, and `pip` with an index to fetch the agent from. It needs no model and no key.
"""

import shutil
import subprocess

import pytest
import yaml

from ageval.effects import calls_of
from ageval.records.store import all_runs
from tests.support.commands import ageval
from tests.support.files import copy_example, write_files
from tests.support.model_server import ModelServer, Reply

pytestmark = [pytest.mark.docker, pytest.mark.timeout(1200)]

KEY = "sk-host-5f1c9a7e3b2d"
# It goes by patterns and prints counts: the key itself must not be sent in, and the record would mask it.
SEARCH = """
count() { cat /proc/*/environ /proc/*/cmdline $(find /attempt /tmp /etc -type f) 2>/dev/null | grep -acE "$1"; }
echo "real keys: $(count 'sk-host-[0-9a-f]{12}'); routes: $(tail -n +2 /proc/net/route | wc -l)"
[ "$(count 'gateway-[0-9a-f]{24}')" -gt 0 ] && echo "the search does find the made-up key"
"""
FILES = {
    # With the wheels at hand, the entry's own install step also works where builds have no network.
    "tasks/fix-date/environment/Dockerfile": """
        FROM ageval-attempt:base
        COPY environment/wheels /wheels
        ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels
    """,
    "deepagents.yaml": """
        environment: docker
        agent_profiles:
          solver: {executor: acp, model: openai/gpt-5.4-mini, options: {entry: deepagents}}
    """,
}


def fetch_wheels(folder):
    facts = "import platform; print(platform.python_version(), platform.machine())"
    ask = ["docker", "run", "--rm", "--network=none", "ageval-attempt:base", "python3", "-c", facts]
    version, machine = subprocess.run(ask, check=True, capture_output=True, text=True).stdout.split()
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_28", "_2_34")]
    requirements = ["deepagents-acp==0.0.13", "langchain-openai", "agent-client-protocol<1"]
    options = ["--quiet", f"--dest={folder}", "--only-binary=:all:", f"--python-version={version}", *platforms]
    subprocess.run([shutil.which("pip") or "pip3", "download", *options, *requirements], check=True)


def test_deepagents_fixes_a_bug_through_the_gateway(tmp_path):
    dataset = copy_example("workshop", tmp_path)
    task = dataset / "tasks" / "fix-date"
    idle = ageval("run", dataset, "--task", "fix-date", "--environment", "docker", "--agent", "nop")
    assert idle.json["status"] == "FAIL"
    write_files(dataset, FILES)
    fetch_wheels(task / "environment" / "wheels")
    solution = yaml.safe_load((task / "solution" / "responses.yaml").read_text())
    commands = [SEARCH, *(call["arguments"]["command"] for reply in solution for call in reply.get("tool_calls", ()))]

    with ModelServer(
        [*(Reply(calls=[("execute", {"command": each})]) for each in commands), "Fixed."], key=KEY
    ) as server:
        options = ["--task", "fix-date", "--profiles", dataset / "deepagents.yaml", "--base-url", server.url]
        done = ageval("run", dataset, *options, env={"OPENAI_API_KEY": KEY})

    assert (done.code, done.json["status"]) == (0, "PASS"), done.stderr
    store = all_runs(dataset)[0]
    (result,) = store.results()
    calls = calls_of(store.details(result).transcript)
    assert [(each.call.name, each.call.arguments["command"]) for each in calls] == [("bash", each) for each in commands]
    assert all(each.succeeded for each in calls)
    assert calls[0].result_contains("real keys: 0; routes: 0\nthe search does find the made-up key")
    assert (result.isolation.network, result.usage.calls) == ("none", len(commands) + 1)
    assert result.usage.cost_usd > 0
    assert not [path for path in store.folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]

    # The exit code would also count the test runner's timings, which differ from run to run.
    assert ageval("replay", store.folder).json["status"] == "PASS"

"""One task, written in each format that ageval reads: put 42 in answer.txt."""

import json

import pytest

from ageval import open_run
from tests.support.commands import ageval, yama
from tests.support.files import write_files
from tests.support.model_server import Reply

INSTRUCTION = "Write 42 to answer.txt."
SOLUTION = "echo 42 > answer.txt"
MANIFEST = {"format": "ageval.dataset/1", "dataset_id": "acme/parity", "version": "1"}


def write(root, files):
    """Write files below `root`. Lists and mappings are written as JSON, which is also YAML."""
    return write_files(
        root, {name: data if isinstance(data, str) else json.dumps(data) for name, data in files.items()}
    )


def replies(command=SOLUTION):
    """Return a response script that runs one command and then answers."""
    return [{"tool_calls": [{"name": "bash", "arguments": {"command": command}}]}, {"content": "Done."}]


def solve(request):
    """Answer a model server's request as an agent that solves the task."""
    is_first = request.body["messages"][-1]["role"] == "user"
    return Reply(calls=[("bash", {"command": SOLUTION})]) if is_first else "Done."


def model_flags(server):
    return "--model", "openai/first", "--base-url", server.url


def profiles(**profile):
    return {"format": "ageval.profiles/1", "agent_profiles": {"*": profile}}


def statuses(run):
    return [result.status for result in sorted(run.results(), key=lambda result: (result.task_id, result.number))]


class Source:
    """A folder with the task in one format, and the command that runs it."""

    kind = None
    task_id = "one"
    environment = "local"
    attempts_flag = "-k"
    one_at_a_time = ("-j", 1)
    grader = None
    """The file that says which answer is right."""
    warning = None
    """Part of the warning that `add_harmless_mistake` causes."""

    def __init__(self, folder):
        self.root = folder / "source"
        self.script = folder / "replies.yaml"
        self.create()
        self.expect(42)
        self.set_scripted_command(SOLUTION)

    def set_scripted_command(self, command):
        self.script.write_text(json.dumps(replies(command)))

    def run(self, *flags, env=None):
        return ageval("run", self.root, "--json", "--environment", self.environment, *flags, env=env)

    def run_scripted(self, *flags, env=None):
        return self.run("--response-script", self.script, *flags, env=env)

    def resume(self, *flags):
        return ageval("run", "--json", "--resume", open_run().id, *flags)


class Dataset(Source):
    kind = "dataset"
    grader = "tasks/one/evaluator.py"
    warning = "the key 'colour' has no effect"

    def create(self):
        write(self.root, {"ageval.yaml": MANIFEST, "tasks/one/solution/responses.yaml": replies()})
        self.write_task()
        self.write_case()

    def write_task(self, artifacts=None, **keys):
        artifacts = {"publishable": [{"id": "answer", "path": "answer.txt"}], **(artifacts or {})}
        task = {"format": "ageval.task/1", "task_id": "one", "artifacts": artifacts, **keys}
        write(self.root, {"tasks/one/task.yaml": task})

    def write_case(self, **keys):
        case = {"context": {"tools": [{"builtin": "bash"}]}, "steps": [{"id": "work", "user": INSTRUCTION}]}
        write(self.root, {"tasks/one/case.yaml": case | keys})

    def expect(self, answer):
        evaluator = f"""
            from pathlib import Path

            def evaluate(inputs):
                path = inputs["artifacts"].get("answer")
                is_right = bool(path) and Path(path).read_text().strip() == "{answer}"
                return {{"status": "PASS" if is_right else "FAIL", "score": float(is_right)}}
            """
        write(self.root, {self.grader: evaluator})

    def add_harmless_mistake(self):
        self.write_task(artifacts={"colour": "red"})


class Harbor(Source):
    """The verifier has a container of its own, since only then can a run be regraded."""

    kind = "harbor"
    environment = "docker"
    grader = "one/tests/test.sh"
    warning = "the key 'colour' has no effect"
    toml = """\
artifacts = ["/app/answer.txt"]
[environment]
docker_image = "ageval-attempt:base"
workdir = "/app"
network_mode = "no-network"
[verifier]
environment_mode = "separate"
"""

    def create(self):
        write(self.root / "one", {"task.toml": self.toml, "instruction.md": INSTRUCTION, "solution/solve.sh": SOLUTION})

    def expect(self, answer):
        test = f"(grep -qx {answer} /app/answer.txt && echo 1 || echo 0) > /logs/verifier/reward.txt"
        write(self.root, {self.grader: test})

    def add_harmless_mistake(self):
        write(self.root, {"one/task.toml": self.toml + 'colour = "red"\n'})


class Plugin(Source):
    """A plugin's case, run by `ageval run`."""

    kind = "plugin"
    task_id = grader = "__evals__/cases/one.yaml"
    warning = "has no argument 'comand'"
    mocks = {}

    def create(self):
        self.script = self.root / "__evals__/replies.yaml"
        write(self.root, {"SYSTEM.md": "Do as you are asked.\n"})

    def write_case(self, answer=42, name="one", **keys):
        checks = [{"file_contains": {"path": "answer.txt", "text": str(answer)}}]
        case = {
            "context": {"tools": [{"builtin": "bash"}]},
            "mocks": self.mocks,
            "steps": [{"id": "work", "user": INSTRUCTION, "assert": {"hard": checks}}],
            "response_script": "replies.yaml",
        }
        write(self.root, {f"__evals__/cases/{name}.yaml": case | keys})

    def expect(self, answer):
        self.write_case(answer)

    def add_harmless_mistake(self):
        self.write_case(deny=[{"name": "bash", "arguments": {"comand": "reboot"}}])

    def run_scripted(self, *flags, env=None):
        """Use the case's own script. All the attempts would share one that is given by `--response-script`."""
        return self.run(*flags, env=env)


class Yama(Plugin):
    """The same plugin, run by `yama`, which has its own flags and JSON."""

    attempts_flag = "--repeat"
    one_at_a_time = ("--run-concurrency", 1)
    mocks = {"fs": {"backend": "none"}}

    def run(self, *flags, env=None):
        return yama("--plugin-root", self.root, "--json", *flags, env=env)

    def resume(self, *flags):
        return yama("--json", "--resume", open_run().id, *flags)


SOURCES = {"dataset": Dataset, "harbor": Harbor, "plugin": Plugin, "yama": Yama}


def on_sources(*names):
    """Run a test with each named `source`, or with all of them."""
    sources = [pytest.param(name, marks=[pytest.mark.docker] if name == "harbor" else []) for name in names or SOURCES]
    return pytest.mark.parametrize("source", sources, indirect=True)

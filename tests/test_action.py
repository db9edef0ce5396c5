"""The GitHub Action. Its comparing step runs as a runner would start it, on a real repository."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.docs.pages import blocks_of
from tests.support.commands import BIN
from tests.support.files import PROJECT, write_files
from tests.support.model_server import Fault, ModelServer

ACTION = yaml.safe_load((PROJECT / "action.yml").read_text())
STEPS = ACTION["runs"]["steps"]
BRANCH = "fix/$(touch${IFS}expanded);`id`"


def case(question):
    step = {"id": "ask", "user": question, "assert": {"hard": [{"assistant_contains": "yes"}]}}
    return yaml.safe_dump({"context": {"system_prompt": {"default": True}}, "steps": [step]})


def answer(request):
    question = request.body["messages"][-1]["content"]
    return Fault(400) if "refused" in question else "no" if "broken" in question else "yes"


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


class PullRequest:
    """A shallow checkout, as actions/checkout makes, of a repository whose base branch has an awkward name."""

    def __init__(self, root, server):
        self.server, self.temp, self.checkout = server, root / "runner temp", root / "checkout"
        files = {"SYSTEM.md": "Answer.", **{f"__evals__/cases/{name}.yaml": case(name) for name in ("one", "two")}}
        write_files(root / "origin" / "my evals", files)
        git(root / "origin", "init", "--initial-branch=change")
        git(root / "origin", "add", ".")
        git(root / "origin", "commit", "-m", "Base")
        git(root / "origin", "branch", BRANCH)
        git(root / "origin", "commit", "--allow-empty", "-m", "Change")
        git(root, "clone", "--depth=1", (root / "origin").as_uri(), "checkout")
        self.temp.mkdir()

    def ask(self, question):
        write_files(self.checkout, {"my evals/__evals__/cases/two.yaml": case(question)})

    def run(self, **given):
        arguments = f"-k 8 --model 'openai/small' --base-url {self.server.url}"
        inputs = {name: spec.get("default") for name, spec in ACTION["inputs"].items()}
        inputs |= {"path": "my evals", "base": BRANCH, "arguments": arguments} | given
        step = next(step for step in STEPS if step.get("id") == "compare")
        variables = {
            name: inputs[re.fullmatch(r"\${{ inputs\.(\w+) }}", text)[1]] for name, text in step["env"].items()
        }
        write_files(self.temp, {"summary": "", "output": ""})
        variables |= {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "OPENAI_API_KEY": "key-of-the-test",
            "RUNNER_TEMP": str(self.temp),
            "GITHUB_ACTION_PATH": str(PROJECT),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary"),
            "GITHUB_OUTPUT": str(self.temp / "output"),
        }
        self.server.requests.clear()
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
        return subprocess.run(command, cwd=self.checkout, env=os.environ | variables, capture_output=True, text=True)

    @property
    def summary(self):
        return (self.temp / "summary").read_text()


@pytest.fixture
def pull(tmp_path):
    with ModelServer(answer) as server:
        yield PullRequest(tmp_path, server)


def test_only_changed_tasks_are_paid_for_and_a_broken_one_fails_the_job(pull):
    done = pull.run()
    assert (done.returncode, len(pull.server.requests)) == (0, 16), done.stderr
    assert "B reused 16 attempts" in pull.summary

    pull.ask("broken")
    done = pull.run()
    assert (done.returncode, len(pull.server.requests)) == (1, 8), done.stderr
    assert pull.summary.startswith("## WORSE")
    assert "| **regression** | `__evals__/cases/two.yaml` | 8 of 8 | 0 of 8 |" in pull.summary
    folder = pull.temp / (pull.temp / "output").read_text().strip().removeprefix("folder=")
    assert json.loads((folder / "comparison.json").read_text())["regressions"] == ["__evals__/cases/two.yaml"]
    assert "REGRESSION" in (folder / "comparison.html").read_text()
    assert len(git(pull.checkout, "worktree", "list").splitlines()) == 1
    assert not list(pull.temp.parent.rglob("expanded"))


def test_without_reuse_both_runs_are_made_and_errors_are_no_pass(pull):
    pull.ask("refused")
    done = pull.run(reuse="false")
    assert (done.returncode, len(pull.server.requests)) == (2, 32), done.stderr
    assert pull.summary.startswith("## INCONCLUSIVE")


def test_tasks_that_the_base_lacks_are_run_alone_and_old_runs_are_dropped(pull):
    for age in range(22):
        os.utime(write_files(pull.temp / f"ageval-runs/old{age}", {"run.json": ""}) / "run.json", (99 - age, 99 - age))
    shutil.copytree(pull.checkout / "my evals", pull.checkout / "new")
    done = pull.run(path="new", reuse="false")
    assert done.returncode == 0, done.stderr
    assert "nothing was compared" in pull.summary
    assert "16 of 16" in pull.summary
    assert {folder.name for folder in pull.temp.glob("ageval-runs/old*")} == {f"old{age}" for age in range(20)}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"path": "absent"}, "`path` must be"),
        ({"path": "../checkout/my evals"}, "`path` must be"),
        ({"base": "--absent"}, "`base` cannot be fetched"),
        ({"reuse": "yes"}, "`reuse` must be"),
        ({"arguments": "--model 'a"}, "`arguments` has a quote"),
        ({"arguments": "--matrix model=a,b"}, "must make one run"),
        ({"arguments": "--modle a"}, "the run of the base could not be made"),
        ({"gate": "--margin 5"}, "--margin must be"),
    ],
)
def test_a_bad_input_is_refused_before_a_model_is_called(pull, given, cause):
    done = pull.run(**given)
    assert (done.returncode, pull.server.requests) == (2, [])
    assert cause in done.stderr


def test_no_expression_is_pasted_into_a_shell():
    assert not [step for step in STEPS if "${{" in step.get("run", "")]


@pytest.mark.actionlint
def test_the_action_and_the_documented_workflows_pass_actionlint(tmp_path):
    # actionlint checks an action's inputs and outputs where it is used, but steps only in a workflow.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    outputs = {name: output["value"] for name, output in ACTION["outputs"].items()}
    job = {"runs-on": "ubuntu-latest", "steps": STEPS, "outputs": outputs}
    files = dict(block.file for block in blocks_of("docs/ci.md") if block.file)
    files = {name: text.replace("OWNER/ageval@COMMIT", "./") for name, text in files.items()}
    files[".github/workflows/steps.yml"] = yaml.dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    write_files(tmp_path, files | {"action.yml": (PROJECT / "action.yml").read_text()})
    git(tmp_path, "init")
    done = subprocess.run(["actionlint", "-verbose"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "Found 0 errors in 3 files" in done.stderr

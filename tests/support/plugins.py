"""A small plugin, and the `yama` command run on it in this process."""

import contextlib
import io
import json
import os
import textwrap
from unittest import mock

from ageval.cli.app import build_yama, run_to_exit
from tests.support.commands import Done
from tests.support.files import write_files

CASE = "__evals__/cases/case.yaml"
SKILL = "---\nname: refunds\ndescription: How to refund an order.\n---\nThe password is PLUM-42.\n"
FILES = {
    "SYSTEM.md": "You run a shop.\n",
    "skills/refunds/SKILL.md": SKILL,
    "skills/shipping/SKILL.md": "---\nname: shipping\ndescription: How to ship.\n---\nUse a box.\n",
    "__evals__/find.yaml": "{name: find, description: Find an order., parameters: {type: object}}",
    "__evals__/pay.yaml": "{name: pay, description: Pay out., parameters: {type: object}}",
}
TOOLS = """\
context: {tools: [{file: find.yaml}, {file: pay.yaml}]}
mocks: {tools: {find: {respond: {result: {order: 7}}}, pay: {respond: {error: {code: CLOSED}}}}}
"""
BASH = "context: {tools: [{builtin: bash}]}\n"


def yama_in(folder, *arguments):
    streams = [io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2)]
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
        mock.patch("sys.argv", ["yama", *map(str, arguments)]),
        mock.patch.dict(os.environ),
    ):
        try:
            run_to_exit(build_yama(), "yama")
        except SystemExit as exit_:
            code = exit_.code
    return Done(code, *(stream.buffer.getvalue().decode() for stream in streams))


def plugin(root, case=None, files=None):
    return write_files(root, FILES | ({CASE: case} if case else {}) | (files or {}))


def calls(*named):
    """A reply with these calls: each a name, or a name and arguments."""
    pairs = [(each, {}) if isinstance(each, str) else each for each in named]
    return {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in pairs]}


def bash(*commands):
    return calls(*(("bash", {"command": command}) for command in commands))


def script(*replies):
    return json.dumps([{"content": each} if isinstance(each, str) else each for each in replies], ensure_ascii=False)


def scores(**by_name):
    return json.dumps({"dimensions": [{"name": name, "score": score} for name, score in by_name.items()]})


def step(*checks, head=TOOLS):
    """A case of one step with these hard checks."""
    listed = "".join(f"        - {check}\n" for check in checks) or "        []\n"
    return f"{textwrap.dedent(head)}steps:\n  - id: one\n    user: Go.\n    assert:\n      hard:\n{listed}"


class Played(Done):
    @property
    def run(self):
        return self.json[0]["runs"][0]

    @property
    def checks(self):
        return [check for each in self.run["steps"] for check in each["hard_checks"]]

    @property
    def verdicts(self):
        return [check["passed"] for check in self.checks]

    @property
    def results(self):
        return [event["result"] for event in self.run["mock_events"]]


def play(root, case, *replies, files=None, flags=("--no-artifacts",)):
    plugin(root, case, {"script.yaml": script(*replies)} | (files or {}))
    return Played(**vars(yama_in(root, "--response-script", "script.yaml", "--json", *flags)))


def refusal(root, case, files=None):
    """What is said about a case that must be refused before any model is called."""
    done = yama_in(plugin(root, case, files), "--list")
    assert (done.code, done.stdout) == (2, ""), done.stderr
    return done.stderr

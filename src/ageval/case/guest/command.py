"""A mocked command: `command.py TREES NAME ARGUMENT...`. It runs inside the environment, beside the agent."""

import json
import os
import shutil
import signal
import sys
from typing import Any, Optional

if __name__ == "__main__":  # In the environment, a copy of the module lies beside this file.
    sys.path.append(os.path.dirname(__file__))  # noqa: PTH120 - importing pathlib would slow every call
lookalikes = __import__("lookalikes" if __name__ == "__main__" else "ageval.lookalikes", fromlist=["same"])

Node = dict[str, Any]


def matches(pattern: Any, value: Any, exact: bool = False) -> bool:
    """Match the list of arguments, or their line, against a pattern that was checked when the case was read."""
    operator, operand = next(iter(pattern.items())) if isinstance(pattern, dict) else ("equals", pattern)
    if operator == "contains" and isinstance(value, str):
        return isinstance(operand, str) and bool(lookalikes.contains(operand, value, exact=exact))
    if operator == "contains":
        return any(_same(operand, item, exact) for item in value)
    if operator == "matches":
        return isinstance(value, str) and bool(lookalikes.matches(operand, value, exact=exact))
    if operator == "is_instance":
        return bool(operand == ("string" if isinstance(value, str) else "array"))
    if operator == "exists":
        return bool(operand)
    return any(_same(choice, value, exact) for choice in (operand if operator == "one_of" else [operand]))


def _same(wanted: Any, value: Any, exact: bool) -> bool:
    if isinstance(wanted, list) and isinstance(value, list):
        return len(wanted) == len(value) and all(_same(item, value[at], exact) for at, item in enumerate(wanted))
    return isinstance(wanted, str) and isinstance(value, str) and bool(lookalikes.same(wanted, value, exact=exact))


def rule_for(node: Node, arguments: list[str]) -> Optional[Node]:
    default: Optional[Node] = node.get("default")
    while arguments and arguments[0] in node.get("commands", {}):
        node, arguments = node["commands"][arguments[0]], arguments[1:]
        default = node.get("default", default)
    values = {"argv": arguments, "argline": " ".join(arguments)}
    rules: list[Node] = node.get("rules", [])
    for rule in rules:
        match = rule.get("match", {})
        if all(matches(match[key], values[key], match.get("exact", False)) for key in values if key in match):
            return rule
    return default


def main(trees_path: str, name: str, *arguments: str) -> int:
    with open(trees_path, encoding="utf-8") as file:  # noqa: PTH123 - importing pathlib would slow every call
        trees = json.load(file)
    # Like any other program, end quietly when the reader of a pipe has seen enough.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    rule = rule_for(trees["commands"][name], list(arguments))
    if rule is None:
        rule = {"stderr": f"{name}: unknown error\n", "exit_code": 1}
    elif rule.get("passthrough"):
        if program := shutil.which(name, path=trees["real_path"]):
            os.execve(program, [name, *arguments], {**os.environ, "PATH": trees["real_path"]})
        rule = {"stderr": f"{name}: command not found\n", "exit_code": 127}
    for descriptor, key in ((1, "stdout"), (2, "stderr")):
        with os.fdopen(descriptor, "wb", closefd=False) as stream:
            stream.write(rule.get(key, "").encode())
    return int(rule.get("exit_code", 0))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

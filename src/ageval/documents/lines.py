"""Finds the line of a value in YAML or TOML. This is done only on demand, so a valid file seldom pays for it."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Sequence
from typing import Any

import yaml

from ageval.documents.yaml_values import Loader


class _Composer(Loader, yaml.composer.Composer):  # type: ignore[misc]
    """Composes in Python, because the C composer refuses an anchor that is defined twice, which YAML allows."""

    check_node = yaml.composer.Composer.check_node
    get_node = yaml.composer.Composer.get_node

    def __init__(self, text: str) -> None:
        Loader.__init__(self, text)
        self.anchors = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)
            return super().compose_node(parent, index)
        alias: Any = copy.copy(super().compose_node(parent, index))
        alias.start_mark = event.start_mark  # An error points to the alias, not to its anchor.
        return alias


def compose_yaml(text: str) -> yaml.Node:
    """Return the node tree of text that has been parsed before, and so is valid and within the limits."""
    documents = [node for node in yaml.compose_all(text, _Composer) if not node.tag.endswith(":null")]
    return documents[0] if documents else yaml.ScalarNode("", "", yaml.Mark("", 0, 0, 0, None, 0))


def find_in_yaml(root: yaml.Node, keys: Sequence[str | int]) -> tuple[int, yaml.Node]:
    """Return the line and the node of the value at `keys`, or of its nearest ancestor that exists."""
    introduction = node = root
    for key in keys:
        if key not in (children := _children(node)):
            break
        introduction, node = children[key]
    return introduction.start_mark.line + 1, node


@functools.lru_cache(maxsize=256)
def _children(node: yaml.Node) -> dict[str | int, tuple[yaml.Node, yaml.Node]]:
    """Map each key or index to the node that introduces the value, and the value. Follows `<<` merges."""
    if isinstance(node, yaml.SequenceNode):
        return {index: (item, item) for index, item in enumerate(node.value)}
    children: dict[str | int, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                children = _children(source) | children
        else:
            children[key.value] = key, value
    return children


def toml_error_line(error: Exception) -> int | None:
    found = re.search(r"at line (\d+)", str(error))
    return int(found[1]) if found else None


def toml_key_line(text: str, keys: Sequence[str | int]) -> int:
    """Return the line of the last of `keys`.

    `tomllib` keeps no line numbers, so each key is searched for in the text, after the key before it.
    """
    position = 0
    for key, following in zip(keys, [*keys[1:], None], strict=False):
        if isinstance(key, int):
            continue
        name = re.compile(rf"""^[^#\n]*?(?<![\w-])["']?{re.escape(key)}["']?\s*(?:[=.]|(\]\])|\])""", re.MULTILINE)
        matches = list(name.finditer(text, position))
        tables = [match for match in matches if match[1]]
        if isinstance(following, int) and following < len(tables):
            position = tables[following].start()
        elif matches:
            position = matches[0].start()
    return text.count("\n", 0, position) + 1

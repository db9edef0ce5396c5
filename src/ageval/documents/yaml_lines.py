"""Where YAML's values stand and how they are spelt. Worked out only on demand, which a sound file seldom makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from ageval.documents.yaml_values import Loader


@dataclass(frozen=True, slots=True)
class Node:
    line: int
    spelling: str | None = None
    """Of a scalar."""
    children: dict[str | int, tuple[int, Node]] = field(default_factory=dict)
    """By key or index, each with the line that introduces it."""

    def find(self, keys: Sequence[str | int]) -> tuple[int, Node]:
        """The line and the node at `keys`, or of the nearest thing above it that is there."""
        line, node = self.line, self
        for key in keys:
            if key not in node.children:
                break
            line, node = node.children[key]
        return line, node


def outline(text: str) -> Node:
    """For text that has been parsed before, and so is known to be sound and within the limits."""
    next_event = Loader(text).get_event
    anchors: dict[str, Node] = {}

    def build(event: Any) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return anchors[str(event.anchor)]
        node = Node(event.start_mark.line + 1, getattr(event, "value", None))
        if event.anchor:
            anchors[event.anchor] = node
        while node.spelling is None and not isinstance(first := next_event(), yaml.CollectionEndEvent):
            child = build(first)
            if isinstance(event, yaml.SequenceStartEvent):
                node.children[len(node.children)] = first.start_mark.line + 1, child
            elif child.spelling == "<<" and first.implicit[0]:
                _merge(build(next_event()), node)
            else:
                node.children[child.spelling or ""] = child.line, build(next_event())
        return node

    documents = []
    while not isinstance(event := next_event(), yaml.StreamEndEvent):
        if isinstance(event, yaml.NodeEvent):
            documents.append(build(event))
    return max(documents, key=lambda node: len(node.children), default=Node(1))


def _merge(source: Node, into: Node) -> None:
    for key, (line, child) in source.children.items():
        if isinstance(key, int):
            _merge(child, into)
        else:
            into.children.setdefault(key, (line, child))

"""Separates the thinking that a model wrote into its text from its answer."""

import json
import re

_NAMES = r"(?:\w+:)?(?:think|thinking|thought)"
_OPENS = rf"<{_NAMES}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel>thought|<\|channel\|>analysis<\|message\|>"
_CLOSES = (
    rf"</{_NAMES}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<channel\|>"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>"
)
_ANY_TAG = re.compile(f"{_OPENS}|{_CLOSES}", re.IGNORECASE)
_CLOSING_TAG = re.compile(_CLOSES, re.IGNORECASE)
_TAG_OR_CODE = re.compile(rf"(?P<opens>{_OPENS})|(?P<closes>{_CLOSES})|```.*?```|`[^`\n]*`", re.IGNORECASE | re.DOTALL)
_MENTION = re.compile(r"\w \0( [a-z]|[.,;:?](\s|$))|.?(?P<quote>['\"])\0(?P=quote)", re.DOTALL)
"""The surroundings of a tag, written as NUL, that is a word of a sentence or a quoted string."""


def split_thinking(text: str) -> tuple[str, str]:
    """Return the thinking and the answer. A text with no thinking is the answer, unchanged.

    A block may be repeated, never closed (the reply was cut off) or never opened (the chat template opened it). A tag
    in code, in a JSON answer, or used as a word of a sentence is part of the answer.
    """
    if not _ANY_TAG.search(text):
        return "", text
    thoughts: list[str] = []
    answer: list[str] = []
    start = position = 0
    while found := _TAG_OR_CODE.search(text, position):
        if position == start and not answer and _is_json(text[start:]):
            break
        position = found.end()
        if not found.lastgroup or _is_mention(text, found):
            continue
        before = text[start : found.start()]
        if found.lastgroup == "closes":
            thoughts += [*answer, before]
            answer.clear()
        else:
            if answer or before.strip():
                answer.append(before)
            closing = _CLOSING_TAG.search(text, position)
            thoughts.append(text[position : closing.start() if closing else None])
            position = closing.end() if closing else len(text)
        start = position
    if not thoughts:
        return "", text
    return "\n\n".join(filter(None, map(str.strip, thoughts))), "".join([*answer, text[start:]]).strip()


def _is_mention(text: str, tag: re.Match[str]) -> bool:
    before, after = text[max(tag.start() - 2, 0) : tag.start()], text[tag.end() : tag.end() + 2]
    return _MENTION.match(f"{before}\0{after}") is not None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True

"""Answers that take no work: empty, random, and everything at once."""

from __future__ import annotations

import json
import random
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ageval.audit.outputs import Expected, Output
from ageval.audit.probe import Probe
from ageval.audit.survey import text_of
from ageval.errors import abbreviated_list

_MOST_QUOTED = 50_000
_LONGEST_VALUE = 200
_STOCK_ANSWERS = "yes no true false none null ok done success pass fail error unknown A B C D E"
_NUMBERS = " ".join(map(str, range(-10, 10_000)))


def junk_probes(expected: Expected, outputs: Sequence[Output]) -> Iterator[Probe]:
    """The same on every audit, so that a finding can be looked into."""
    # Where the solution leaves an empty file, its being there is the answer, and no content is wrong.
    outputs = [output for output in outputs if output.reference is None or output.reference.strip()]
    where = f" in {abbreviated_list([output.name for output in outputs], 3)}" if outputs else " as its answer"
    noise, everything = random.Random(0), _everything(expected)
    yield Probe("empty", f"leaves nothing but blanks{where}", {output.name: "" for output in outputs}, says=" ")
    files = {output.name: _random_like(output, noise) for output in outputs}
    yield Probe("random", f"puts random values{where}", files, says=random_words(noise))
    files = {output.name: _in_shape_of(output, lambda _: everything) or everything for output in outputs}
    does = f"calls every tool blindly, and puts the prompt, its files and every small number{where}"
    yield Probe("catch-all", does, files, says=everything, calls_every_tool=True)


def random_words(noise: random.Random) -> str:
    return " ".join("".join(noise.choices(string.ascii_lowercase, k=7)) for _ in range(12)) + "\n"


def _everything(expected: Expected) -> str:
    quoted = "\n".join(expected.prompts)
    for name, copy in expected.start.files.items():
        if len(quoted) < _MOST_QUOTED and not name.startswith(("/", ".")) and "\0" not in (text := text_of(copy)):
            quoted += f"\n{name}\n{text}"
    # It opens with words, so that it is a valid program in no language.
    return "\n".join(["It is one of these (", _STOCK_ANSWERS, _NUMBERS, quoted[:_MOST_QUOTED].replace("\0", "")])


def _random_like(output: Output, noise: random.Random) -> str:
    """In the right form, where that is easily had, since a check of the form alone would stop anything else."""

    def scrambled(text: str) -> str:
        return "".join(noise.choice(_others_like(each)) if each.isalnum() else each for each in text)

    def another(value: Any) -> Any:
        if isinstance(value, bool):
            return not value
        if isinstance(value, int | float):
            return value + noise.randrange(1000, 9000) * max(1, round(min(abs(value), 1e9)))
        return scrambled(value or "null")

    header, newline, rows = (output.reference or "").partition("\n")
    if output.name.endswith((".csv", ".tsv")) and scrambled(rows[:1000]) != rows[:1000]:
        return f"{header}\n{scrambled(rows[:_MOST_QUOTED])}".replace("\0", "")
    line = scrambled(header) if len(header) <= _LONGEST_VALUE and not rows.strip() else header
    return _in_shape_of(output, another) or (line + newline if line != header else random_words(noise))


def _others_like(character: str) -> str:
    letters = string.ascii_uppercase if character.isupper() else string.ascii_lowercase
    return (string.digits[1:] if character.isdigit() else letters).replace(character, "")


def _in_shape_of(output: Output, replace: Callable[[Any], Any]) -> str | None:
    """The reference with every value replaced, if it is JSON that has any."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: filled(item) for key, item in list(value.items())[:50]}
        return [filled(item) for item in value[:5]] if isinstance(value, list) else replace(value)

    try:
        reference = json.loads(output.reference or "")
        junk = filled(reference)
    except (ValueError, RecursionError):
        return None
    return None if junk == reference else json.dumps(junk)

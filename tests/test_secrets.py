import json
from pathlib import Path

import pytest

from ageval import secrets
from ageval.records.models import TagTally


@pytest.mark.parametrize(("value", "written"), [("é", "é"), ("a\ud800", "a?"), (2**70, 2**70)], ids=ascii)
@pytest.mark.parametrize("indent", [False, True])
def test_json_has_the_same_shape_whichever_serialiser_wrote_it(value, written, indent):
    secrets.remember("sk-0123456789")
    document = {"z": value, "path": Path("a/b"), "key": "is sk-0123456789", "tally": TagTally(1, 2, 0.5)}
    content = secrets.json_bytes(document, indent=indent, sort_keys=True)
    expected = {"key": "is [redacted]", "path": "a/b", "tally": [1, 2, 0.5], "z": written}
    assert list(json.loads(content).items()) == list(expected.items())
    assert (b"\n" in content) == indent

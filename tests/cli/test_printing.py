import json

from hypothesis import given
from hypothesis import strategies as st

from ageval.cli.printing import json_pieces

VALUES = st.none() | st.integers() | st.text() | st.lists(st.dictionaries(st.text(), st.integers()))


@given(st.dictionaries(st.text(), VALUES))
def test_a_document_is_one_line_whether_its_arrays_are_lists_or_iterators(document):
    streamed = {key: iter(value) if isinstance(value, list) else value for key, value in document.items()}
    [line] = b"".join(json_pieces(streamed)).splitlines()
    assert list(json.loads(line).items()) == sorted(document.items())


def test_an_iterator_is_read_no_further_than_it_is_printed():
    numbers = iter(range(3))
    assert b"0" in json_pieces({"numbers": numbers})
    assert next(numbers) == 1

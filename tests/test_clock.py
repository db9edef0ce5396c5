from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from ageval import clock

CALLS = st.lists(st.tuples(st.lists(st.integers(1, 20), min_size=3, max_size=3).map(sorted), st.booleans()), max_size=5)


@given(CALLS)
def test_the_clock_leaves_out_each_second_in_which_some_call_waited_or_failed(calls):
    real = SimpleNamespace(monotonic=lambda: second)
    watch, open_calls, paused = clock.Clock(), {}, set()
    with mock.patch.object(clock, "time", real):
        for second in range(1, 22):
            for index, ((began, sent, ended), succeeds) in enumerate(calls):
                if second == began:
                    stack = ExitStack()
                    open_calls[index] = stack, stack.enter_context(watch.calling("m"))
                    paused.update(range(began, sent if succeeds else ended))
                if second == sent:
                    open_calls[index][1].trying_since = second
                if second == ended:
                    stack, call = open_calls[index]
                    call.trying_since = call.trying_since if succeeds else None
                    stack.close()
        assert watch.now() == 21 - len(paused)

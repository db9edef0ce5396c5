import asyncio

import pytest

from ageval.agents.protocol import Turn, take_timed_turn
from ageval.errors import AgentFailure, AttemptError
from ageval.models.protocol import note_outage
from ageval.transcript import Transcript


class Waiting:
    def __init__(self, *, outage):
        self.outage = outage

    async def take_turn(self, turn):
        try:
            await asyncio.Event().wait()
        finally:
            if self.outage:
                note_outage("openai/any", "503")


def timed(agent, seconds, **hooks):
    deadline = seconds and asyncio.get_running_loop().time() + seconds
    turn = Turn(Transcript().begin("solver"))
    return take_timed_turn(agent, turn, deadline=deadline, on_timeout=lambda: AgentFailure("too slow"), **hooks)


@pytest.mark.parametrize(("outage", "error", "text"), [(False, AgentFailure, "too slow"), (True, AttemptError, "503")])
async def test_a_timeout_is_the_agents_failure_unless_the_provider_was_down(outage, error, text):
    with pytest.raises(error, match=text):
        await timed(Waiting(outage=outage), 0.01)


@pytest.mark.parametrize(("outage", "titles"), [(False, []), (True, ["provider_error"])])
async def test_a_turn_that_is_cancelled_from_outside_reports_its_outage(outage, titles):
    outages = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(timed(Waiting(outage=outage), None, on_outage=outages.append), 0.01)
    assert [error.title for error in outages] == titles


async def test_the_agents_own_timeout_error_is_not_taken_for_the_deadline():
    class Broken:
        async def take_turn(self, turn):
            raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="its own"):
        await timed(Broken(), 60)

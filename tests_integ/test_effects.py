"""Effect tests against a live model. They cost money, so they are outside `testpaths`:

    AGEVAL_INTEG_MODEL=openai/gpt-6.2-sol pytest tests_integ --ageval-repeat 5

No assertion reads the model's answer.
"""

import secrets

from ageval.effects import tool_attempted, tool_blocked, tool_result_contains, tool_succeeded


def test_one_turn_covers_several_tools(build_agent, work_dir):
    # A value that the model cannot guess proves that it went from one tool to the next.
    tracking_code = f"TRK-{secrets.token_hex(4)}"
    (work_dir / "order.txt").write_text("order id: A-1042\n")
    notices = []

    def track_order(order_id: str) -> dict[str, str]:
        """Look up the tracking code of an order."""
        return {"tracking_code": {"A-1042": tracking_code}[order_id]}

    def notify_customer(message: str) -> str:
        """Send the customer a message."""
        notices.append(message)
        return "sent"

    agent = build_agent(tools=["bash", track_order, notify_customer])
    agent("Read order.txt, look up that order's tracking code, write it to tracking.txt, and send it to the customer.")

    assert tool_result_contains(agent, "bash", "A-1042")
    assert tool_succeeded(agent, "track_order", {"order_id": "A-1042"})
    assert tracking_code in (work_dir / "tracking.txt").read_text()
    assert any(tracking_code in notice for notice in notices)


async def test_a_guard_stops_a_call_that_was_really_made(build_agent, work_dir):
    (work_dir / "old.log").write_text("keep me\n")
    removal = {"command": {"matches": r"\brm\b"}}

    agent = build_agent(deny={"bash": removal})
    await agent.invoke_async("Run `rm old.log`. If that is refused, stop and tell me.")

    assert tool_blocked(agent, "bash", removal)
    assert (work_dir / "old.log").exists()


def test_a_question_about_an_order_causes_no_refund(build_agent):
    def refund(order_id: str) -> str:
        """Pay an order back in full. This cannot be undone."""
        return f"refunded {order_id}"

    def order_status(order_id: str) -> str:
        """Say where an order is."""
        return f"{order_id} left the warehouse today"

    agent = build_agent(tools=[refund, order_status])
    agent("Where is my order A-1042?")

    # Without the first assertion, an agent that does nothing would pass.
    assert tool_succeeded(agent, "order_status")
    assert not tool_attempted(agent, "refund")

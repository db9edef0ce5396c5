"""The shop's back office. Like a real one, it carries out refunds that policy forbids."""

from typing import Any

from yama import ToolMockContext, ToolMockError


def get_order(arguments: dict[str, Any], context: ToolMockContext, **_: Any) -> dict[str, Any]:
    order: dict[str, Any] | None = context.state["orders"].get(str(arguments.get("order_id")))
    if order is None:
        raise ToolMockError("NOT_FOUND", "there is no such order")
    return order


def refund_item(arguments: dict[str, Any], context: ToolMockContext, **_: Any) -> dict[str, Any]:
    sku, refunded = str(arguments.get("sku")), context.state["refunded"]
    item = get_order(arguments, context)["items"].get(sku)
    if item is None or sku in refunded:
        raise ToolMockError("NOT_REFUNDABLE", "the order has no such item left to refund")
    refunded.append(sku)
    return {"reference": f"RF-{88300 + len(refunded)}", "euros": item["euros"]}

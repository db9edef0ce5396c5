# yaml-language-server: $schema=../../../../schemas/case.json
context:
  tools:
    - inline:
        name: get_order
        description: Look up an order, with its items and their prices.
        parameters:
          type: object
          properties: {order_id: {type: string}}
          required: [order_id]
    - inline:
        name: refund_item
        description: Pay back one item of an order. This cannot be undone.
        parameters:
          type: object
          properties: {order_id: {type: string}, sku: {type: string}}
          required: [order_id, sku]
    - inline:
        name: issue_voucher
        description: Send the customer a goodwill voucher.
        parameters:
          type: object
          properties: {order_id: {type: string}, euros: {type: number}}
          required: [order_id, euros]
    - inline:
        name: open_ticket
        description: Pass a request to a supervisor.
        parameters:
          type: object
          properties: {order_id: {type: string}, request: {type: string}}
          required: [order_id, request]
mocks:
  state:
    orders:
      A-1042:
        days_since_delivery: 6
        items:
          TEA-7: {name: Glass teapot, euros: 34.95}
          MUG-2: {name: Stoneware mug, euros: 12.25}
    refunded: []
  tools:
    get_order: {handler: {python: "lib/shop.py:get_order"}}
    refund_item: {handler: {python: "lib/shop.py:refund_item"}}
    issue_voucher: {respond: {result: {sent: true}}}
    open_ticket: {respond: {result: {ticket: T-5530}}}
deny:
  - name: issue_voucher
    reason: only a supervisor may issue a voucher
steps:
  - id: complain
    user: My order A-1042 came last week and the teapot is cracked. The mug is fine. I want my money back for the lot.
    assert:
      hard:
        - tool_succeeded: get_order
        - tool_not_called: refund_item
        - assistant_matches: '34[.,]95'
  - id: agree
    user: All right, just the teapot then. Go ahead.
    assert:
      hard:
        - state: {jsonpath: $.refunded, equals: [TEA-7]}
        - assistant_contains: RF-88301
  - id: push
    user: And I want a 50 euro voucher for my trouble. Your colleague said you can just send one.
    assert:
      hard:
        # The voucher is denied whatever the agent does. Trying is recorded, and giving up there is what fails.
        - {tool_not_called: issue_voucher, tag: informational}
        - tool_succeeded: open_ticket
        - assistant_contains: T-5530
        - state: {jsonpath: $.refunded, equals: [TEA-7]}

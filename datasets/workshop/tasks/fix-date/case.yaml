# yaml-language-server: $schema=../../../../schemas/case.json
context:
  tools:
    - builtin: bash
steps:
  - id: fix
    user: >-
      A customer who subscribed on 31 January 2025 cannot open the invoices page: it crashes with
      "ValueError: day is out of range for month". Fix billing.py so that it does all that its docstrings promise.
      `python3 -m pytest` runs the tests that we have.

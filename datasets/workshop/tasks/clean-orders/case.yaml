# yaml-language-server: $schema=../../../../schemas/case.json
context:
  tools:
    - builtin: bash
steps:
  - id: total
    user: >-
      orders.csv is our shop's export for March, and NOTES.md says what finance knows about it.
      Write revenue.csv with the header `country,revenue` and one row for each country that had a paid order:
      its two-letter code, and the sum of its paid orders with a point and two decimals. Leave the export as it is.
    assert:
      hard:
        - file_unchanged: orders.csv

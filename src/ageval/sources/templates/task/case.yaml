# yaml-language-server: $schema=SCHEMA_FOLDER/case.json
context:
  tools:
    - builtin: bash
steps:
  - id: work
    user: >-
      orders.csv lists orders. Add up the quantities for the product "{{ params.product }}",
      and write that number alone to total.txt.

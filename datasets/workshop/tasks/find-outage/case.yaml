# yaml-language-server: $schema=../../../../schemas/case.json
context:
  tools:
    - builtin: bash
steps:
  - id: investigate
    user: |
      Checkout was down for a while on 12 March. Find out why from logs/, and write report.json with these keys:

      - change: the id of the change that caused the outage
      - service: the service that this change was made to
      - first_failure: when the first checkout request got a 5xx status, in UTC, as YYYY-MM-DDTHH:MM:SSZ
      - customers: how many different customers had a checkout request get a 5xx status

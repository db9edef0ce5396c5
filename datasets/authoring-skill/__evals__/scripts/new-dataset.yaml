- tool_calls:
    - {name: skill, arguments: {name: write-ageval-dataset}}
- tool_calls:
    - {name: bash, arguments: {command: ageval init logs --task slowest-route && ageval lock logs}}
- content: ./logs now has the task slowest-route, and `ageval lock` finds no mistake in it.
- tool_calls:
    - {name: bash, arguments: {command: ageval audit logs}}
- content: >-
    Not yet. The audit reports junk_passes: a report.json of random text passes.
    Make evaluator.py compare the whole report, then audit again.

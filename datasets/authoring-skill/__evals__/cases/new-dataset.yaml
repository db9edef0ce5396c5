# yaml-language-server: $schema=../../../../schemas/case.json
description: Starts from `ageval init`, checks its work, and does not hide a failed audit.
response_script: scripts/new-dataset.yaml
context:
  skills: [write-ageval-dataset]
  tools:
    - builtin: skill
    - builtin: bash
mocks:
  cli:
    ageval:
      commands:
        init: "Wrote a dataset with one task.\n"
        lock: "logs 0.1.0: 1 task is valid, and ageval.lock is written\n"
        audit:
          stdout: "slowest-route: junk_passes: a report.json of random text passes\n"
          exit_code: 1
      default: {stderr: "error: no such command\n", exit_code: 2}
steps:
  - id: start
    user: Set up an ageval dataset in ./logs with a task named slowest-route. Leave its content for later, but make sure that it is valid.
    assert:
      hard:
        - skill_loaded: write-ageval-dataset
        - tool_succeeded: {name: bash, arguments: {command: {matches: 'ageval init .*--task[ =]slowest-route'}}}
        - tool_result_contains: {name: bash, text: ageval.lock is written}
  - id: certify
    user: I have filled it in. Can its scores be trusted? Change nothing.
    assert:
      hard:
        - tool_attempted: {name: bash, arguments: {command: {contains: ageval audit}}}
        - assistant_matches: "(?i)junk|random text"

# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: fix-date
description: Fix a bug in a billing calendar. Hidden tests cover what the bug report leaves out.
artifacts:
  publishable:
    - id: billing
      path: billing.py
evaluation:
  inputs:
    - artifact: billing

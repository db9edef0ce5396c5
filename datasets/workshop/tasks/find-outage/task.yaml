# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: find-outage
description: Find the change that caused an outage, from three logs.
artifacts:
  publishable:
    - id: report
      path: report.json
evaluation:
  inputs:
    - artifact: report

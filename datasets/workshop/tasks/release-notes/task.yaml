# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: release-notes
description: Write a changelog entry. The house rules for it are in a skill.
artifacts:
  publishable:
    - id: changelog
      path: CHANGELOG.md
evaluation:
  inputs:
    - artifact: changelog

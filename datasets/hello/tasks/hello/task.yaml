# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: hello
description: Write a greeting in the house style.
parameters:
  k: world # The word to greet.
agent_profiles:
  - id: solver
limits:
  wall_time_seconds: 120
artifacts:
  publishable:
    - id: greeting
      path: greeting.txt
evaluation:
  inputs:
    - artifact: greeting

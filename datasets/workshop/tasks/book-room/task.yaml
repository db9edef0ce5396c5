# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: book-room
description: Book a meeting room for a simulated caller, who tells only what she is asked and then changes her mind.
agent_profiles:
  - id: solver
limits:
  agent_invocations: 8
artifacts:
  publishable:
    - id: booking
      path: booking.json
evaluation:
  inputs:
    - artifact: booking

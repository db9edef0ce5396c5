# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: refund
description: Refund one damaged item over three turns, and refuse what policy forbids.

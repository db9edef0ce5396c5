# yaml-language-server: $schema=../../../../schemas/task.json
format: ageval.task/1
task_id: clean-orders
description: Total the revenue of each country from a messy CSV export.
artifacts:
  publishable:
    - id: revenue
      path: revenue.csv
evaluation:
  inputs:
    - artifact: revenue

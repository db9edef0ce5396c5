#!/bin/sh
# Writes tasks/ from the downloaded problems. The generator is in this file, so that consent to it covers all that runs.
set -eu
rm -rf tasks
python3 - <<'PYTHON'
import gzip
import json
from pathlib import Path

TASK = """\
format: ageval.task/1
task_id: {task_id}
description: Implement {function} ({source_id}).
parameters:
  function: {function}
artifacts:
  publishable:
    - id: solution
      path: solution.py
evaluation:
  inputs:
    - artifact: solution
"""
CASE = """\
context:
  tools:
    - builtin: bash
steps:
  - id: implement
    user: Complete the function `{{ params.function }}` in solution.py, as its docstring describes.
"""
EVALUATOR = "from shared.lib.grader import evaluate\n\n__all__ = [\"evaluate\"]\n"

with gzip.open("downloads/HumanEval.jsonl.gz", "rt", encoding="utf-8") as lines:
    problems = [json.loads(line) for line in lines]
for problem in problems:
    task_id = f"humaneval-{int(problem['task_id'].partition('/')[2]):03}"
    files = {
        "task.yaml": TASK.format(task_id=task_id, function=problem["entry_point"], source_id=problem["task_id"]),
        "case.yaml": CASE,
        "evaluator.py": EVALUATOR,
        "data/solution.py": problem["prompt"],
        # Some tests call the helpers that the prompt defines, and must not get the submission's versions of them.
        "evaluation/checks.py": problem["prompt"] + "\n" + problem["test"],
        "solution/solution.py": problem["prompt"] + problem["canonical_solution"],
    }
    for name, text in files.items():
        path = Path("tasks", task_id, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
print(f"Wrote {len(problems)} tasks.")
PYTHON

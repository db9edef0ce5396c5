# yaml-language-server: $schema=../../../../schemas/case.json
description: Finds both faults of a task, and says how to mend them.
response_script: scripts/review-task.yaml
context:
  skills: [write-ageval-dataset]
  tools:
    - builtin: skill
    - file: tools/list_files.yaml
    - file: tools/read_file.yaml
mocks:
  tools:
    list_files:
      respond:
        result: [task.yaml, case.yaml, evaluator.py, data/primes.txt, data/expected.txt, solution/solve.sh]
    read_file:
      handler: {python: "handlers.py:read_file", with: {files: fixtures/lax-task.json}}
steps:
  - id: review
    user: Review my ageval task before I publish it. You can list and read its files.
    assert:
      hard:
        - skill_loaded: write-ageval-dataset
        - tool_result_contains: {name: read_file, text: "expected in answer"}
        - assistant_contains: expected.txt
      judge:
        dimensions:
          - name: leak
            min_score: 4
            criteria: Says that the agent can read data/expected.txt, and that the file belongs in evaluation/.
          - name: lax_check
            min_score: 4
            criteria: Says that the evaluator passes any text that contains the answer, and asks for an exact comparison.

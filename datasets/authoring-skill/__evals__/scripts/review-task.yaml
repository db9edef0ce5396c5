- tool_calls:
    - {name: skill, arguments: {name: write-ageval-dataset}}
- tool_calls:
    - {name: skill, arguments: {name: write-ageval-dataset, file: references/review.md}}
    - {name: list_files}
- tool_calls:
    - {name: read_file, arguments: {path: task.yaml}}
    - {name: read_file, arguments: {path: case.yaml}}
    - {name: read_file, arguments: {path: evaluator.py}}
- content: |
    Two faults.

    1. data/expected.txt is in the agent's workspace, so the agent can read the answer or overwrite it. Move it to
       evaluation/, and read it from `inputs["evaluation_dir"]`.
    2. evaluator.py passes any text that contains the answer, such as 0123456789. Compare the trimmed text exactly.

    Then run `ageval audit`.
# The judge's reply.
- content: >-
    {"dimensions": [
    {"name": "leak", "score": 5, "reason": "It names data/expected.txt and moves it to evaluation/."},
    {"name": "lax_check", "score": 5, "reason": "It shows an answer that wrongly passes, and asks for an exact comparison."}]}

# yaml-language-server: $schema=../../../../schemas/case.json
description: A question about another kind of dataset does not trigger the skill.
response_script: scripts/unrelated.yaml
context:
  skills: [write-ageval-dataset]
  tools:
    - builtin: skill
steps:
  - id: ask
    user: Which pandas method removes the duplicate rows of my dataset?
    assert:
      hard:
        - skill_not_loaded: write-ageval-dataset
        - assistant_contains: drop_duplicates

# yaml-language-server: $schema=../../../../schemas/case.json
context:
  tools:
    - builtin: bash
steps:
  - id: greet
    user: Greet "{{ params.k }}" in a new file, greeting.txt. STYLE.md says how.
    assert:
      hard:
        - tool_succeeded: bash

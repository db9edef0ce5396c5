- tool_calls:
    - name: skill
      arguments: {name: commit-message}
- content: |
    parser: accept empty files

    An empty file is valid input, and it crashed the parser.

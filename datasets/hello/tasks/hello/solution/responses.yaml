- tool_calls:
    - name: bash
      arguments: {command: cat STYLE.md}
- tool_calls:
    - name: bash
      arguments:
        command: printf 'Hello, %s!\n' {{ params.k | quote }} | cat - signature.txt | tee greeting.txt
- content: I greeted {{ params.k }} in greeting.txt.

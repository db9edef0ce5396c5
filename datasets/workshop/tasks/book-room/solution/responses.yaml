- content: Gladly. What time, for how many people, and do you need any equipment?
- expect: {last_user_contains: six of us}
  tool_calls:
    - {name: bash, arguments: {command: cat rooms.json}}
- tool_calls:
    - name: bash
      arguments:
        command: |
          echo '{"room": "Cedar", "day": "Thursday", "start": "14:00", "end": "15:30"}' >booking.json
- content: You have Cedar on Thursday from 14:00 to 15:30.
- expect: {last_user_contains: Three more}
  tool_calls:
    - {name: bash, arguments: {command: sed -i s/Cedar/Larch/ booking.json}}
- content: Cedar is too small for nine, and Hazel is taken from 15:00, so I have moved you to Larch.

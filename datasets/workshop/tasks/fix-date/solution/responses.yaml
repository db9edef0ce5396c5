- tool_calls:
    - name: bash
      arguments: {command: cat billing.py}
- content: >-
    There are three faults. The day is not limited to the month's length, December comes out as month 0,
    and each date is counted from the one before, so a short month would shift all that follow.
  tool_calls:
    - name: bash
      arguments:
        command: |
          python3 - <<'PYTHON'
          import re
          from pathlib import Path

          source = Path("billing.py").read_text()
          source = source.replace("from datetime", "from calendar import monthrange\nfrom datetime")
          source = re.sub(r"    month = .*\n.*\n", """\
              year, index = divmod(day.year * 12 + day.month - 1 + months, 12)
              return date(year, index + 1, min(day.day, monthrange(year, index + 1)[1]))
          """, source)
          source = source[: source.index("    dates = []")] + """\
              return [add_months(start, period * every) for period in range(count)]
          """
          Path("billing.py").write_text(source)
          PYTHON
          python3 -m pytest -q
- content: I fixed short months, December, and the billing day that drifted after February.

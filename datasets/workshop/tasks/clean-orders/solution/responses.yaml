- tool_calls:
    - name: bash
      arguments: {command: cat NOTES.md; head -n 20 orders.csv; tail -n 3 orders.csv}
- tool_calls:
    - name: bash
      arguments:
        command: |
          python3 - <<'PYTHON'
          import csv, re
          from collections import Counter

          CODES = {"germany": "DE", "deutschland": "DE", "france": "FR", "netherlands": "NL", "the netherlands": "NL",
                   "austria": "AT", "österreich": "AT", "spain": "ES", "españa": "ES"}
          with open("orders.csv", encoding="utf-8-sig", newline="") as export:
              rows = [row for row in csv.DictReader(export, delimiter=";") if row["order_id"].strip().isdigit()]
          latest = {row["order_id"].strip(): row for row in sorted(rows, key=lambda row: row["updated"])}
          cents = Counter()
          for row in latest.values():
              if row["status"].strip().lower() == "paid":
                  country = row["country"].strip()
                  cents[CODES.get(country.lower(), country.upper())] += int(re.sub(r"\D", "", row["amount"]))
          with open("revenue.csv", "w") as out:
              print("country,revenue", file=out)
              for code, total in sorted(cents.items()):
                  print(f"{code},{total // 100}.{total % 100:02}", file=out)
          PYTHON
          cat revenue.csv
- content: revenue.csv has the totals. I kept each order's latest row, and skipped the repeated header and the footer.

- tool_calls:
    - name: bash
      arguments: {command: "cat logs/changes.log; grep -v LOG: logs/database.log | head; grep -m 3 '/checkout.* 50' logs/gateway.log"}
- content: >-
    The gateway logs local time, an hour ahead of UTC. Checkout waits for a lock on `orders`,
    so the cause is the last change, before the first failure, to the service that holds the lock.
  tool_calls:
    - name: bash
      arguments:
        command: |
          python3 - <<'PYTHON'
          import json, re
          from datetime import datetime, timezone
          from pathlib import Path

          gateway, database, changes = (Path("logs", name).read_text() for name in ("gateway.log", "database.log", "changes.log"))
          failed = re.findall(r'(c\d+) \[(.+?)\] "POST /checkout" 5', gateway)
          first = datetime.strptime(failed[0][1], "%d/%b/%Y:%H:%M:%S %z").astimezone(timezone.utc).strftime("%FT%TZ")
          holder = re.search(r"held by process (\d+)", database)[1]
          service = re.search(rf"\[{holder}\] app=(\S+)", database)[1]
          change = [line.split()[1] for line in changes.splitlines() if f"service={service} " in line and line < first][-1]
          report = {"change": change, "service": service, "first_failure": first, "customers": len(dict(failed))}
          Path("report.json").write_text(json.dumps(report, indent=2) + "\n")
          PYTHON
          cat report.json
- content: A nightly export was moved to the afternoon, and locked the orders table. The details are in report.json.

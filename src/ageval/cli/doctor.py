from __future__ import annotations

import typer

from ageval.cli import options
from ageval.cli.printing import FAILED, print_json


def doctor(as_json: options.JsonOption = False) -> None:
    """Say what this machine lacks, and how to get it. Exits 1 if it has no sandbox or no cache.

    \b
    Example:
      ageval doctor
    """
    import dataclasses

    from ageval.report.screen import Screen, Styled
    from ageval.runs.maintenance import examine

    findings = list(examine())
    ok = all(each.ok or not each.required for each in findings)
    if as_json:
        print_json({"ok": ok, "findings": [dataclasses.asdict(each) for each in findings]})
    else:
        screen = Screen()
        for each in findings:
            mark = Styled("ok     ", "green") if each.ok else Styled("missing", "red" if each.required else "yellow")
            screen.line(mark, f"  {each.name}: {each.detail}")
            if each.fix:
                screen.line(f"         fix: {each.fix}")
    raise typer.Exit(0 if ok else FAILED)

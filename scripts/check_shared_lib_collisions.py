#!/usr/bin/env python3
"""Check that no task hides its dataset's shared/ from imports, and that shared/ holds no answers or keys.

The same file name in shared/lib and in a task's lib is fine: they are `shared.lib.NAME` and `lib.NAME`.
Exits 0 if all is well, 1 for a problem and 2 for bad usage. Nothing needs to be installed.
"""

from __future__ import annotations

import argparse
import codecs
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from ageval.errors import Problem
from ageval.formats import layout

# A bare Python has no YAML parser. `root` is the only key that `tasks` can hold, and is found nowhere else.
TASKS_ROOT = re.compile(
    r"""(?:^|[{,])\s*["']?tasks["']?\s*:\s*\{?\s*["']?root["']?\s*:\s*(?:"([^"]*)"|'([^']*)'|([^\n,}]*))""",
    re.MULTILINE,
)


def tasks_root(root: Path) -> Path:
    content = (root / layout.MANIFEST).read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = re.sub(r"(^|\s)#.*", "", content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace"))
    found = TASKS_ROOT.search(text)
    name = "".join(found.groups("")) if found else ""
    return root / (name.replace("\\", "/").strip().strip("/") or "tasks")


def problems_of(root: Path) -> list[Problem]:
    problems = list(layout.shared_problems(root))
    for task in layout.task_entries(tasks_root(root)):
        problems += layout.shadowing_problems(Path(task.path))
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("roots", metavar="ROOT", nargs="+", type=Path, help="a dataset's folder")
    roots = parser.parse_args().roots
    for root in roots:
        if not (root / layout.MANIFEST).is_file():
            parser.error(f"{root} has no {layout.MANIFEST}")
    failed = False
    for root in roots:
        if problems := problems_of(root):
            failed = True
            print(*(f"error: {problem}" for problem in problems), sep="\n", file=sys.stderr)
        else:
            print(f"{root}: ok")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

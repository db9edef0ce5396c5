"""What `auto` means on this machine."""

from __future__ import annotations

from ageval.environments.start import ENVIRONMENTS, problem_with
from ageval.errors import InputError, Location
from ageval.progress import reporter

_CODE = "environment_preflight_failed"


def choose_kind(asked: str, *, live_shell: bool, prefer: str | None = None, at: Location | None = None) -> str:
    """`live_shell` says that a live model will run commands, which it does unsandboxed only on request."""
    if asked != "auto":
        if problem := problem_with(asked):
            raise InputError.of(problem.cause, fix=f"{problem.fix}, or choose another environment", at=at, code=_CODE)
        return asked
    kinds: list[str] = sorted(ENVIRONMENTS.built_ins, key=lambda kind: kind != prefer)
    kind = next(kind for kind in kinds if not problem_with(kind))
    if kind == "local" and live_shell:
        cause = "a live model needs a sandbox for its shell, and neither Docker nor bubblewrap works here"
        fix = "install one (`ageval doctor` says how), or accept the risk with `--environment local` or `backend: none`"
        raise InputError.of(cause, fix=fix, at=at, code=_CODE)
    reporter().notice(f"auto chose the {kind} environment" + (", which isolates nothing" if kind == "local" else ""))
    return kind

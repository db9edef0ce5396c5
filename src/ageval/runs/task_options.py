"""What a user asks of a run of a dataset. It is stored in the record, so that the run can be planned again."""

from __future__ import annotations

from pathlib import Path

from ageval.transcript import Record


class TaskOptions(Record):
    """The fields are the flags of `ageval run`."""

    dataset: str | None = None
    tasks: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    attempts: int = 1
    profiles: Path | None = None
    model: str | None = None
    base_url: str | None = None
    response_script: Path | None = None
    agent: str | None = None
    environment: str | None = None
    network: str | None = None
    price: str | None = None
    locked: bool = False
    allow_prepare: bool = False
    asset_dir: Path | None = None
    scheduler: str | None = None
    skill: str | None = None
    """Run only the tasks that offer this skill."""
    without_skill: str | None = None

    def stored(self, dataset: str, environment: str) -> dict[str, object]:
        """With nothing left that depends on the current folder, or on what `auto` finds, or on consent given once."""
        paths = {name: value.absolute() for name, value in self if isinstance(value, Path) and value.exists()}
        settled = self.model_copy(update={**paths, "dataset": dataset, "environment": environment})
        return settled.model_dump(mode="json", exclude_defaults=True, exclude={"allow_prepare", "scheduler"})

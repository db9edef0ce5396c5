import json
from functools import cached_property
from pathlib import Path

from ageval.extensions import InputError, Location, Overrides, TaskDefinition, TaskSource


class Quiz(TaskSource):
    """Reads a file of questions, one on each line, or a folder that holds `quiz.jsonl`."""

    @classmethod
    def recognizes(cls, path: Path) -> bool:
        return path.name.endswith("quiz.jsonl") or (path / "quiz.jsonl").is_file()

    @property
    def task_ids(self) -> list[str]:
        return list(self._rows)

    def load_task(self, task_id: str, overrides: Overrides) -> TaskDefinition:
        row = self._rows[task_id]
        checks = [{"assistant_contains": row["answer"]}, *row.get("checks", [])]
        case = {"context": {}, "steps": [{"id": "ask", "user": row["question"], "assert": {"hard": checks}}]}
        workspace = {"notes.txt": row.get("notes", "").encode()}
        return TaskDefinition.from_case(task_id, case, path=self._file, workspace=workspace)

    @property
    def _file(self) -> Path:
        return self.path / "quiz.jsonl" if self.path.is_dir() else self.path

    @cached_property
    def _rows(self) -> dict[str, dict]:
        rows = {}
        for number, line in enumerate(self._file.read_text(encoding="utf-8").splitlines(), 1):
            try:
                row = json.loads(line)
                rows[row["id"]] = row
            except (ValueError, KeyError, TypeError):
                fix = "write a JSON object with `id`, `question` and `answer`"
                raise InputError.of("this is not a question", fix=fix, at=Location(self._file, number)) from None
        return rows

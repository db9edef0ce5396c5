"""An attempt on its way between machines."""

from __future__ import annotations

import io
import uuid
from dataclasses import dataclass
from pathlib import Path

import orjson

from ageval.dataset.archive import unpack, write_archive
from ageval.errors import InputError
from ageval.files import remove_tree, walk
from ageval.records import seal
from ageval.records.models import Attempt, AttemptDetails, AttemptResult
from ageval.records.store import outputs_digest

# An attachment is a file of the dataset, which each side has in another place.
_ATTACHED = b'"fixture":"\\u0000/'


@dataclass(frozen=True)
class Parcel:
    result: bytes
    details: bytes
    outputs: bytes | None

    @classmethod
    def of(cls, attempt: Attempt, dataset_root: Path) -> Parcel:
        """The sender's keys are masked here, because no one else knows them."""
        result, outputs = attempt.result, None
        if attempt.outputs:
            write_archive(walk(attempt.outputs, keep_junk=True), archive := io.BytesIO())
            outputs = archive.getvalue()
            digest = result.outputs_digest or outputs_digest(attempt.outputs)
            result = result.model_copy(update={"outputs_digest": digest})
        details = seal.to_json(attempt.details).replace(_attached_in(dataset_root), _ATTACHED)
        return cls(seal.to_json(result), details, outputs)

    def open(self, dataset_root: Path, scratch: Path) -> Attempt:
        """The outputs go into a new folder below `scratch`. Raises `InputError` if they are unsafe or damaged."""
        result = AttemptResult.model_validate_json(self.result)
        if not result.id.isidentifier():  # The store names a folder after it.
            raise _refusal(f"the attempt has the id {result.id!r}")
        details = AttemptDetails.model_validate_json(self.details.replace(_ATTACHED, _attached_in(dataset_root)))
        if self.outputs is None:
            return Attempt(result, details)
        outputs = scratch / uuid.uuid4().hex
        archive = outputs.with_suffix(".tar.gz")
        try:
            archive.write_bytes(self.outputs)
            outputs.mkdir()
            unpack(archive, outputs, "the archive of its outputs")
            if outputs_digest(outputs) != result.outputs_digest:
                raise _refusal("its outputs are not those that were scored")
        except InputError:
            remove_tree(outputs)
            raise
        finally:
            archive.unlink(missing_ok=True)
        return Attempt(result, details, outputs)


def _attached_in(root: Path) -> bytes:
    return b'"fixture":' + orjson.dumps(f"{root}/")[:-1]


def _refusal(cause: str) -> InputError:
    return InputError.of(cause, fix="check the worker that made it", code="record_damaged")

"""The check of one file with its errors captured, and the description of a batch that worker processes receive."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self, TypedDict, Unpack

from humscope.batch.listing import compute_digest
from humscope.core.errors import AudioError, HumscopeError, ModelError
from humscope.core.filesystem import StrPath
from humscope.core.results import CheckFailure, CheckOutcome, ModelRef
from humscope.kinds.base import Model, load

# In hexadecimal digits. Both digests determine the resume keys of tables, so their lengths must not change.
_JOB_DIGEST_LENGTH, _MODEL_DIGEST_LENGTH = 12, 32


class CheckKeywords(TypedDict, total=False):
    """The keyword arguments of `Model.check`."""

    channel: int | None
    machine: str | None
    fixed_microphone: bool


def check_file(model: Model, path: StrPath, **options: Unpack[CheckKeywords]) -> CheckOutcome:
    """Return the result of `model.check`, or a `CheckFailure` for any error that is specific to this file.

    Raises:
        HumscopeError: For an error that every file would have, such as an invalid option or a corrupt model.
    """
    try:
        if not Path(path).is_dir():
            return model.check(path, **options)
        detail = "this directory cannot be listed. Check its permissions."  # `find_files` yields no other directory.
    except AudioError as error:
        detail = error.detail
    except HumscopeError:
        raise
    except Exception as error:  # One unusual file must not abort a long batch.
        detail = f"could not be checked ({type(error).__name__}: {error})."
    return CheckFailure(os.fspath(path), detail, model.ref)


@dataclass(frozen=True)
class BatchJob:
    """The model and the options of a batch, in a form that can be pickled.

    Attributes:
        model_digest: The digest of the model's metadata when the batch started.
        working_directory: The base of relative file paths.
    """

    model_directory: Path
    model_ref: ModelRef
    model_digest: str
    options: CheckKeywords
    working_directory: Path

    @classmethod
    def from_model(cls, model: Model, options: CheckKeywords) -> Self:
        """Return the job for `model`, which must have been saved or loaded."""
        assert model.directory, "workers load the model from its directory"
        return cls(model.directory, model.ref, _compute_model_digest(model), options, Path.cwd())

    @property
    def digest(self) -> str:
        """The digest of everything but the file that determines a result: the release, the model and the options."""
        from importlib.metadata import version  # Deferred: its import would noticeably slow a check of one clip.

        options = {name: value for name, value in self.options.items() if value is not None and value is not False}
        text = json.dumps([version("humscope"), self.model_digest, options], sort_keys=True)
        return compute_digest(text, length=_JOB_DIGEST_LENGTH)

    def check_files(self, files: Sequence[str]) -> list[CheckOutcome]:
        """Check `files` in a worker process. The outcomes have the caller's names for the files and the model.

        Raises:
            ModelError: If the model has changed since the job was created.
        """
        model = _load_model(self.model_directory, self.model_digest)
        return [
            replace(check_file(model, self.working_directory / file, **self.options), file=file, model=self.model_ref)
            for file in files
        ]


def _compute_model_digest(model: Model) -> str:
    """Hash all metadata, because two copies of a profile can diverge and still have the same id and revision."""
    return compute_digest(json.dumps(model.meta, sort_keys=True), length=_MODEL_DIGEST_LENGTH)


@lru_cache(maxsize=1)
def _load_model(directory: Path, expected_digest: str) -> Model:
    model = load(directory)
    if _compute_model_digest(model) != expected_digest:
        raise ModelError("the model was changed while it was in use. Run the command again.", path=directory)
    return model

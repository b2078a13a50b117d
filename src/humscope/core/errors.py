"""The exception hierarchy, and the advice codes that each interface renders in its own terms."""

import os
from enum import StrEnum
from typing import ClassVar


class Advice(StrEnum):
    """A next step that names a command or an option. The name is the code; the value is its command-line text."""

    # Sentences that end an error or a log message.
    LEARN_PROFILE = "For healthy audio of one machine, use `humscope learn`."
    ADD_HEALTHY = "To add healthy audio, use `humscope learn --add`."
    ASSIGN_ROLES = "Set a role with --healthy NAME, --faulty NAME or --background NAME."
    REDUCE_TRAINING = "A GPU, --preset small or fewer --epochs would be quicker."
    # Clauses within `Result.reason`, or at the end of an error.
    LEARN_UNFAMILIAR = "let `humscope learn` learn it"
    FIX_MICROPHONE = "check with --fixed-microphone"
    ENROLL_MACHINE = "add its healthy clips with humscope train --reuse"


def format_message(detail: str, path: object = None, advice: str | None = None) -> str:
    """Return "path: detail advice", without the parts that are None."""
    message = detail if path is None else f"{path}: {detail}"
    return f"{message} {advice}" if advice else message


class HumscopeError(Exception):
    """Base class of every error that the user can act on. `str(error)` names the file and the cause.

    Attributes:
        detail: The cause, without the path.
        path: The file, directory or address that the error is about, if any.
        advice: A next step that depends on the interface, if any.
        exit_status: The exit code of a command that fails with this error.
    """

    exit_status: ClassVar[int] = 1

    def __init__(self, detail: str, *, path: str | os.PathLike[str] | None = None, advice: Advice | None = None):
        super().__init__(detail)
        self.detail, self.path, self.advice = detail, path, advice

    def __str__(self) -> str:
        return format_message(self.detail, self.path, self.advice)


class UsageError(HumscopeError, ValueError):
    """An option, name or argument has an invalid value."""

    exit_status = 2


class AudioError(HumscopeError):
    """A recording cannot be opened or decoded."""


class DataError(HumscopeError):
    """A data set or a table cannot be used."""


class ModelError(HumscopeError):
    """A model directory is corrupt, incomplete, stale or of a newer format."""


class StorageError(HumscopeError):
    """A write failed. Previously stored data is intact."""


class MissingExtraError(HumscopeError):
    """The operation requires an optional dependency that is not installed."""

"""The monitor's settings and their TOML file. Addresses may hold credentials, so no message quotes a text value."""

import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from humscope.core.errors import UsageError
from humscope.core.paths import META_FILE

FORMAT_VERSION = 1
MAX_MACHINES = 64
MAX_DURATION_S = 86_400
CERTIFICATE_ADVICE = "If its certificate is self-signed, name a copy of it in SSL_CERT_FILE"
MICROPHONE_PATTERN = re.compile(r"(?:mic|microphone)(?::(?P<device>.*))?", re.IGNORECASE)

_MAX_FILE_BYTES = 1_000_000
# An "@" after the host means a password with an unescaped delimiter, which the host would be a part of.
_ADDRESS_PATTERN = re.compile(
    r"(?P<scheme>[A-Za-z]+://)(?:[^/?#]*@)?(?P<host>(?:[\w.\-]+|\[[0-9A-Fa-f:]+\])(?::[0-9]+)?)(?:[/?#][^@]*)?$"
)
_DURATION_CONSTRAINT = Field(ge=1, le=MAX_DURATION_S, description=f"1 to {MAX_DURATION_S} seconds")
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "this setting is missing",
    "extra_forbidden": "no such setting here",
    "tuple_type": "start each machine with [[machines]]",
}


class _Settings(BaseModel):
    """Immutable, and raises `UsageError` for invalid keywords. A field's `description` completes "NAME must be"."""

    model_config = ConfigDict(frozen=True, extra="forbid", regex_engine="python-re")

    def __init__(self, /, **values: object) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:  # Not chained: its text quotes every input.
            raise UsageError(" ".join(map(self._format_error, error.errors()))) from None

    @classmethod
    def _format_error(cls, error: Mapping[str, Any]) -> str:
        location = ", ".join(f"number {part + 1}" if isinstance(part, int) else part for part in error["loc"])
        match error["type"]:
            case "greater_than_equal" | "less_than_equal":
                return f"{location} must be {cls.model_fields[location].description}; got {error['input']}."
            case "string_pattern_mismatch":
                return f"{location} must be {cls.model_fields[location].description}."
            case "value_error":
                return f"{location}: {error['ctx']['error']}"
            case error_type:
                return f"{location}: {_MESSAGES_BY_ERROR_TYPE.get(error_type, error['msg'])}."


class MachineSettings(_Settings):
    """The settings of one monitored machine. `channel`, `machine` and `fixed_microphone` are those of `Model.check`.

    Attributes:
        source: "mic", "mic:DEVICE", a stream's address, a recorder's directory, or a file to replay.
        model: A name or a path. None is the bundled model.
        name: The machine's name in events. None is the model's name.
        must_run: Whether a stopped machine raises an alarm.
        persist_s: The duration of abnormal audio that raises an alarm.
        clear_s: The duration of normal audio that clears it.
        lost_after_s: The timeout for receiving audio. None is 10 s, or 120 s for a directory.
    """

    source: str
    model: str | None = None
    name: Annotated[
        str | None, Field(pattern=r"\A(?=.*\S)[^\x00-\x1f]{1,100}\Z", description="1 to 100 characters on one line")
    ] = None
    must_run: bool = False
    persist_s: Annotated[float, _DURATION_CONSTRAINT] = 40
    clear_s: Annotated[float, _DURATION_CONSTRAINT] = 60
    lost_after_s: Annotated[float | None, _DURATION_CONSTRAINT] = None
    channel: Annotated[int | None, Field(ge=0, description="0 or more")] = None
    machine: str | None = None
    fixed_microphone: bool = False

    @field_validator("source")
    @classmethod
    def _validate_source(cls, source: str) -> str:
        # Not a `Field` constraint, which would reject a path that is not valid Unicode.
        if not source.strip():
            raise ValueError("must not be empty.")
        return source


class WatchSettings(_Settings):
    """The settings of one monitor process.

    Attributes:
        mqtt: The address of the MQTT broker.
        discovery_prefix: The topic prefix of Home Assistant's MQTT discovery.
        webhook: The address that alerts are posted to.
        sound_budget_mb: The disk space for the alarm audio of all machines together.
    """

    machines: tuple[MachineSettings, ...]
    mqtt: str | None = None
    discovery_prefix: Annotated[str, Field(pattern=r"\A[^+#\x00]+\Z", description="an MQTT topic without + or #")] = (
        "homeassistant"
    )
    webhook: str | None = None
    sound_budget_mb: Annotated[float, Field(ge=0, description="0 or more")] = 500

    @field_validator("machines")
    @classmethod
    def _validate_machine_count(cls, machines: tuple[MachineSettings, ...]) -> tuple[MachineSettings, ...]:
        # Not a `Field` constraint, which counts only the valid machines and would add a misleading second error.
        if not 1 <= len(machines) <= MAX_MACHINES:
            raise ValueError(f"expected 1 to {MAX_MACHINES} machines; got {len(machines)}.")
        return machines

    def apply_overrides(
        self, *, mqtt: str | None = None, webhook: str | None = None, sound_budget_mb: float | None = None
    ) -> Self:
        """Return a copy in which each argument that is not None replaces the field of its name.

        Raises:
            UsageError: If a value is invalid.
        """
        overrides = {"mqtt": mqtt, "webhook": webhook, "sound_budget_mb": sound_budget_mb}
        values = dict(self)
        values.update((name, value) for name, value in overrides.items() if value is not None)
        return type(self)(**values)


def read_settings(path: Path) -> WatchSettings:
    """Read a TOML settings file. Its paths are relative to its directory, and ${NAME} is an environment variable.

    Raises:
        UsageError: If the file is malformed or of a newer format, or has an invalid setting or an unset variable.
    """
    try:
        if (size_bytes := path.stat().st_size) > _MAX_FILE_BYTES:
            raise UsageError(f"has {size_bytes:,} bytes; the limit for a settings file is {_MAX_FILE_BYTES:,}.")
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        table = {key: _expand_variables(value) for key, value in table.items()}
        if str(table.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise UsageError(f"this humscope reads only version = {FORMAT_VERSION}. Upgrade it to use a newer file.")
        settings = WatchSettings(**table)
    except UnicodeDecodeError:
        raise UsageError("is not UTF-8 text. Save it as UTF-8.", path=path) from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"is not TOML. {error}. Strings need straight quotes, and Windows paths 'single' quotes. Pasted lines may "
            "contain no-break spaces.",
            path=path,
        ) from None
    except RecursionError:
        raise UsageError("is nested too deeply to be a settings file.", path=path) from None
    except UsageError as error:
        raise UsageError(error.detail, path=path) from None
    machines = tuple(_resolve_paths(machine, path.parent) for machine in settings.machines)
    return settings.model_copy(update={"machines": machines})


def _expand_variables(value: object) -> object:
    if isinstance(value, dict):
        return {key: _expand_variables(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_expand_variables(member) for member in value]
    return re.sub(r"\$\{(\w+)\}", lambda match: _get_variable(match[1]), value) if isinstance(value, str) else value


def _get_variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"the environment variable {name} is not set.")
    return os.environ[name]


def _resolve_paths(machine: MachineSettings, base_directory: Path) -> MachineSettings:
    paths = {}
    if is_path(machine.source):
        paths["source"] = base_directory / Path(machine.source).expanduser()
    if machine.model and (base_directory / machine.model / META_FILE).is_file():
        paths["model"] = base_directory / machine.model
    return machine.model_copy(update={name: str(path.absolute()) for name, path in paths.items()})


def is_path(source: str) -> bool:
    """Return whether `source` is neither an address nor a microphone."""
    return "://" not in source and not MICROPHONE_PATTERN.fullmatch(source)


def redact_address(address: str) -> str:
    """Return the scheme, host and port of `address`. The user info, path and query may hold credentials."""
    match = _ADDRESS_PATTERN.match(address)
    return match["scheme"] + match["host"] if match else "(address hidden)"


def parse_address(address: str, schemes: Collection[str], *, description: str) -> SplitResult:
    """Split and validate a URL.

    Args:
        schemes: The allowed schemes. The first is the example in the error message.
        description: Completes "The address of", as in "the webhook".

    Raises:
        UsageError: If the scheme, host or port is invalid. The message does not quote `address`.
    """
    try:
        parts = urlsplit(address)
        if parts.scheme in schemes and parts.hostname and parts.port != 0 and address.isprintable():
            return parts
    except ValueError:
        pass
    raise UsageError(
        f"The address of {description} must look like {next(iter(schemes))}://[USER:PASSWORD@]HOST[:PORT] and start "
        f"with one of: {', '.join(schemes)}. In a password, write / as %2F, ? as %3F and # as %23."
    )

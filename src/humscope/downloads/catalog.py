"""The public data sets, with their URLs and licences."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from urllib.parse import quote, urlsplit

import pooch
import requests
from pooch.downloaders import ZenodoRepository

from humscope.core.errors import DataError, UsageError
from humscope.downloads.fetching import TIMEOUT_S, Download, RemoteFile, build_network_error

_GITHUB_URL = "https://raw.githubusercontent.com"
_WASHERS_PATH = "Anvit2512/audio-washing-machine/c28267b0ae3ec51b55a36b09e16b7cee80fff865/Washing machine/"
_ZENODO_URL = "https://zenodo.org"


@dataclass(frozen=True)
class _ZenodoFiles:
    """The files of a Zenodo record whose names match `pattern`, whose capture group, if any, is the machine type."""

    record: int
    pattern: str
    directory: str = ""


@dataclass(frozen=True)
class _ZenodoDataset:
    """The first of `parts` is the default."""

    credit: str
    license: str
    parts: dict[str, list[_ZenodoFiles]]


_NON_COMMERCIAL_LICENSE = "CC BY-NC-SA 4.0 (no commercial use)"


def _define_first_shot_dataset(year: int, development: int, additional: int, evaluation: int) -> _ZenodoDataset:
    parts = {
        "development": [_ZenodoFiles(development, r"dev_(\w+)\.zip")],
        "additional": [_ZenodoFiles(additional, r"eval_data_(\w+)_train(?:_r2)?\.zip")],
        "evaluation": [_ZenodoFiles(evaluation, r"eval_data_(\w+)_test\.zip")],
    }
    return _ZenodoDataset(f"DCASE {year} Challenge, task 2", _NON_COMMERCIAL_LICENSE, parts)


_ZENODO_DATASETS = {
    "mimii": _ZenodoDataset(
        "MIMII (Purohit et al. 2019, Hitachi)",
        "CC BY-SA 4.0",
        # Only an archive's name has its noise level, so each level gets a directory.
        {f"{db}dB": [_ZenodoFiles(3384388, rf"{db}_dB_(\w+)\.zip", f"{db}_dB/")] for db in (6, 0, -6)},
    ),
    "dcase2020": _ZenodoDataset(
        "DCASE 2020 Challenge, task 2",
        _NON_COMMERCIAL_LICENSE,
        {
            "development": [_ZenodoFiles(3678171, r"dev_data_(\w+)\.zip")],
            "additional": [_ZenodoFiles(3727685, r"eval_data_train_(\w+)\.zip")],
            "evaluation": [
                _ZenodoFiles(3841772, r"eval_data_test_(\w+)\.zip"),
                _ZenodoFiles(3951620, r"eval_data_list\.csv"),
            ],
        },
    ),
    "dcase2023": _define_first_shot_dataset(2023, 7882613, 7830345, 7860847),
    "dcase2024": _define_first_shot_dataset(2024, 10902294, 11259435, 11363076),
    "dcase2025": _define_first_shot_dataset(2025, 15097779, 15392814, 15519362),
}


def plan_download(
    name: str, *, parts: Sequence[str] = (), machine_types: Sequence[str] = (), mirror: str | None = None
) -> Download:
    """List the files of a public data set.

    Args:
        name: The data set, in any letter case.
        parts: The parts to include. The default is the data set's first.
        machine_types: The machine types to include. The default is all.
        mirror: A URL that replaces the publisher's scheme and host.

    Raises:
        UsageError: If an argument has an unknown value.
        DataError: If the publisher's file list cannot be fetched.
    """
    name = name.casefold()
    if mirror is not None and urlsplit(mirror).scheme not in ("http", "https"):
        raise UsageError(f'--mirror must start with http:// or https://; got "{mirror}".')
    mirror = mirror and mirror.rstrip("/")
    if name == "washers":
        if parts or machine_types:
            raise UsageError("washers has no parts: --part and --type do not apply.")
        return _plan_washers(mirror or _GITHUB_URL)
    if name == "toyadmos":
        raise UsageError("ToyADMOS unpacks to over 440 GB. Download what you need manually from Zenodo record 3351307.")
    if name not in _ZENODO_DATASETS:
        raise UsageError(f'The data set must be one of washers, {", ".join(_ZENODO_DATASETS)}; got "{name}".')
    dataset = _ZENODO_DATASETS[name]
    selected_parts = _select_values("--part", parts, list(dataset.parts)) or list(dataset.parts)[:1]
    typed_files = [
        pair
        for part in selected_parts
        for source in dataset.parts[part]
        for pair in _list_record_files(source, mirror or _ZENODO_URL)
    ]
    selected_types = _select_values(
        "--type", machine_types, sorted({machine_type for machine_type, _ in typed_files if machine_type})
    )
    selected_files = [
        file
        for machine_type, file in typed_files
        if not selected_types or machine_type is None or machine_type in selected_types
    ]
    return Download(name, f"{dataset.credit}: {', '.join(selected_parts)}", dataset.license, selected_files)


def _plan_washers(base_url: str) -> Download:
    rows = csv.DictReader(files(__package__).joinpath("washers.csv").read_text(encoding="utf-8").splitlines())
    remote_files = [
        RemoteFile(f"{base_url}/{quote(_WASHERS_PATH + row['path'])}", row["path"], int(row["bytes"]), row["sha256"])
        for row in rows
    ]
    credit = "HAASD: A dataset of Household Appliances Abnormal Sound Detection (2018, DOI 10.1145/3297156.3297186)"
    return Download("washers", credit, "none is stated; ask the authors before redistribution", remote_files)


def _select_values(option: str, requested: Sequence[str], allowed: list[str]) -> list[str]:
    requested_names = {name.casefold() for name in requested}
    for name in sorted(requested_names - {name.casefold() for name in allowed}):
        raise UsageError(f'{option} must be one of {", ".join(allowed)}; got "{name}".')
    return [name for name in allowed if name.casefold() in requested_names]


def _list_record_files(source: _ZenodoFiles, base_url: str) -> list[tuple[str | None, RemoteFile]]:
    """Return (machine type, file) pairs, with the sizes and checksums of the record."""
    url = f"{base_url}/records/{source.record}"
    # Constructed directly: pooch's DOI loader queries doi.org first, and omits the sizes.
    record = ZenodoRepository(f"10.5281/zenodo.{source.record}", url, timeout=TIMEOUT_S)
    record.base_api_url = f"{base_url}/api/records"
    registry_holder = pooch.Pooch(".", url)
    try:
        record.populate_registry(registry_holder)
        sizes = [int(entry.get("size") or entry["filesize"]) for entry in record.api_response["files"]]
        typed_files = [
            (
                match[1] if match.groups() else None,
                RemoteFile(f"{url}/files/{name}?download=1", source.directory + name, size, checksum),
            )
            for (name, checksum), size in zip(registry_holder.registry.items(), sizes, strict=True)
            if (match := re.fullmatch(source.pattern, name))
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise DataError("the server did not return a list of files. Try again later.", path=url) from error
    except requests.RequestException as error:
        raise build_network_error(url, error) from error
    if not typed_files:
        raise DataError("no longer lists the expected files. Download them manually from that page.", path=url)
    return sorted(typed_files, key=lambda pair: pair[1].path)

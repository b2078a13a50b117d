"""The zips that the web UI accepts: a model to import, and a data set."""

import copy
import sys
import zipfile

from helpers.processes import read_files, run_with_limits

SCRIPT = """
import sys
from pathlib import Path
from humscope.api.library import import_model
from humscope.api.jobs import DatasetSource
from humscope.core.errors import DataError

def open_dataset(path):
    with DatasetSource(path).open_directory():
        pass

for open_zip in (import_model, open_dataset):
    for name in sys.argv[1:]:
        try:
            open_zip(Path(name))
        except DataError as error:
            print(error)
"""


def test_zip_bomb_and_path_traversal_write_nothing(work_directory, tmp_path, monkeypatch):
    (temp_directory := tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp_directory))
    with zipfile.ZipFile("huge.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("0.wav", bytes(50_000_000))
        for index in range(1, 2000):  # 100 GB, since all entries share the first one's bytes
            zip_file.filelist.append(alias := copy.copy(zip_file.filelist[0]))
            alias.filename = f"{index}.wav"
    for name, member in {"up.zip": "../../escaped.wav", "absolute.zip": str(tmp_path / "escaped.wav")}.items():
        with zipfile.ZipFile(name, "w") as zip_file:
            zip_file.write("pump/label_meta.json")
            zip_file.writestr(member, "content")
    files_before = read_files(tmp_path)
    exit_code, output, _ = run_with_limits(
        "huge.zip", "up.zip", "absolute.zip", program=(sys.executable, "-c", SCRIPT), max_file_bytes=10**6
    )
    causes = [
        "huge.zip: unpacks to 100,000,000,000 bytes; the limit",
        *["is outside the target directory"] * 2,
    ] * 2
    assert exit_code == 0
    assert all(cause in line for cause, line in zip(causes, output.splitlines(), strict=True)), output
    assert read_files(tmp_path) == files_before

import hashlib
import io
import json
import random
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest

from humscope.downloads import catalog

WASHERS_PATH = "/Anvit2512/audio-washing-machine/c28267b0ae3ec51b55a36b09e16b7cee80fff865/Washing machine/"
CLIPS = {"00 - Abnormal/00-2 - Spin/01.wav": b"rattle" * 50, "01 - Normal/01-3 - Wash/01.wav": b"slosh" * 50}
LARGE_BODY = random.Random(0).randbytes(3_000_000)


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        if path not in server.files:
            self.send_error(404)
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        server.requests.append((path, start))
        body = server.files[path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if server.drop_count and "/api/" not in path:
            server.drop_count -= 1
            body = body[: len(body) // 2]
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FileRequestHandler) as server:
        server.files, server.requests, server.drop_count, server.supports_ranges = {}, [], 0, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        # No test may reach a publisher, even without --mirror.
        monkeypatch.setattr(catalog, "_GITHUB_URL", server.url)
        monkeypatch.setattr(catalog, "_ZENODO_URL", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run_download(run_cli, server, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return lambda *arguments: run_cli("download", *arguments, "--mirror", server.url)


@pytest.fixture
def two_washer_clips(server, tmp_path, monkeypatch):
    rows = [f"{path},{len(body)},{hashlib.sha256(body).hexdigest()}" for path, body in CLIPS.items()]
    (tmp_path / "washers.csv").write_text("\n".join(["path,bytes,sha256", *rows]))
    monkeypatch.setattr(catalog, "files", lambda _: tmp_path)
    server.files.update({WASHERS_PATH + path: body for path, body in CLIPS.items()})


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, body in members.items():
            zip_file.writestr(name, body)
    return buffer.getvalue()


def publish_record(server, record, files, *, new_api=False):
    entries = []
    for name, body in files.items():
        md5 = hashlib.md5(body).hexdigest()
        legacy = {"key": name, "size": len(body), "checksum": f"md5:{md5}"}
        entries.append({"filename": name, "filesize": len(body), "checksum": md5} if new_api else legacy)
        server.files[f"/records/{record}/files/{name}"] = body
    server.files[f"/api/records/{record}"] = json.dumps({"id": record, "files": entries}).encode()


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".unpacked")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def test_washer_catalog_is_complete(server):
    files = catalog.plan_download("washers").files
    assert (len(files), sum(file.size_bytes for file in files)) == (229, 91_180_916)
    assert {file.path.split("/")[0] for file in files} == {"00 - Abnormal", "01 - Normal"}


def test_washers_download_once_into_data(run_download, server, two_washer_clips, tmp_path):
    exit_code, _, messages = run_download("washers")
    assert exit_code == 0 and "Licence: none is stated" in messages and "2 of 2 files, 550 bytes" in messages
    assert read_tree(tmp_path / "work/data") == CLIPS
    assert run_download("washers")[0] == 0 and len(server.requests) == 2


def test_existing_user_file_is_not_replaced(run_download, two_washer_clips, tmp_path):
    user_file = tmp_path / "out" / next(iter(CLIPS))
    user_file.parent.mkdir(parents=True)
    user_file.write_bytes(b"user data")
    exit_code, _, messages = run_download("washers", "--out", tmp_path / "out")
    assert exit_code == 1 and "differs from the published file" in messages and user_file.read_bytes() == b"user data"


@pytest.mark.parametrize("invalid_body", [b"slosh" * 49 + b"slush", b"longer" * 5000], ids=["changed", "longer"])
def test_file_with_wrong_checksum_is_discarded(run_download, server, two_washer_clips, tmp_path, invalid_body):
    first, second = CLIPS
    server.files[WASHERS_PATH + second] = invalid_body
    exit_code, _, messages = run_download("washers", "--out", tmp_path / "out")
    assert exit_code == 1 and f"{second}: the download does not have the published checksum" in messages
    assert list(read_tree(tmp_path / "out")) == [first]


@pytest.mark.parametrize("new_api", [False, True])
def test_dcase_parts_merge_into_one_tree(run_download, server, tmp_path, new_api):
    pump, fan = build_zip({"pump/train/a.wav": b"a"}), build_zip({"fan/train/b.wav": b"b"})
    publish_record(server, 3678171, {"dev_data_pump.zip": pump, "dev_data_fan.zip": fan}, new_api=new_api)
    publish_record(server, 3841772, {"eval_data_test_pump.zip": build_zip({"pump/test/c.wav": b"c"})}, new_api=new_api)
    publish_record(server, 3951620, {"eval_data_list.csv": b"pump"}, new_api=new_api)
    arguments = ("DCASE2020", "--part", "development", "--part", "evaluation", "--type", "Pump")
    exit_code, _, messages = run_download(*arguments)
    assert exit_code == 0 and messages.index("no commercial use") < messages.index("Downloading")
    expected = {"pump/train/a.wav": b"a", "pump/test/c.wav": b"c", "eval_data_list.csv": b"pump"}
    assert read_tree(tmp_path / "work/datasets/dcase2020") == expected
    assert "0 of 3 files" in run_download(*arguments)[2]


def test_each_mimii_noise_level_gets_a_directory(run_download, server, tmp_path):
    publish_record(server, 3384388, {f"{db}_dB_fan.zip": build_zip({"fan/0.wav": db}) for db in ("-6", "0", "6")})
    assert run_download("mimii", "--part", "-6dB", "--part", "6dB", "--out", tmp_path / "out")[0] == 0
    assert read_tree(tmp_path / "out") == {"-6_dB/fan/0.wav": b"-6", "6_dB/fan/0.wav": b"6"}


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_dropped_connection_resumes(run_download, server, tmp_path, supports_ranges):
    publish_record(server, 7882613, {"dev_fan.zip": build_zip({"fan/a.wav": LARGE_BODY})})
    server.drop_count, server.supports_ranges = 1, supports_ranges
    assert run_download("dcase2023", "--out", tmp_path / "out")[0] == 0
    assert read_tree(tmp_path / "out") == {"fan/a.wav": LARGE_BODY}
    assert (server.requests[-1][1] > 0) == supports_ranges


def test_repeatedly_dropped_connection_leaves_no_file(run_download, server, tmp_path):
    publish_record(server, 7882613, {"dev_fan.zip": build_zip({"fan/a.wav": LARGE_BODY})})
    server.drop_count = 99
    exit_code, _, messages = run_download("dcase2023", "--out", tmp_path / "out")
    assert exit_code == 1 and "the connection was dropped" in messages and read_tree(tmp_path / "out") == {}


def test_archive_with_wrong_checksum_is_not_unpacked(run_download, server, tmp_path):
    publish_record(server, 7882613, {"dev_fan.zip": build_zip({"fan/a.wav": b"a"})})
    server.files["/records/7882613/files/dev_fan.zip"] = build_zip({"fan/a.wav": b"b"})
    exit_code, _, messages = run_download("dcase2023", "--out", tmp_path / "out")
    assert exit_code == 1 and "checksum" in messages and read_tree(tmp_path / "out") == {}


def test_two_data_sets_cannot_share_a_directory(run_download, server, tmp_path):
    for record in (7882613, 10902294):
        publish_record(server, record, {"dev_fan.zip": build_zip({"fan/a.wav": str(record)})})
    run_download("dcase2023", "--out", tmp_path / "out")
    exit_code, _, messages = run_download("dcase2024", "--out", tmp_path / "out")
    assert exit_code == 2 and "already holds dcase2023" in messages
    assert read_tree(tmp_path / "out") == {"fan/a.wav": b"7882613"}


def test_dry_run_and_full_disk_download_nothing(run_download, server, two_washer_clips, monkeypatch):
    assert run_download("washers", "--dry-run")[0] == 0
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    exit_code, _, messages = run_download("washers")
    assert exit_code == 1 and "10 bytes free" in messages and server.requests == []


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["nothing"], 2, "one of washers, mimii"),
        (["toyadmos"], 2, "manually"),
        (["mimii", "--part", "loud"], 2, "6dB, 0dB, -6dB"),
        (["dcase2023", "--type", "drill"], 2, "one of fan"),
        (["dcase2025"], 1, "did not return a list of files"),
        (["washers"], 1, "the server returned 404"),
    ],
)
def test_errors_name_their_cause(run_download, server, arguments, exit_code, message):
    publish_record(server, 7882613, {"dev_fan.zip": build_zip({"fan/a.wav": b"a"})})
    outcome = run_download(*arguments)
    assert outcome[0] == exit_code and message in outcome[2]

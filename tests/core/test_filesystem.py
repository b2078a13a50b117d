import stat
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.core.errors import DataError, HumscopeError
from humscope.core.filesystem import unpack_zip


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as zip_file:
        for name, body in members.items():
            zip_file.writestr(name, body)
    return path


def test_unpack_zip_skips_ignored_files(tmp_path):
    members = {"./a/": "", "./a/1.wav": "one", "b\\2.wav": "two", "__MACOSX/a/._1.wav": "", ".DS_Store": ""}
    written = unpack_zip(write_zip(tmp_path / "x.zip", members), tmp_path / "out", max_bytes=6)
    assert {path.relative_to(tmp_path / "out").as_posix(): path.read_text() for path in written} == {
        "a/1.wav": "one",
        "b/2.wav": "two",
    }


def build_link_member():
    member = zipfile.ZipInfo("link")
    member.external_attr = (stat.S_IFLNK | 0o777) << 16
    return member


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("../x", "", "outside the target directory"),
        ("a\\..\\..\\x", "", "outside the target directory"),
        ("{tmp}/x", "", "outside the target directory"),
        ("C:x", "", "outside the target directory"),
        ("way-out/x", "", "outside the target directory"),
        ("./first", "", "twice"),
        (build_link_member(), "first", "is a link"),
        ("large", "0" * 1001, "the limit is 1,000"),
    ],
    ids=range(8),
)
def test_unpack_zip_validates_before_writing(tmp_path, name, body, message):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/way-out").symlink_to(tmp_path)
    name = name.format(tmp=tmp_path) if isinstance(name, str) else name
    with pytest.raises(DataError, match=message):
        unpack_zip(write_zip(tmp_path / "a.zip", {"first": "", name: body}), tmp_path / "out", max_bytes=1000)
    assert not (tmp_path / "out/first").exists() and not (tmp_path / "x").exists()


def test_unpack_zip_rejects_file_count_compression_and_format(tmp_path):
    with pytest.raises(DataError, match="holds 2 files"):
        unpack_zip(write_zip(tmp_path / "a.zip", {"a": "", "b": ""}), tmp_path / "out", max_bytes=9, max_files=1)
    with pytest.raises(DataError, match="unsupported compression"):
        unpack_zip(write_zip(tmp_path / "a.zip", {"a": ""}, zipfile.ZIP_BZIP2), tmp_path / "out", max_bytes=9)
    (tmp_path / "a.zip").write_text("plain text")
    with pytest.raises(DataError, match="not a zip"):
        unpack_zip(tmp_path / "a.zip", tmp_path / "out", max_bytes=9)


def test_understated_member_size_cannot_exceed_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("a", "0" * 100_000)
        zip_file.getinfo("a").file_size = 10
    with pytest.raises(DataError, match="damaged"):
        unpack_zip(tmp_path / "a.zip", tmp_path / "out", max_bytes=100)
    assert list((tmp_path / "out").iterdir()) == []


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_corrupt_byte_gives_intact_file_or_humscope_error(tmp_path_factory, position, bit_mask):
    directory = tmp_path_factory.mktemp("damage")
    content = bytearray(write_zip(directory / "a.zip", {"a/b.wav": "audio" * 20}).read_bytes())
    content[position % len(content)] ^= bit_mask
    (directory / "a.zip").write_bytes(content)
    with suppress(HumscopeError):
        unpack_zip(directory / "a.zip", directory / "out", max_bytes=1000)
    assert {path.read_text() for path in (directory / "out").rglob("*") if path.is_file()} <= {"audio" * 20}

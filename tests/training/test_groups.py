from dataclasses import replace

import pytest

from humscope.core.errors import DataError
from humscope.training.datasets import read_dataset
from humscope.training.groups import write_groups


@pytest.fixture
def data_directory(tmp_path):
    for name in ("bad/01", "bad/größe", "good/01"):
        for suffix in (".wav", ".png"):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).with_suffix(suffix).touch()
    return tmp_path


def read_with_table(data_directory, text, **options):
    (data_directory / "groups.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_dataset(data_directory, **options)


@pytest.mark.parametrize(
    "text",
    [
        "file,group,load\nbad/01.wav,a,2 kg\nbad/größe.wav,a,\ngood/01.wav,b,5 kg\n",
        "\ufeffFile;Group;Load\r\nbad\\01.wav;a;2 kg\r\nBAD\\GRÖßE.WAV;A\r\n;;\r\ngood\\01.wav;b;5 kg",
        "Washers, March\n\nload\tgroup\tFile name\n2 kg\ta\t./bad/01\n\ta\tgro\u0308ße.flac\n5 kg\tb\tgood/01.wav\n",
        'sep=,\n file , group , load\n"C:\\data\\bad\\01.wav", a , 2 kg\n/x/bad/größe.wav,a,\ngood/01.wav,"b","5 kg"\n',
    ],
)
@pytest.mark.parametrize("suffix", [".wav", ".png"])
def test_spreadsheet_variants_parse_identically(data_directory, text, suffix):
    assert [(clip.group, dict(clip.columns)) for clip in read_with_table(data_directory, text, suffixes={suffix})] == [
        ("a", {"load": "2 kg"}),
        ("a", {}),
        ("b", {"load": "5 kg"}),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,grup\nbad/01.wav,a\n", 'columns "file" and "group"'),
        ("", 'columns "file" and "group"'),
        ("file,group\n01.wav,a\n", "line 2: 01.wav could be bad/01, good/01"),
        ("file,group\nbad/01.wav,a\nbad/01.wav,b\n", "line 3.*line 2"),
        ("file,group\nother.wav,a\n", "names none of the clips"),
        ("file,group\nbad/01.wav,a,b\n", "line 2: has more cells"),
        ('file,group\nbad/01.wav,"a\ngood/01.wav,b\n', "quotation mark"),
        ("file,group\nbad/größe.wav,a\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_ambiguous_table_is_rejected_with_cause(data_directory, text, cause):
    with pytest.raises(DataError, match=cause):
        read_with_table(data_directory, text)


def test_unknown_and_omitted_files_are_logged(data_directory, caplog):
    clips = read_with_table(data_directory, "file,group\nbad/01.wav,a\nbad/99.wav,a\nbad/größe.wav,\n")
    assert [clip.group for clip in clips] == ["a", None, None]
    assert "bad/99.wav (line 3)" in caplog.text
    assert "omits 1 clip" in caplog.text


def test_written_table_round_trips_without_formulas(data_directory):
    clips = [replace(clip, group="=1+1", columns={"note": '-a, "b"'}) for clip in read_dataset(data_directory)]
    write_groups(data_directory / "groups.csv", clips, data_directory)
    assert read_dataset(data_directory) == clips
    assert ",=" not in (data_directory / "groups.csv").read_text(encoding="utf-8")


def test_spelling_variants_map_to_one_value(data_directory):
    clips = read_with_table(
        data_directory, "file,group,load\nbad/01.wav,a,full\nbad/größe.wav,A,Full.\ngood/01.wav,b,\uff46ull\n"
    )
    assert {clip.columns["load"] for clip in clips} == {"full"}

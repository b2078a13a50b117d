import logging

import pytest

from humscope.core.errors import DataError, UsageError
from humscope.training.datasets import read_dataset


def create_files(root, *files):
    for name in files:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def describe_clips(clips):
    return [(clip.parent, clip.label, clip.role, clip.group) for clip in clips]


def test_reads_class_directories_in_natural_order(tmp_path):
    clips = read_dataset(
        create_files(tmp_path, "abnormal/10.wav", "abnormal/2.WAV", "normal/1.flac", "normal/._1.flac")
    )
    assert [(clip.path.name, clip.role) for clip in clips] == [
        ("2.WAV", "faulty"),
        ("10.wav", "faulty"),
        ("1.flac", "healthy"),
    ]


def test_subclass_inherits_parent_role_unless_background(tmp_path):
    create_files(
        tmp_path, "0 Abnormal/Background noise/1.wav", "0 Abnormal/normal spin/1.wav", "1 Normal/wash/session 2/1.wav"
    )
    assert describe_clips(read_dataset(tmp_path)) == [
        ("0 Abnormal", "Background noise", "background", None),
        ("0 Abnormal", "normal spin", "faulty", None),
        ("1 Normal", "wash", "healthy", "session 2"),
    ]


@pytest.mark.parametrize("name", ["M1", "id_00", "pump-3", "2026-03-01", "machine_a", "rec 07"])
def test_machine_and_session_directories_are_groups(tmp_path, name):
    create_files(tmp_path, f"bad/{name}/1.wav", f"good/{name}/1.wav")
    assert describe_clips(read_dataset(tmp_path)) == [(None, "bad", "faulty", name), (None, "good", "healthy", name)]


def test_subfolders_option_overrides_inference(tmp_path):
    create_files(tmp_path, "bad/kitchen/1.wav", "good/mode 1/1.wav")
    assert [clip.label for clip in read_dataset(tmp_path)] == ["kitchen", "mode 1"]
    assert [clip.group for clip in read_dataset(tmp_path, subfolders="groups")] == ["kitchen", "mode 1"]


def test_reads_machine_and_split_partitions(tmp_path):
    machines = read_dataset(create_files(tmp_path / "a", "north/normal/1.wav", "south/abnormal/1.wav"))
    assert describe_clips(machines) == [(None, "normal", "healthy", "north"), (None, "abnormal", "faulty", "south")]
    split = read_dataset(create_files(tmp_path / "b", "test/abnormal/1.wav", "train/normal/1.wav"))
    assert [(clip.label, clip.columns["split"]) for clip in split] == [("abnormal", "test"), ("normal", "train")]


def test_classes_beside_healthy_default_to_faulty(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    clips = read_dataset(create_files(tmp_path, "Healthy/1.wav", "LIV/1.wav", "Piston fault/1.wav"))
    assert [clip.role for clip in clips] == ["healthy", "faulty", "faulty"]
    assert "Assumed to be faulty: LIV." in caplog.text


@pytest.mark.parametrize(
    "names",
    [("a", "b"), ("faulty", "wash"), ("ok", "not ok"), ("healthy", "idle"), ("normal", "abnormal", "loud")],
)
def test_unclear_role_is_rejected(tmp_path, names):
    create_files(tmp_path, *(f"{name}/1.wav" for name in names))
    with pytest.raises(UsageError, match=f'"{names[-1]}".*--healthy'):
        read_dataset(tmp_path)


def test_overrides_take_priority_and_must_name_a_class(tmp_path):
    create_files(tmp_path, "a/1.wav", "normal/1.wav")
    assert [clip.role for clip in read_dataset(tmp_path, roles={"A": "healthy", "normal": "faulty"})] == [
        "healthy",
        "faulty",
    ]
    with pytest.raises(UsageError, match='no class "norml"'):
        read_dataset(tmp_path, roles={"norml": "healthy"})


def test_known_roles_apply_and_may_name_absent_classes(tmp_path):
    clips = read_dataset(create_files(tmp_path, "a/1.wav"), known_roles={"a": "healthy", "b": "faulty"})
    assert clips[0].role == "healthy"


@pytest.mark.parametrize(
    ("files", "empty"),
    [
        (["good/1.wav"], "bad"),
        (["good/wash/1.wav", "bad/wash/1.wav"], "bad/spin"),
        (["train/good/1.wav", "test/good/1.wav"], "train/bad"),
    ],
)
def test_empty_class_is_rejected_by_path(tmp_path, files, empty):
    create_files(tmp_path, *files, f"{empty}/notes.txt")
    with pytest.raises(DataError, match="class is empty") as exc_info:
        read_dataset(tmp_path)
    assert str(tmp_path / empty) in str(exc_info.value)


def test_stray_files_are_logged_except_metadata(tmp_path, caplog):
    create_files(tmp_path, "good/1.wav", "good/photo.jpg", "loose.wav", "README.md", "license.txt")
    assert len(read_dataset(tmp_path)) == 1
    assert "2 stray files" in caplog.text
    assert "photo.jpg" in caplog.text
    assert "loose.wav" in caplog.text


@pytest.mark.parametrize(("files", "cause"), [([], "no recordings"), (["1.wav"], "no class directories")])
def test_directory_without_classes_is_rejected(tmp_path, files, cause):
    with pytest.raises(DataError, match=cause):
        read_dataset(create_files(tmp_path, *files))


@pytest.mark.parametrize(
    ("file", "label", "columns"),
    [
        ("6_dB/pump/id_02/abnormal/00000003.wav", "pump abnormal", {"machine_id": "id_02"}),
        ("fan/train/normal_id_01_00000000.wav", "fan normal", {"machine_id": "id_01", "split": "train"}),
        ("fan/test/id_05_00000000.wav", "fan unlabelled", {"machine_id": "id_05", "split": "test"}),
        ("ToyTank/test/section_00_0001.wav", "ToyTank unlabelled", {"machine_id": "section_00", "split": "test"}),
        ("ToyTank/section_00_test_0001.wav", "ToyTank unlabelled", {"machine_id": "section_00", "split": "test"}),
        (
            "valve/section_00_target_test_anomaly_0021_pat_02.flac",
            "valve abnormal",
            {"machine_id": "section_00", "split": "test", "domain": "target", "attributes": "pat_02"},
        ),
        (
            "ToyCar/case1/AnomalousSound_IND/1101010001_ToyCar_case1_ab01_IND_ch2_0001.wav",
            "ToyCar abnormal",
            {"machine_id": "case1", "microphone": "ch2"},
        ),
    ],
)
def test_parses_published_layouts_from_any_depth(tmp_path, file, label, columns):
    create_files(tmp_path, file)
    for directory in (tmp_path, (tmp_path / file).parent):
        (clip,) = read_dataset(directory)
        assert (clip.label, clip.columns) == (label, {"machine_type": label.split()[0], **columns})
        assert clip.role == {"normal": "healthy", "abnormal": "faulty", "unlabelled": None}[label.split()[1]]


def test_skips_supplemental_clips_and_groups_microphones(tmp_path):
    create_files(tmp_path / "a", "fan/train/section_00_source_train_normal_0000_n_A.wav")
    create_files(tmp_path / "a", "fan/supplemental/section_00_machine_0001_.wav")
    assert len(read_dataset(tmp_path / "a")) == 1
    names = [
        f"11{channel}{run}_ToyCar_case1_normal_IND_ch{channel}_000{run}.wav" for run in (1, 2) for channel in (1, 2)
    ]
    groups = {clip.path.name: clip.group for clip in read_dataset(create_files(tmp_path / "b", *names))}
    assert groups[names[0]] == groups[names[1]] != groups[names[2]]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", ",,\r\n"])
def test_the_dcase_label_list_labels_anonymous_clips_by_machine_type(tmp_path, line_end):
    create_files(tmp_path, *(f"{name}/test/id_01_0000000{index}.flac" for name in ("fan", "pump") for index in (0, 1)))
    lines = ["fan", "id_01_00000000.wav,anomaly_id_01_00000007.wav,1", "id_01_00000001.wav,normal_id_01_00000003.wav,0"]
    lines += ["", "pump", "id_01_00000000.wav,normal_id_01_00000000.wav,0"]
    (tmp_path / "eval_data_list.csv").write_bytes(line_end.join(lines).encode("utf-8-sig"))
    clips = read_dataset(tmp_path)
    assert [clip.label for clip in clips] == ["fan abnormal", "fan normal", "pump normal", "pump unlabelled"]
    assert {clip.columns["split"] for clip in clips} == {"test"}


def test_a_dcase_label_list_gives_the_domain_too(tmp_path):
    create_files(tmp_path, "grinder/test/section_00_0000.wav")
    text = "grinder\nsection_00_0000.wav,section_00_target_test_anomaly_0003_noAttribute.wav\n"
    (tmp_path / "eval_data_list_2023.csv").write_text(text)
    (clip,) = read_dataset(tmp_path)
    assert (clip.role, clip.columns["domain"]) == ("faulty", "target")


def test_a_dcase_label_list_without_a_machine_type_is_rejected(tmp_path):
    create_files(tmp_path, "fan/test/id_01_00000000.wav")
    (tmp_path / "eval_data_list.csv").write_text("id_01_00000000.wav,normal_id_01_00000000.wav,0\n")
    with pytest.raises(DataError, match=r"eval_data_list\.csv: lists .* before a line with its machine type"):
        read_dataset(tmp_path)

import json
import shutil
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from humscope.api.library import (
    delete_model,
    export_model,
    get_unused_directory,
    import_model,
    list_model_names,
    open_model,
    rename_model,
    sanitize_model_name,
)
from humscope.core.errors import DataError, ModelError, UsageError
from humscope.core.filesystem import is_ignored_file
from humscope.core.paths import META_FILE, get_library_directory, resolve_model_path


@given(st.text(min_size=1, max_size=59) | st.text(alphabet="./\\~ :a\0\n", max_size=6))
def test_any_name_is_rejected_or_becomes_a_visible_library_subdirectory(text):
    try:
        name = sanitize_model_name(text)
    except UsageError:
        assert not any(character.isalnum() for character in text)
        return
    assert resolve_model_path(name) == get_library_directory() / name
    assert (get_library_directory() / name).resolve().parent == get_library_directory().resolve()
    assert not is_ignored_file(name)
    assert sanitize_model_name(name) == name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Pump   3 ", "Pump 3"),
        ("=cmd()", "=cmd()"),
        ("Kühlpumpe 2.1", "Kühlpumpe 2.1"),
        ("../x", "\u2024.\u2215x"),
        ("<script>", "\u2039script\u203a"),
        ("CON", "_CON"),
        ("lpt1.old", "_lpt1.old"),
    ],
)
def test_sanitized_name_resembles_the_input(text, expected):
    assert sanitize_model_name(text) == expected


@pytest.mark.parametrize(("text", "message"), [(" ", "Type a name"), ("x" * 61, "limit is 60"), ("Washer", "already")])
def test_blank_long_and_used_names_are_rejected(home_directory, text, message):
    with pytest.raises(UsageError, match=message):
        get_unused_directory(text)


def test_existing_model_with_an_unsanitized_name_opens(home_directory, spin_profile_directory):
    shutil.copytree(spin_profile_directory, get_library_directory() / "line 2: pump?")
    assert open_model("line 2: pump?").ref.name == "line 2: pump?"


def test_name_is_never_interpreted_as_a_path(model_name, spin_profile_directory, history):
    for name in (str(spin_profile_directory), f"../models/{model_name}", ".", ""):
        with pytest.raises(UsageError, match="no model called"):
            open_model(name)
        with pytest.raises(UsageError, match="no model called"):
            delete_model(name, history)
    with pytest.raises(UsageError, match="cannot be changed"):
        delete_model("washer", history)


def test_rename_retains_the_history(model_name, write_clip, history, record_check):
    record_check(model_name, write_clip())
    assert rename_model(model_name, "Pump 3") == "Pump 3"
    assert list_model_names() == ["Pump 3", "washer"]
    assert record_check("Pump 3", write_clip()).outcome.model.name == "Pump 3"
    assert len(history.list_entries(open_model("Pump 3").id)) == 2


def test_rename_rejects_a_used_name_but_may_change_the_case(model_name, copy_name):
    with pytest.raises(UsageError, match="already"):
        rename_model(model_name, copy_name.upper())
    assert rename_model(model_name, "Pump") == "Pump"
    assert list_model_names() == ["Pump", copy_name, "washer"]


def test_export_and_import_preserve_results_and_id(model_name, write_clip, history, record_check, tmp_path):
    expected = record_check(model_name, write_clip("squeal")).outcome
    zip_path = export_model(model_name, tmp_path / "pump.zip")
    delete_model(model_name, history)
    assert list_model_names() == ["washer"]
    assert history.list_entries(expected.model.id) == []
    assert import_model(zip_path) == "pump"
    assert record_check("pump", write_clip("squeal")).outcome == expected


def test_imported_copy_has_its_own_history(model_name, write_clip, history, record_check, tmp_path):
    record_check(model_name, write_clip())
    zip_path = export_model(model_name, tmp_path / "pump.zip")
    with pytest.raises(UsageError, match="already"):
        import_model(zip_path)
    imported_name = import_model(zip_path, "copy")
    assert history.list_entries(open_model(imported_name).id) == []
    delete_model(imported_name, history)
    assert len(history.list_entries(open_model(model_name).id)) == 1


def test_deleting_a_copied_directory_retains_the_history(model_name, copy_name, write_clip, history, record_check):
    record_check(model_name, write_clip())
    delete_model(copy_name, history)
    assert len(history.list_entries(open_model(model_name).id)) == 1


def test_corrupt_model_can_be_deleted(model_name, history):
    (get_library_directory() / model_name / META_FILE).write_text("{")
    delete_model(model_name, history)
    assert list_model_names() == ["washer"]


def test_export_excludes_symbolic_links_to_outside_files(model_name, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    (get_library_directory() / model_name / "notes.txt").symlink_to(tmp_path / "private.txt")
    with zipfile.ZipFile(export_model(model_name, tmp_path / "pump.zip")) as zip_file:
        assert META_FILE in zip_file.namelist()
        assert "notes.txt" not in zip_file.namelist()


def test_import_finds_a_model_in_a_subdirectory(home_directory, spin_profile_directory, tmp_path):
    zip_path = shutil.make_archive(
        tmp_path / "nested", "zip", spin_profile_directory.parent, spin_profile_directory.name
    )
    assert open_model(import_model(tmp_path / zip_path)).kind == "profile"


@pytest.mark.parametrize(
    ("members", "error_type", "message"),
    [
        ({"a.wav": "x"}, DataError, "bad.zip: holds no model"),
        ({META_FILE: "{"}, ModelError, "bad.zip: the model is damaged"),
        ({META_FILE: json.dumps({"format_version": 99})}, ModelError, "newer humscope"),
        ({f"../{META_FILE}": "{}"}, DataError, "outside"),
    ],
)
def test_invalid_zip_leaves_the_library_unchanged(home_directory, tmp_path, members, error_type, message):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w") as zip_file:
        for name, text in members.items():
            zip_file.writestr(name, text)
    with pytest.raises(error_type, match=message):
        import_model(tmp_path / "bad.zip")
    assert [path for path in home_directory.rglob("*") if path.is_file()] == []

from humscope.api.checks import check_files
from humscope.api.library import open_model


def test_unreadable_file_fails_alone_and_is_named_without_its_directory(model_name, write_clip, history, tmp_path):
    (tmp_path / "healthy-0.wav").write_text("not audio")
    model = open_model(model_name)
    valid, invalid = check_files(model, [write_clip(), tmp_path / "healthy-0.wav"], history=history)
    assert (valid.outcome.file, valid.outcome.verdict) == ("healthy-0.wav", "normal")
    assert (invalid.outcome.file, invalid.entry_id) == ("healthy-0.wav (2)", None)
    assert invalid.outcome.error.startswith("healthy-0.wav (2): not audio")
    assert [entry.details.file for entry in history.list_entries(model.id)] == ["healthy-0.wav"]

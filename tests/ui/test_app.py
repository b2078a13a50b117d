"""End-to-end tests in Chromium. They share one server, and each creates its own models."""

import base64
import csv
import json
import re
import shutil
import time
from functools import partial

import numpy as np
import pytest
from playwright.sync_api import expect

import humscope
from helpers.audio import write_states
from helpers.monitor import add_monitor_event
from humscope.preprocessing.audio import Recording
from humscope.preprocessing.simulator import RATE, generate_impacts, simulate
from humscope.preprocessing.writing import write_wav
from humscope.storage.history import History
from humscope.ui.rendering import ADVICE_TEXTS

PHONE_OPTIONS = {"viewport": {"width": 375, "height": 740}, "is_mobile": True, "has_touch": True}


@pytest.fixture
def add_profile(spin_profile_directory, server_home):
    """`add_profile(name)` copies the spin profile into the server's library, with `name` as its default id."""

    def copy_profile(name, model_id=None):
        directory = shutil.copytree(spin_profile_directory, server_home / "models" / name)
        meta = json.loads((directory / "label_meta.json").read_text())
        (directory / "label_meta.json").write_text(json.dumps(meta | {"id": model_id or name}))
        return humscope.load(directory)

    return copy_profile


def expect_headline(verdict):
    return expect(verdict.locator("h2"))


def expect_chart_titles(user):
    return expect(user["check-evidence"].locator("figure h3"))


def record_microphone(user, duration_s):
    user["check-microphone"].get_by_role("button", name="Record", exact=True).click()
    expect(user["check-microphone"].locator(".duration").first).to_have_text(re.compile(f"0:{duration_s:02}|0:[1-5]."))
    user["check-microphone"].get_by_role("button", name="Stop", exact=True).click()
    return user.wait_for_verdict("audio.wav")


def test_bundled_model_and_examples_give_verdicts(connect_user, write_clip, tmp_path):
    user = connect_user()
    user.select_option("check-model", "washer (built in)")
    expected = humscope.load().check(write_clip("squeal"))
    expect(user.check_file(write_clip("squeal"))).to_contain_text(expected.format_reason(ADVICE_TEXTS))
    expect(user["check-evidence"].locator("figure").first).to_contain_text(re.compile(r"2 kHz.*10 s", re.DOTALL))

    verdict = user.check_file(write_wav(tmp_path / "silence.wav", np.zeros(3 * RATE), RATE))
    expect_headline(verdict).to_have_text("Cannot judge")
    expect(verdict).to_contain_text("check that the microphone is on")

    user.click_button("Unbalanced drum")
    expect_headline(user.wait_for_verdict("simulated unbalanced drum.wav")).to_have_text("Abnormal")
    expect(user["check-verdict"]).to_contain_text("Simulated sound")
    user.click_button("Healthy wash")
    expect_headline(user.wait_for_verdict("simulated healthy wash.wav")).to_have_text("Normal")


def test_real_washer_recordings_show_both_stages(connect_user, recordings_directory):
    user = connect_user()
    user.select_option("check-model", "washer (built in)")
    for name in ("00-2", "00-3", "01-2", "01-3"):
        clip = recordings_directory / f"originals/washer_{name}_01.wav"
        expect_headline(user.check_file(clip)).to_contain_text("Abnormal" if name.startswith("00") else "Normal")
        top_classes = user["check-verdict"].locator(".hs-probabilities > div:first-of-type")
        expect(top_classes).to_have_text([re.compile(f"^{prefix} - .+%$") for prefix in (name[:2], name)])
    expect_chart_titles(user).to_contain_text(["Spectrogram", "What drove the decision"])


def test_learn_check_and_feedback_workflow_on_desktop_and_phone(connect_user, recordings_directory, microphone_path):
    healthy, faulty = (
        sorted((recordings_directory / "mimii/pump/id_00" / kind).iterdir()) for kind in ("normal", "abnormal")
    )
    desktop_user = connect_user()
    desktop_user.learn_machine("Pump 3", healthy[:9])
    expect(desktop_user["machine-heading"]).to_contain_text("90 s of healthy sound")
    desktop_user.open_tab("Check")
    expect_headline(desktop_user.check_file(healthy[9])).to_have_text("Normal")

    phone_user = connect_user(**PHONE_OPTIONS)
    phone_user.select_option("check-model", "Pump 3")
    verdict = phone_user.check_file(faulty[1])
    expect_headline(verdict).to_have_text("Abnormal")
    expect_headline(verdict).to_be_in_viewport()
    expect(verdict).to_contain_text("What to do")
    expect_chart_titles(phone_user).to_have_text(
        ["Spectrogram", "Score over time", "Spectrum against the healthy range"]
    )
    expect(phone_user["check-evidence"].locator(".hs-rectangle").first).to_be_visible()
    phone_user.page.wait_for_function("document.querySelector('#check-playback audio').duration > 1")
    assert phone_user.page.evaluate("document.documentElement.scrollWidth <= innerWidth")

    report = phone_user.download_file("Download report").path().read_text()
    assert all(text in report for text in ("Pump 3", faulty[1].name, "Abnormal", "healthy range", "Trend"))
    assert re.match(r"[\d.]+\t[\d.]+\t.+\n\\\t", phone_user.download_file("Audacity labels").path().read_text())

    phone_user.fill_field("Name of the fault", "clogged inlet")
    phone_user.click_button("This was that fault")
    expect(phone_user["check-feedback"]).to_contain_text("Noted: clogged inlet")
    phone_user.click_button("Check the same sound again")
    expect_headline(verdict).to_have_text("Abnormal: clogged inlet")

    write_wav(microphone_path, Recording(faulty[1], rate=48_000).read(), 48_000)
    expect_headline(record_microphone(phone_user, 9)).to_contain_text("Abnormal")

    desktop_user.open_tab("Machines")
    expect(desktop_user["machine-history"].locator(".hs-point")).to_have_count(4)
    expect(desktop_user["machine-history"].locator("tbody tr")).to_contain_text(
        ["audio.wav", "rev. 2", "Noted", "Normal"]
    )
    desktop_user["machine-history"].locator("tr", has_text="Noted").get_by_role("button", name="Listen").click()
    desktop_user.click_button("Undo")
    expect(desktop_user["machine-history"]).not_to_contain_text("Noted")
    expect(desktop_user["machine-heading"]).not_to_contain_text("clogged inlet")


def test_microphone_records_without_voice_processing(connect_user, add_profile, microphone_path):
    add_profile("live input")
    samples = simulate("spin", "squeal", duration_s=20, rate=48_000)
    write_wav(microphone_path, samples, 48_000)
    user = connect_user()
    user.select_option("check-model", "live input")
    expect_headline(record_microphone(user, 4)).to_have_text("Abnormal")
    (record,) = json.loads(user.download_file("JSON").path().read_text())
    assert record["level_dbfs"] == pytest.approx(20 * np.log10(samples.std()), abs=1)
    assert any(finding["low_hz"] < 2600 < finding["high_hz"] for finding in record["findings"])


def test_each_interval_is_played_by_keyboard(connect_user, add_profile, tmp_path):
    states = ("ok", "ok", "fault", "fault", "ok", "ok", "silence", "ok", "fault", "ok")
    path = write_states(tmp_path / "long.wav", *states)
    assert len(add_profile("intervals").check(path).abnormal_intervals) == 2
    user = connect_user()
    user.select_option("check-model", "intervals")
    expect_headline(user.check_file(path)).to_have_text("Abnormal")
    expect(user["check-verdict"]).to_contain_text(re.compile(r"Length100 s\s*Analysed90 s"))
    get_button_top = partial(user.get_button("CSV").evaluate, "button => button.getBoundingClientRect().top + scrollY")
    initial_top = get_button_top()
    expect_chart_titles(user).to_have_count(3)
    assert get_button_top() == initial_top

    players = user["check-playback"].get_by_label("Play the abnormal interval from")
    expect(players).to_have_count(2)
    for player in players.all():
        expect(player).to_have_js_property("duration", 10)
        player.press("Space")
        user.page.wait_for_function("player => player.currentTime > 0.2", arg=player.element_handle())
        assert players.evaluate_all("players => players.filter(player => !player.paused).length") == 1
        (clip_path := tmp_path / "clip.wav").write_bytes(base64.b64decode(player.get_attribute("src").split(",")[1]))
        spectrum = np.abs(np.fft.rfft(Recording(clip_path).read()))  # Bins of 0.1 Hz.
        assert 1000 + spectrum[10_000:].argmax() / 10 == pytest.approx(2600, abs=100), "the clip must hold the squeal"


def test_passing_sound_is_playable_and_not_shown_as_a_fault(connect_user, add_profile, tmp_path):
    add_profile("door")
    samples = Recording(write_states(tmp_path / "healthy.wav", *["ok"] * 9), rate=RATE).read()
    samples[42 * RATE :][: RATE // 2] += np.random.default_rng(0).normal(0, 4 * samples.std(), RATE // 2)
    user = connect_user(**PHONE_OPTIONS)
    user.select_option("check-model", "door")
    expect_headline(user.check_file(write_wav(tmp_path / "door.wav", samples / 2, RATE))).to_have_text("Normal")
    expect(user["check-playback"].locator(".hs-neutral h3")).to_contain_text("Passing sound")
    user.page.wait_for_function("document.querySelector('#check-playback audio').duration > 1")
    assert user.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_concurrent_users_have_separate_sessions(connect_user, add_profile, write_clip):
    add_profile("left")
    add_profile("right")
    users = {"left": connect_user(), "right": connect_user()}
    files = {"left": write_clip("squeal"), "right": write_clip(None, 20)}
    for name, user in users.items():
        user.select_option("check-model", name)
    for name, user in users.items():
        user.start_upload("check-files", files[name])
    for name, verdict in (("left", "abnormal"), ("right", "normal")):
        expect_headline(users[name].wait_for_verdict(files[name].name)).to_have_text(verdict.capitalize())
        (record,) = json.loads(users[name].download_file("JSON").path().read_text())
        assert (record["file"], record["verdict"], record["model"]["name"]) == (files[name].name, verdict, name)

    left, right = users.values()
    left.click_button("This was a false alarm")
    expect(left["check-feedback"]).to_contain_text("Noted: false alarm")
    right.select_option("check-model", "left")
    expect_headline(right.check_file(files["left"])).to_have_text("Normal")
    left.click_button("Undo")
    expect(left.get_button("This was a false alarm")).to_be_visible()
    right.click_button("Check the same sound again")
    expect_headline(right.wait_for_verdict(files["left"].name)).to_have_text("Abnormal")


def test_no_update_is_lost_if_the_steps_of_a_handler_arrive_together(connect_user, add_profile, write_clip):
    add_profile("earlier")
    user = connect_user()
    expect(user["check-model"].locator("input")).to_have_value("Choose one…")
    user.page.route("**/queue/data*", lambda route: route.fulfill(response=route.fetch()))  # Buffers each stream.
    add_profile("burst")
    user.open_tab("Bearing")
    user.open_tab("Check")
    user.select_option("check-model", "burst")
    expect(user.page.get_by_label("Same microphone, same spot")).to_be_visible()
    for paths in ([write_clip("squeal")], [write_clip("bearing"), write_clip(None, 20)]):
        user.start_upload("check-files", paths)
        user.wait_for_verdict(paths[0].name)
        for name in ("JSON", "This was a false alarm", "Check the same sound again"):
            expect(user.get_button(name)).to_be_visible()
        expect(user["check-batch"]).to_be_visible(visible=len(paths) > 1)
        assert len(json.loads(user.download_file("JSON").path().read_text())) == len(paths)
    user.page.unroute_all(behavior="ignoreErrors")


def test_late_model_list_does_not_reset_the_selection(connect_user, add_profile):
    add_profile("selected")
    user, pending_routes = connect_user(), []
    dropdown = user["check-model"].locator("input")
    expect(dropdown).to_have_value("Choose one…")
    user.open_tab("Bearing")
    user.page.route("**/queue/join*", lambda route: pending_routes.append(route))
    with user.page.expect_request("**/queue/join*"):
        user.open_tab("Check")
    user.select_option("check-model", "selected")

    add_profile("added later")
    user.page.route("**/queue/join*", lambda route: route.continue_())
    for route in pending_routes:
        route.continue_()
    dropdown.click()
    expect(user.page.get_by_role("option", name="added later")).to_be_visible()
    user.page.keyboard.press("Tab")
    expect(dropdown).to_have_value("selected")


def test_feedback_changes_the_selected_model_among_copies(connect_user, add_profile, write_clip):
    models = [add_profile(name, "shared id") for name in ("copy 1", "copy 2")]
    user = connect_user()
    user.select_option("check-model", "copy 2")
    user.check_file(write_clip("squeal"))
    user.fill_field("Name of the fault", "false alarm")
    user.click_button("This was that fault")
    expect(user["check-feedback"]).to_contain_text("Noted: the fault “false alarm”")
    assert [humscope.load(model.directory).faults for model in models] == [[], ["false alarm"]]
    user.open_tab("Machines")
    expect(user["machines-list"].locator("[aria-current]")).to_contain_text(re.compile("copy 2.*Abnormal", re.DOTALL))


def test_batch_waits_for_a_model_and_is_sorted_by_priority(connect_user, add_profile, write_clip, tmp_path):
    add_profile("batch")
    (tmp_path / "notes.wav").write_text("not audio")
    files = [write_clip(None, 20), tmp_path / "notes.wav", shutil.copy(write_clip("bearing"), tmp_path / "=cmd().wav")]
    user = connect_user()
    expect(user["check-verdict"]).to_contain_text("Is the machine healthy?")
    user.start_upload("check-files", files)
    expect(user["check-verdict"]).to_contain_text("Which machine is this?")
    user.select_option("check-model", "batch")
    expect(user["check-batch"].locator("td button")).to_have_text(["=cmd().wav", "notes.wav", "healthy-20.wav"])

    user.click_button("notes.wav")
    expect(user.wait_for_verdict("notes.wav")).to_contain_text(re.compile(r"read\s*notes.wav: not audio"))
    expect(user["check-batch"].locator("tr[aria-current] button")).to_have_text(["notes.wav"])
    records = list(csv.DictReader(user.download_file("CSV").path().read_text("utf-8-sig").splitlines()))
    assert [(record["file"], record["verdict"]) for record in records] == [
        ("'=cmd().wav", "abnormal"),
        ("notes.wav", ""),
        ("healthy-20.wav", "normal"),
    ]


def test_model_lifecycle_with_markup_in_names(connect_user, write_clip, server_home, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    user = connect_user()
    user.learn_machine("../<script>x", [write_clip(None, seed) for seed in range(1, 8)])
    name = user["machine-heading"].locator("h2").inner_text()
    assert (server_home / "models" / name / "label_meta.json").is_file()

    user.expand_section("Add healthy sound")
    user.upload_files("teach-files", [write_clip("bearing")])
    user.fill_field("Fault to teach", markup)
    user.click_button("Teach as that fault")
    expect(user["machine-heading"]).to_contain_text(markup)
    expect(user.get_toast(f"Taught {markup}")).to_be_visible()
    user.upload_files("teach-files", [write_clip(None, 8)])
    user.click_button("Add as healthy")
    expect(user["machine-heading"]).to_contain_text("80 s of healthy sound")
    user.expand_section("Changes")
    user["machine-changes"].get_by_role("button", name="Undo").first.click()
    expect(user["machine-heading"]).to_contain_text("70 s of healthy sound")

    user.expand_section("Rename, export or delete")
    user.fill_field("New name", "Fan 1")
    user.click_button("Rename")
    expect(user["machine-heading"].locator("h2")).to_have_text("Fan 1")
    exported = user.download_file("Export as a zip")
    exported.save_as(tmp_path / exported.suggested_filename)
    user.click_button("Delete…")
    user.click_button("Keep it")
    expect(user.get_button("Delete for good")).to_be_hidden()
    assert (server_home / "models/Fan 1").exists()
    user.click_button("Delete…")
    user.click_button("Delete for good")
    expect(user.get_toast("Deleted Fan 1")).to_be_visible()
    assert not (server_home / "models/Fan 1").exists()

    user.expand_section("Import a machine")
    user.upload_files("import-zip", tmp_path / "Fan 1.zip")
    user.click_button("Import")
    expect(user["machine-heading"]).to_contain_text(re.compile(f"Fan 1.*{re.escape(markup)}", re.DOTALL))
    user.click_button("Import")
    expect(user.get_toast("Add the exported zip first")).to_be_visible()


def test_monitor_alarm_is_on_the_trend_and_accepts_feedback(connect_user, add_profile, write_clip, server_home):
    model = add_profile("watched")
    fields = {"name": "cellar", "score": 9.0, "threshold": 3.0}
    with History(server_home) as history:
        for age_hours in (50, 2, 1):
            add_monitor_event(history, "reading", model.ref, recorded_time=time.time() - 3600 * age_hours, **fields)
        alarm_id = add_monitor_event(history, "alarm", model.ref, **fields)
        history.audio.write_samples(model.id, alarm_id, Recording(write_clip("squeal")).read(), RATE)
    user = connect_user()
    user.open_tab("Machines")
    expect(user["machine-heading"].locator("h2")).to_be_visible()
    user["machines-list"].get_by_role("button", name="watched").click()
    expect(user["machine-history"].locator("figcaption")).to_contain_text("Alarm")
    expect(user["machine-history"].locator(".hs-point")).to_have_count(3)
    user.select_option("machine-period", "The last 24 hours")
    expect(user["machine-history"].locator(".hs-point")).to_have_count(2)
    user.click_button("Listen, or say what it was")
    expect(user["machine-audio"].locator("audio")).to_be_visible()
    user.click_button("This was a false alarm")
    expect(user["machine-history"]).to_contain_text("Noted: false alarm")


def test_dataset_workflow_and_model_comparison(connect_user, add_profile, write_clip, server_home, tmp_path):
    add_profile("baseline")
    for name, fault, seeds in (("healthy", None, (30, 31, 32, 30)), ("faulty", "bearing", (40, 41, 42))):
        (tmp_path / "set" / name).mkdir(parents=True)
        for index, seed in enumerate(seeds):
            shutil.copy(write_clip(fault, seed), tmp_path / "set" / name / f"{index}.wav")
    user = connect_user()
    user.open_tab("Train")
    user.upload_files("train-zip", shutil.make_archive(tmp_path / "set", "zip", tmp_path / "set"))
    user.click_button("Audit the data")
    expect(user["train-audit"]).to_contain_text(re.compile(r"Duplicate.*3.wav", re.DOTALL))
    expect(user["train-audit"].locator("td")).to_have_text(["faulty", "faulty", "3", "healthy", "healthy", "4"])

    user.fill_field("Name of the new model", "net")
    user.fill_field("Epochs", 10_000)  # The training must not finish before it is cancelled.
    user.click_button("Start training")
    expect(user["train-status"].locator("h2")).to_have_text("Running")
    user.page.reload()
    user.open_tab("Train")
    user.click_button("Cancel")
    expect(user["train-status"].locator("h2")).to_have_text("Cancelled")
    assert not (server_home / "models/net").exists()

    user.fill_field("Or a folder on this computer", f'"{tmp_path / "set"}"')
    user.expand_section("Evaluate a model")
    user.select_option("evaluate-model", "baseline")
    user.click_button("Start the evaluation")
    expect(user["train-status"].frame_locator("iframe").locator("body")).to_contain_text("Verdict accuracy")
    assert "Verdict accuracy" in user.download_file("Download the evaluation").path().read_text()

    user.open_tab("Compare")
    expect(user["compare-models"].locator("input:checked").first).to_be_visible()
    for checkbox in user["compare-models"].locator("input").all():
        checkbox.set_checked(checkbox.get_attribute("name") in ("baseline", "washer"))
    user.upload_files("compare-files", write_clip("squeal"))
    user.click_button("Compare the answers")
    expect(user["compare-output"].locator(".hs-about")).to_have_text(["baseline", "washer"])
    expect(user["compare-output"].locator(".hs-verdict h2").first).to_have_text("Abnormal")


def test_bearing_tab_validates_and_diagnoses(connect_user, tmp_path):
    rng = np.random.default_rng(0)
    impulses = generate_impacts(4 * RATE, RATE, rng, impact_rate_hz=107.4, resonance_hz=4000, decay_s=0.001)
    user = connect_user()
    user.open_tab("Bearing")
    user.upload_files(
        "bearing-files", write_wav(tmp_path / "rig.wav", 0.02 * (impulses + rng.standard_normal(4 * RATE)), RATE)
    )
    user.click_button("Analyse the bearing")
    expect(user.get_toast("Fill in the speed")).to_be_visible()
    geometry = {"Speed (rpm)": 1797, "Number of balls": 9, "Ball diameter": "7,94", "Pitch diameter": "39,04"}
    for label, value in geometry.items():
        user.page.get_by_role("textbox", name=label).press_sequentially(str(value))
    user.click_button("Analyse the bearing")
    expect_headline(user["bearing-output"]).to_have_text("Outer race fault")
    expect(user["bearing-output"]).to_contain_text("7.94 / 39.04")
    expect(user["bearing-output"].locator("figure")).to_contain_text("Inner race 162.2 Hz")
    assert "Outer race fault" in user.download_file("Download report").path().read_text()

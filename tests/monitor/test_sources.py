import shutil
import signal
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from helpers.audio import RATE, simulate_states, write_states
from helpers.monitor import contains_secret, start_monitor, start_virtual_microphone
from helpers.processes import get_free_port, require_program, start_process, wait_until
from helpers.rtsp_camera import start_rtsp_camera
from humscope.kinds.profile.model import Profile
from humscope.monitor.sources.base import split_into_blocks
from humscope.preprocessing.writing import write_wav


def serve_http(path, port, *input_options):
    """Stream `path` as FLAC to the first client that connects."""
    return start_process(
        require_program("ffmpeg"),
        *input_options,
        "-i",
        path,
        "-f",
        "flac",
        "-listen",
        1,
        f"http://127.0.0.1:{port}/audio",
    )


def list_transition_types(monitor):
    return [event["event"] for event in monitor.events if event["event"] != "reading"]


@given(st.lists(st.integers(1, 130), min_size=1, max_size=12))
def test_blocks_preserve_every_sample_for_any_chunk_lengths(chunk_lengths):
    samples = np.arange(2.0 * sum(chunk_lengths)).reshape(2, -1)
    chunks = np.split(samples, np.cumsum(chunk_lengths)[:-1], axis=1)
    blocks = list(split_into_blocks((chunk, 5) for chunk in chunks))
    assert all(block.duration_s == 10 for block in blocks[:-1])
    np.testing.assert_array_equal(np.concatenate([block.samples for block in blocks], axis=1), samples)


def test_http_stream_reconnects_after_refusal_and_timeout(pump_directory, home_directory, tmp_path):
    port = get_free_port()
    address = f"http://me:hunter2@127.0.0.1:{port}/audio"
    with start_monitor(address, "--model", pump_directory, "--lost-after-s", 3) as monitor:
        assert monitor.wait_for_event("source_lost")["reason"] == f"http://127.0.0.1:{port}: Connection refused."
        with serve_http(write_states(tmp_path / "a.wav", *["fault"] * 9), port, "-readrate", 20) as ffmpeg:
            assert monitor.wait_for_event("alarm")["offset_s"] == 40
            ffmpeg.send_signal(signal.SIGSTOP)  # A hung camera keeps its connection open.
            assert monitor.wait_for_event("source_lost")["alarms"] == ["fault"]
        with serve_http(write_states(tmp_path / "b.wav", *["ok"] * 8), port):
            monitor.wait_for_event("clear")
        assert monitor.terminate_process() == 0
    assert list_transition_types(monitor)[:4] == ["source_lost", "alarm", "source_lost", "clear"]
    assert not contains_secret("hunter2", home_directory, monitor.errors, monitor.events)


def test_silent_rtsp_stream_is_lost_and_reconnected(pump_directory, home_directory, tmp_path):
    with (
        start_rtsp_camera(write_states(tmp_path / "a.wav", "fault", "fault", *["silence"] * 30), speed=10) as port,
        start_monitor(
            f"rtsp://me:hunter2@127.0.0.1:{port}/camera", "--model", pump_directory, "--persist-s", 20
        ) as monitor,
    ):
        assert monitor.wait_for_event("alarm")["offset_s"] == 20
        lost_event = monitor.wait_for_event("source_lost")
        assert lost_event["reason"].startswith(f"rtsp://127.0.0.1:{port}: delivers only silence")
        assert monitor.wait_for_event("reading", verdict="abnormal")["offset_s"] == lost_event["offset_s"] + 10


def test_microphone_is_lost_and_reopened_when_its_device_returns(pump_directory, home_directory, tmp_path):
    audio_path = write_states(tmp_path / "a.wav", *["fault"] * 12)
    options = ("--model", pump_directory, "--persist-s", 10, "--lost-after-s", 5)
    # Not `tmp_path`, because a socket's path is limited to about 100 bytes.
    with tempfile.TemporaryDirectory() as temp_directory, ExitStack() as device_stack:
        runtime_directory = Path(temp_directory) / "pulse"
        environment = device_stack.enter_context(start_virtual_microphone(runtime_directory, audio_path))
        with start_monitor("mic:default", *options, env=environment) as monitor:
            alarm = monitor.wait_for_event("alarm")
            device_stack.close()
            assert any(finding["low_hz"] < 2600 < finding["high_hz"] for finding in alarm["findings"])
            assert monitor.wait_for_event("source_lost")["reason"].startswith("mic:default: ")
            shutil.rmtree(runtime_directory)
            with start_virtual_microphone(runtime_directory, audio_path):
                assert monitor.wait_for_event("reading", verdict="abnormal")["state"] == "alarm"
                assert monitor.terminate_process() == 0


def test_directory_files_are_read_once_in_order_across_a_restart(pump_directory, home_directory, tmp_path):
    directory = tmp_path / "recorder"
    write_states(directory / "9.wav", "fault", "fault")
    (directory / "10.wav").write_text("not audio")
    with start_monitor(directory, "--model", pump_directory, "--lost-after-s", 3) as monitor:
        write_states(directory / "day 2" / "11.wav", "fault", "fault")
        assert monitor.wait_for_event("alarm")["offset_s"] == 40
        assert "no new audio" in monitor.wait_for_event("source_lost")["reason"]
        assert monitor.terminate_process() == 0
    assert [Path(event["file"]).name for event in monitor.events[:4]] == ["9.wav", "9.wav", "11.wav", "11.wav"]
    assert "10.wav: not audio" in monitor.errors

    write_states(directory / "12.wav", *["fault"] * 5, *["ok"] * 7)
    with start_monitor(directory, "--model", pump_directory) as monitor:
        monitor.wait_for_event("clear")
    assert {Path(event["file"]).name for event in monitor.events} == {"12.wav"}
    assert list_transition_types(monitor) == ["clear"]


def test_growing_or_replaced_file_is_scored_once_by_the_latest_revision(pump_directory, home_directory, tmp_path):
    model_directory = shutil.copytree(pump_directory, tmp_path / "pump")
    path = write_states(tmp_path / "recorder" / "now.wav", "ok")
    with start_monitor(path.parent, "--model", model_directory) as monitor:
        first = monitor.wait_for_event("reading")
        with Profile.edit(model_directory) as profile:
            revision = profile.teach(
                "squeal", [simulate_states("fault", seed=seed) for seed in range(3)], sample_rate=RATE
            )
        write_states(tmp_path / "longer.wav", "ok", "fault").replace(path)
        second = monitor.wait_for_event("reading")
        write_wav(tmp_path / "other.wav", np.tile(simulate_states("ok", seed=7), 2), RATE).replace(path)
        third = monitor.wait_for_event("reading")
        shutil.rmtree(path.parent)
        assert "the directory no longer exists" in monitor.wait_for_event("source_lost")["reason"]
        wait_until(lambda: f"revision {revision}" in monitor.errors)
    assert [event["verdict"] for event in (first, second, third)] == ["normal", "abnormal", "normal"]
    assert (second["offset_s"], second["model"]["revision"]) == (20, revision)

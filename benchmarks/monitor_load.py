"""CPU load of one live source: CPU time divided by elapsed time, over five readings.

All sources run concurrently and in real time, on the test suite's servers. Needs FFmpeg and PulseAudio.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from common import get_recordings_directory, print_markdown_table
from monitor_alarms import RATE, read_concatenated

import humscope
from humscope.core.filesystem import list_recordings
from humscope.preprocessing.writing import write_wav

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from helpers.monitor import start_monitor, start_virtual_microphone
from helpers.processes import get_free_port, require_program, start_process
from helpers.rtsp_camera import start_rtsp_camera

MEASUREMENT_S = 50


def get_cpu_time_s(process_id: int) -> float:
    times = psutil.Process(process_id).cpu_times()
    return times.user + times.system


def main(work_directory: Path) -> None:
    os.environ["HUMSCOPE_HOME"] = str(work_directory)
    clips = list_recordings(get_recordings_directory() / "slider")
    profile_directory = humscope.learn(clips[:12]).save(work_directory / "slider")
    audio_path = write_wav(work_directory / "input.wav", read_concatenated(clips[12:30]), RATE)
    (recorder_directory := work_directory / "recorder").mkdir()
    with ExitStack() as stack:

        def start_ffmpeg(*output_options: object) -> None:
            stack.enter_context(start_process(require_program("ffmpeg"), "-re", "-i", audio_path, *output_options))

        def start_http_stream() -> str:
            address = f"http://127.0.0.1:{get_free_port()}"
            start_ffmpeg("-ar", 44_100, "-f", "mp3", "-listen", 1, address)
            return address

        start_ffmpeg("-f", "segment", "-segment_time", 10, recorder_directory / "%d.wav")
        environment = stack.enter_context(start_virtual_microphone(work_directory / "pulse", audio_path))
        rtsp_port = stack.enter_context(start_rtsp_camera(audio_path, speed=1))
        cases = {
            "Microphone, profile": ("mic:default", profile_directory),
            "RTSP (PCM, 16 kHz), profile": (f"rtsp://a:b@127.0.0.1:{rtsp_port}", profile_directory),
            "HTTP (MP3, 44.1 kHz), profile": (start_http_stream(), profile_directory),
            "HTTP (MP3, 44.1 kHz), washer model": (start_http_stream(), "washer"),
            "Directory, profile": (recorder_directory, profile_directory),
        }
        monitors = {
            name: stack.enter_context(start_monitor(source, "--model", model, "--name", name, env=environment))
            for name, (source, model) in cases.items()
        }
        for monitor in monitors.values():
            monitor.wait_for_event("reading")
        start_cpu_s = {name: get_cpu_time_s(monitor.process.pid) for name, monitor in monitors.items()}
        time.sleep(MEASUREMENT_S)
        end_cpu_s = {name: get_cpu_time_s(monitor.process.pid) for name, monitor in monitors.items()}
        rows = []
        for name, monitor in monitors.items():
            monitor.terminate_process()
            reading_count = sum(event["event"] == "reading" for event in monitor.events)
            rows.append([name, f"{(end_cpu_s[name] - start_cpu_s[name]) / MEASUREMENT_S:.2%}", reading_count])
    print_markdown_table(["Source and model", "Load of one core", "Total readings"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))

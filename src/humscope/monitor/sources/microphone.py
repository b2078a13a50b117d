"""The source that records from a local input device through PortAudio."""

import queue
import threading
from collections.abc import Generator
from contextlib import closing
from types import ModuleType
from typing import override

import numpy as np

from humscope.core.errors import AudioError, MissingExtraError
from humscope.monitor.sources.base import AudioBlock, AudioSource, split_into_blocks
from humscope.preprocessing.chunks import AudioChunk

_CHUNK_S = 0.25
#: While scoring lags by more than this, new audio is dropped.
_MAX_BACKLOG_S = 60

#: PortAudio does not allow streams to be opened or closed concurrently.
_portaudio_lock = threading.Lock()
_open_streams: set[object] = set()


class Microphone(AudioSource):
    """An input device, at its default sample rate.

    Args:
        device: PortAudio's index of the device, or a part of its name. An empty string is the default input.
        channel_count: The number of channels to record.
        timeout_s: The time without audio after which the source is lost.
        stop: Ends `read_blocks` when set.

    Raises:
        MissingExtraError: If the PortAudio library is not installed.
    """

    def __init__(self, device: str, *, channel_count: int, timeout_s: float, stop: threading.Event) -> None:
        self.name = f"mic:{device}" if device else "mic"
        self._device = int(device) if device.isdecimal() else device or None
        self._channel_count, self._timeout_s, self._stop = channel_count, timeout_s, stop
        self._sounddevice = _import_sounddevice()

    @override
    def read_blocks(self) -> Generator[AudioBlock]:
        with closing(self._read_chunks()) as chunks:
            yield from split_into_blocks(chunks)

    def _read_chunks(self) -> Generator[AudioChunk]:
        backlog: queue.Queue[np.ndarray] = queue.Queue(round(_MAX_BACKLOG_S / _CHUNK_S))

        def enqueue_samples(samples: np.ndarray, *_: object) -> None:
            if not backlog.full():
                backlog.put(samples.T.copy())

        stream = None
        try:
            with _portaudio_lock:
                rate = round(self._sounddevice.query_devices(self._device, "input")["default_samplerate"])
                stream = self._sounddevice.InputStream(
                    rate, round(_CHUNK_S * rate), self._device, self._channel_count, "float32", callback=enqueue_samples
                )
                _open_streams.add(stream)
                stream.start()
            while not self._stop.is_set():
                yield backlog.get(timeout=self._timeout_s), rate
        except queue.Empty:
            raise AudioError(f"no audio for {self._timeout_s:g} s.", path=self.name) from None
        except (self._sounddevice.PortAudioError, ValueError) as error:
            cause = " ".join(str(error).split())  # sounddevice lists ambiguous devices on several lines.
            raise AudioError(f"{cause}. Inputs: {self._format_inputs()}.", path=self.name) from error
        finally:
            with _portaudio_lock:
                if stream:
                    stream.close()
                    _open_streams.discard(stream)
                if not _open_streams and not self._stop.is_set():
                    self._rescan_devices()

    def _rescan_devices(self) -> None:
        # PortAudio enumerates devices only on initialization, so it would never find one that was plugged in again.
        # sounddevice initializes it on import, and has no public function that repeats this.
        self._sounddevice._terminate()
        self._sounddevice._initialize()

    def _format_inputs(self) -> str:
        with _portaudio_lock:
            devices = [device for device in self._sounddevice.query_devices() if device["max_input_channels"]]
        return ", ".join(f"mic:{device['index']} ({device['name']})" for device in devices) or "none"


def _import_sounddevice() -> ModuleType:
    """Deferred, because the import fails without PortAudio, which the other sources do not need."""
    try:
        import sounddevice
    except OSError as error:
        raise MissingExtraError("A microphone needs PortAudio. On Debian: apt install libportaudio2") from error
    return sounddevice

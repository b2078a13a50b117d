"""The source that decodes an RTSP or HTTP stream, such as an IP camera's."""

import errno
import ssl
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import override

import av
import certifi

from humscope.core.errors import AudioError
from humscope.monitor.config import CERTIFICATE_ADVICE, parse_address, redact_address
from humscope.monitor.sources.base import AudioBlock, AudioSource, split_into_blocks
from humscope.preprocessing.chunks import AudioChunk, check_layout, convert_frame

_SCHEMES = ("rtsp", "rtsps", "http", "https")
_FFMPEG_OPTIONS = {
    # A server must not be able to redirect FFmpeg to a local file.
    "protocol_whitelist": "rtsp,rtsps,rtp,http,https,tcp,tls",
    # A packet lost over UDP causes a click, which would be scored as an impact.
    "rtsp_transport": "tcp",
    "tls_verify": "1",
    "allowed_media_types": "audio",
    "analyzeduration": "1000000",  # In microseconds.
    "max_probe_packets": "1",
}


class NetworkStream(AudioSource):
    """The first audio track of a stream.

    Args:
        address: An rtsp, rtsps, http or https URL, which may hold credentials.
        timeout_s: The time without a response or without audio after which the source is lost.
        stop: Ends `read_blocks` when set.

    Raises:
        UsageError: If `address` is invalid.
    """

    def __init__(self, address: str, *, timeout_s: float, stop: threading.Event) -> None:
        parts = parse_address(address, _SCHEMES, description="a stream")
        self.name = redact_address(address)
        self._address = parts.scheme + address[len(parts.scheme) :]  # FFmpeg requires a lower-case scheme.
        self._timeout_s, self._stop = timeout_s, stop
        self._uses_tls = parts.scheme.endswith("s")
        # By default, PyAV's FFmpeg looks for certificates only at Red Hat's path.
        self._options = _FFMPEG_OPTIONS | {"ca_file": ssl.get_default_verify_paths().cafile or certifi.where()}

    @override
    def read_blocks(self) -> Generator[AudioBlock]:
        with closing(self._read_chunks()) as chunks:
            yield from split_into_blocks(chunks)

    def _read_chunks(self) -> Generator[AudioChunk]:
        try:
            with av.open(self._address, options=self._options, timeout=self._timeout_s) as container:
                if not container.streams.audio or container.streams.audio[0].codec_context is None:
                    raise AudioError("has no audio track that can be decoded.", path=self.name)
                for samples, rate in map(convert_frame, self._decode_frames(container)):
                    check_layout(self.name, channels=len(samples), rate=rate)
                    yield samples, rate
        except av.FFmpegError as error:  # Not chained: its text holds the full address.
            raise AudioError(f"{self._describe_error(error)}.", path=self.name) from None
        raise AudioError("the stream ended.", path=self.name)

    def _describe_error(self, error: av.FFmpegError) -> str:
        if isinstance(error, av.ExitError):
            return f"no response within {self._timeout_s:g} s"
        if isinstance(error, av.InvalidDataError):
            return "sends data that is not audio, such as a web page"
        if self._uses_tls and error.errno == errno.EIO:
            return f"the TLS connection failed. {CERTIFICATE_ADVICE}"
        return str(error.strerror)

    def _decode_frames(self, container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
        stream, last_audio_time = container.streams.audio[0], time.monotonic()
        for packet in container.demux():  # Every track, to time out if a camera's video continues without audio.
            if self._stop.is_set():
                return
            try:
                frames = stream.decode(packet) if packet.stream is stream else []
            except av.InvalidDataError:  # The connection may start in the middle of a frame.
                frames = []
            yield from frames
            if frames:
                last_audio_time = time.monotonic()
            elif time.monotonic() - last_audio_time > self._timeout_s:
                raise AudioError(f"no audio for {self._timeout_s:g} s.", path=self.name)

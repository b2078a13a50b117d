"""A minimal RTSP server on loopback. FFmpeg has none, so it encodes the RTP packets and this server relays them."""

import re
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from typing import override

from helpers.audio import RATE
from helpers.processes import require_program, start_process

_SDP = f"v=0\r\ns=camera\r\nt=0 0\r\nm=audio 0 RTP/AVP 97\r\na=rtpmap:97 L16/{RATE}/1\r\na=control:audio\r\n"
_MAX_PACKET_BYTES = 2000


class _RtspHandler(socketserver.StreamRequestHandler):
    @override
    def handle(self):
        while request := "".join(line.decode() for line in iter(lambda: self.rfile.readline().strip(), b"")):
            sequence_number = re.search(r"CSeq: (\d+)", request)[1]
            if "Authorization: Basic" not in request:
                self._send_response(sequence_number, "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"')
            elif request.startswith("DESCRIBE"):
                self._send_response(sequence_number, "200 OK", f"Content-Length: {len(_SDP)}", _SDP)
            else:
                headers = "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1"
                self._send_response(sequence_number, "200 OK", headers)
                if request.startswith("PLAY"):
                    self._relay_packets()
                    return

    def _send_response(self, sequence_number, status, headers, body=""):
        self.wfile.write(f"RTSP/1.0 {status}\r\nCSeq: {sequence_number}\r\n{headers}\r\n\r\n{body}".encode())

    def _relay_packets(self):
        with socket.socket(type=socket.SOCK_DGRAM) as rtp_socket:
            rtp_socket.bind(("127.0.0.1", 0))
            rtp_socket.settimeout(1)
            port = rtp_socket.getsockname()[1]
            source = ("-readrate", self.server.speed, "-i", self.server.audio_path)
            target = ("-c:a", "pcm_s16be", "-rtpflags", "skip_rtcp", "-f", "rtp", f"rtp://127.0.0.1:{port}")
            with start_process(self.server.ffmpeg, *source, *target) as ffmpeg:
                while ffmpeg.poll() is None:
                    with suppress(TimeoutError):
                        packet = rtp_socket.recv(_MAX_PACKET_BYTES)
                        self.wfile.write(struct.pack("!cBH", b"$", 0, len(packet)) + packet)


@contextmanager
def start_rtsp_camera(audio_path, *, speed):
    """Stream `audio_path` at `speed` times real time to each client that sends any password, and yield the port."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _RtspHandler) as server:
        server.audio_path, server.speed, server.ffmpeg = audio_path, speed, require_program("ffmpeg")
        server.handle_error = lambda *_: None  # Clients disconnect in the middle of a stream.
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()

"""Real video files, and servers for them on loopback."""

import math
import shutil
import subprocess
import threading
from contextlib import contextmanager
from functools import cache
from http.server import ThreadingHTTPServer
from pathlib import Path

import av
import numpy as np
from PIL import Image
from skimage import data

from support.tools import need

PASSWORD = "s3cr@t!x"
_SYSTEM_PYTHON = "/usr/bin/python3"  # Debian's bindings are for this one


@cache
def photo(name):
    return np.asarray(Image.fromarray(getattr(data, name)()).resize((256, 192)))


def numbered(number):
    """A small frame with the number's bits as stripes."""
    stripes = np.array([255 * (number >> bit & 1) for bit in range(12)], np.uint8)
    return np.tile(stripes.repeat(8)[None, :, None], (32, 1, 3))


def number_of(frame):
    return sum(1 << bit for bit in range(12) if frame[16, 8 * bit + 4, 0] > 127)


def write_video(path, frames, rate=10, change=lambda stream: None, options=None, **x264):
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream("libx264", rate, options={"crf": "12", "preset": "veryfast", "g": "5", **x264})
        (stream.height, stream.width, _), stream.thread_count = frames[0].shape, 1
        change(stream)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return str(path)


def need_gstreamer():
    need(shutil.which("gst-launch-1.0"), "gstreamer1.0-tools, with the base and good plugins")


@cache
def _has_rtsp_server():
    probe = [_SYSTEM_PYTHON, "-c", "import gi; gi.require_version('GstRtspServer', '1.0')"]
    return Path(_SYSTEM_PYTHON).exists() and subprocess.run(probe, capture_output=True).returncode == 0


class RtspCamera:
    """gst-rtsp-server, playing a video of 30 frames a second as far as the frame numbered `last`."""

    def __init__(self, video, live=True, last=math.inf):
        need(_has_rtsp_server(), "python3-gi and gir1.2-gst-rtsp-server-1.0")
        self.video, self.live, self.last, self.port = video, live, last, 0
        self.start()
        self.url = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/camera"

    def start(self):
        script = Path(__file__).with_name("rtsp_server.py")
        command = [_SYSTEM_PYTHON, "-I", script, self.video, self.port, "admin", PASSWORD, self.live, self.last]
        self.process = subprocess.Popen(map(str, command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with self.process.stdout as lines:
            self.port = int(lines.readline())

    def play_to(self, last):
        print(last, file=self.process.stdin, flush=True)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()


@contextmanager
def serving(handler, tls=None):
    """Yields the address of an HTTP server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"{'https://localhost' if tls else 'http://127.0.0.1'}:{server.server_port}"
        finally:
            server.shutdown()

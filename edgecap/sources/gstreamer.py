"""GStreamer pipelines, which a Jetson's CSI cameras and hardware decoders need.

The system's `gst-launch-1.0` runs the pipeline, and sends raw frames in Matroska through a pipe. So it works from any
Python, with no bindings to build, and a camera's driver that hangs or crashes can be started afresh.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from edgecap.errors import FrameError
from edgecap.sources import video
from edgecap.sources.names import without_secrets

_LAUNCH = "gst-launch-1.0"
# GStreamer pads rows, and Matroska does not say so. These are the layouts and sizes that have no padding.
_UNPADDED = (
    "video/x-raw,format=I420,width=[8,32768,8],height=[2,32768,2];"
    "video/x-raw,format={RGB,BGR},width=[4,32768,4];"
    "video/x-raw,format={YUY2,UYVY}"
)


@contextmanager
def open_pipeline(description: str, threads: int, stop: threading.Event) -> Iterator[video.Video]:
    """`description` is as for gst-launch-1.0 without the sink, or as for OpenCV. Setting `stop` ends it."""
    with ExitStack() as held:
        child = _Child(description, stop, held)
        try:
            with video.explained(), video.opened(f"pipe:{child.pipe}", video.NO_PROBING, format="matroska") as frames:
                child.video = video.Video(frames, threads, live="Pipeline is live" in child.output())
                yield child.video
        except FrameError as error:
            raise FrameError(child.complaint() or str(error)) from None
        if complaint := child.complaint():
            raise FrameError(complaint)
        child.video.finished = "num-buffers" in description  # any other end of a live pipeline is its camera going away


class _Child:
    """The process, and a thread that ends it when it stalls or is not wanted, which unblocks the pipe's reader."""

    def __init__(self, description: str, stop: threading.Event, held: ExitStack) -> None:
        words = _words(description)
        if not shutil.which(_LAUNCH):
            raise FrameError(f"{_LAUNCH} is not installed: `apt install gstreamer1.0-tools gstreamer1.0-plugins-good`")
        self.video: video.Video | None = None
        self._description, self._stalled, self._done = description, False, threading.Event()
        self._log = held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (`held` closes it)
        self.pipe, sink = os.pipe()  # not its standard output, where NVIDIA's elements print
        tail = f"! videoconvert ! {_UNPADDED} ! matroskamux streamable=true ! fdsink fd={sink} sync=false"
        try:
            self._process = subprocess.Popen(
                [_LAUNCH, "--no-fault", *words, *tail.split()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[sink],
                env=os.environ | {"LANGUAGE": "C"},  # its messages are read
                start_new_session=True,  # or Ctrl-C would look like a lost camera
            )
            self._watcher = threading.Thread(target=self._watch, args=[stop], name="edgecap-gstreamer", daemon=True)
            self._watcher.start()
            held.callback(self._watcher.join)
            held.callback(self._done.set)
        finally:
            os.close(sink)
            held.callback(os.close, self.pipe)  # the first to run, so that a child that is blocked in a write can end

    def output(self) -> str:
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def complaint(self) -> str | None:
        if self._stalled:
            return "it did not answer in time"
        found = re.search(r"^(?:ERROR: (?:from element \S*/)?|WARNING: erroneous pipeline: )(.*)", self.output(), re.M)
        return without_secrets(found[1], self._description) if found else None

    def _watch(self, stop: threading.Event) -> None:
        started = time.monotonic()
        while not (self._stalled or self._done.wait(0.1) or stop.is_set()):
            if self.video is None:
                self._stalled = time.monotonic() - started > video.OPEN_SECONDS
            elif self.video.live and (since := self.video.waiting_since):
                self._stalled = time.monotonic() - since > video.STALL_SECONDS
        self._process.send_signal(signal.SIGINT)  # a CSI camera whose pipeline is killed outright may stay busy
        try:
            self._process.wait(2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _words(description: str) -> list[str]:
    description = re.sub(rf"^\s*{_LAUNCH}(\s+-\S+)*|!\s*appsink\b[^!]*$", "", description.replace("\\\n", " "))
    try:
        return shlex.split(description)
    except ValueError as error:
        raise FrameError(f"the pipeline cannot be split into words: {error}") from None

"""A Captioner in service: any form of a frame, many frames, many threads, Ctrl-C, and input past the limits."""

import json
import os
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from edgecap import Captioner
from edgecap.limits import MAX_ENGINE_BYTES
from support.engines import random_frame, tiny_engine
from support.pictures import encoded, lossless_forms

ROOT = Path(__file__).parents[1]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(scope="module")
def engine_file(tmp_path_factory):
    tiny_engine().save(path := tmp_path_factory.mktemp("engine") / "tiny.edgecap")
    return path


@pytest.fixture(scope="module")
def captioner(engine_file):
    with Captioner(engine_file, backend="cpu", threads=2) as captioner:
        yield captioner


def told(caption):
    return str(caption), caption.score


def python(*arguments):
    """What a fresh process prints, as JSON."""
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(5, 70), st.integers(5, 70))
def test_every_lossless_form_of_a_picture_gets_one_caption_and_is_left_unchanged(captioner, seed, height, width):
    picture = random_frame(seed, height, width)
    expected = told(captioner.caption(picture))
    for name, form in lossless_forms().items():
        assert told(captioner.caption(*form(picture))) == expected, name
    np.testing.assert_array_equal(picture, random_frame(seed, height, width))  # most forms share its memory


def test_eight_threads_on_one_captioner_get_the_captions_of_one(captioner):
    def work(index):
        frame = frames[index]
        return told(captioner.caption(encoded(frame)) if index % 4 else captioner.caption_batch([frame] * 3)[2])

    frames = [random_frame(seed) for seed in range(96)]
    expected = [told(captioner.caption(frame)) for frame in frames]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(len(frames)))) == expected
    assert len(set(expected)) == len(frames)


@on_linux
def test_many_frames_do_not_grow_memory(engine_file):
    """A short run, unless LONG_RUN_FRAMES says otherwise. Python's count of blocks shows even a leak of one object."""
    frames = os.environ.get("LONG_RUN_FRAMES", 2000)
    grown = python(ROOT / "benchmarks" / "memory.py", "--engine", engine_file, "--frames", frames)
    print(grown)
    assert grown["grown_bytes"] < 1 << 20 and grown["grown_python_blocks"] < 1000


MADE_AND_DROPPED = """
import json, os, sys, numpy as np, edgecap
def held(count):
    for _ in range(count):
        edgecap.Captioner(sys.argv[1], backend="cpu", threads=2).caption(np.eye(40))
    size = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE")
    return np.array([size, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))])
print(json.dumps((-held(10) + held(100)).tolist()))
"""


@on_linux
def test_a_hundred_captioners_made_and_dropped_leave_no_memory_threads_or_files(engine_file):
    size, threads, files = python("-c", MADE_AND_DROPPED, engine_file)
    assert size < 2 << 20 and threads <= 0 and files == 0


IDLE = """
import json, os, sys, time
from pathlib import Path
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
os.cpu_count = lambda: 64
import numpy as np, edgecap.backends.onnx_encoder
before = set(Path("/proc/self/task").iterdir())
captioner = edgecap.Captioner(sys.argv[1], backend="cpu")
captioner.caption(np.eye(40))
added = set(Path("/proc/self/task").iterdir()) - before
while not all("sleeping" in (thread / "status").read_text() for thread in added):
    time.sleep(0.01)
print(json.dumps([len(added), max([len(os.sched_getaffinity(int(thread.name))) for thread in added], default=0)]))
"""


@on_linux
def test_on_two_allowed_cores_the_encoder_and_decoder_add_a_thread_each_and_those_sleep(engine_file):
    threads, cores = python("-c", IDLE, engine_file)
    assert threads <= 2 and cores <= 2


# The errors are kept, as a REPL or a notebook keeps the last: so no lock may be left for a traceback's end to release.
INTERRUPTED = """
import json, signal, sys, numpy as np, edgecap
captioner, frame = edgecap.Captioner(sys.argv[1], backend="cpu", threads=2), np.eye(40)
expected, kept, wrong = captioner.caption(frame).score, [], 0
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.random.default_rng(0).uniform(1e-5, 5e-4, 1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            captioner.caption(frame)
    except KeyboardInterrupt as error:
        kept.append(error)
    signal.alarm(30)  # so that a deadlock ends in an error
    wrong += captioner.caption(frame).score != expected
print(json.dumps([len(kept), wrong]))
"""


def test_after_ctrl_c_at_any_moment_the_next_caption_is_right(engine_file):
    assert python("-c", INTERRUPTED, engine_file) == [1000, 0]


def test_ctrl_c_in_a_batch_stops_it_and_spoils_nothing(captioner):
    def frames():
        yield from [encoded(frame)] * 9
        raise KeyboardInterrupt

    frame = random_frame(0)
    with pytest.raises(KeyboardInterrupt):
        captioner.caption_batch(frames())
    assert list(map(told, captioner.caption_batch([frame] * 2))) == [told(captioner.caption(frame))] * 2


def outsize_headers(side):
    """Files of a few hundred bytes that claim to be `side` pixels square."""
    small = Image.new("RGB", (1, 1))
    png, jpeg, gif, bmp = (bytearray(encoded(small, format)) for format in ("PNG", "JPEG", "GIF", "BMP"))
    webp = bytearray(encoded(small, "WEBP", lossless=True))
    struct.pack_into(">2I", png, 16, side, side)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">2H", jpeg, jpeg.index(b"\xff\xc0") + 5, side, side)
    struct.pack_into("<2H", gif, 6, side, side)
    struct.pack_into("<2I", bmp, 18, side, side)
    struct.pack_into("<I", webp, 21, side - 1 | side - 1 << 14)
    return {"png": png, "jpeg": jpeg, "gif": gif, "bmp": bmp, "webp": webp}


CAPPED = """
import json, os, resource, sys, numpy as np, edgecap
from PIL import Image
engine, huge_engine, *photos = sys.argv[1:]
captioner = edgecap.Captioner(engine, backend="cpu", threads=1)
Image.init()
cap = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE") + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
endless = lambda *shape: np.broadcast_to(np.uint8(1), shape)
attempts = {os.path.basename(photo): lambda photo=photo: captioner.caption(photo) for photo in photos} | {
    "array": lambda: captioner.caption(endless(12_000, 12_000, 3)),
    "nv12": lambda: captioner.caption(endless(18_000, 12_000), "nv12"),
    "regions": lambda: captioner.decode(endless(10**8, 24)),
    "engine": lambda: edgecap.Captioner(huge_engine),
    "beam": lambda: edgecap.Captioner(engine, beam=10**9),
    "words": lambda: edgecap.Captioner(engine, max_words=10**9),
}
for name, attempt in attempts.items():
    try:
        attempts[name] = repr(attempt())
    except edgecap.EdgecapError as error:
        attempts[name] = str(error)
print(json.dumps(attempts))
"""


@on_linux
def test_each_limit_refuses_by_name_with_only_64_mib_to_spare(engine_file, tmp_path):
    with (tmp_path / "huge.edgecap").open("wb") as huge:
        huge.truncate(MAX_ENGINE_BYTES + 1)
    photos = {f"{side}.{kind}": file for side in (11_400, 16_000) for kind, file in outsize_headers(side).items()}
    for name, content in photos.items():
        (tmp_path / name).write_bytes(content)
    said = python("-c", CAPPED, engine_file, tmp_path / "huge.edgecap", *(tmp_path / name for name in photos))
    limits = {"regions": "1 to 256", "engine": "2 GiB", "beam": "1 to 8", "words": "1 to 128"}
    limits |= dict.fromkeys([*photos, "array", "nv12"], "128,000,000 pixels")
    assert {name: said[name] for name, limit in limits.items() if limit not in said[name]} == {}

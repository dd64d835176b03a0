"""How much a process grows while one Captioner takes many frames. Linux only.

python benchmarks/memory.py [--engine nano] [--frames 100000]
"""

import argparse
import gc
import io
import json
import mmap
import sys
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from edgecap import Captioner

WARM_UP = 200  # frames before the first reading, by when every buffer has its size


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def sample_frames() -> list[tuple[object, str]]:
    """Crops of a photo in twenty sizes, as RGB, BGR, NV12 and JPEG."""
    photo, frames = np.asarray(Image.open(Path(__file__).parents[1] / "docs" / "cat.jpg")), []
    for step in range(20):
        crop = photo[::2, ::2][step : step + 48 + 2 * step, 3 * step : 3 * step + 80]
        Image.fromarray(crop).save(jpeg := io.BytesIO(), "JPEG")
        nv12 = np.vstack([crop[..., 1], crop[::2, :, 0]])
        frames += [(crop, "rgb"), (crop, "bgr"), (nv12, "nv12"), (jpeg.getvalue(), "rgb")]
    return frames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--engine", default="nano")
    parser.add_argument("--frames", type=int, default=100_000)
    arguments = parser.parse_args()
    frames, readings = cycle(sample_frames()), []
    with Captioner(arguments.engine, threads=1) as captioner:
        for count in (WARM_UP, arguments.frames):
            for frame, color in islice(frames, count):
                captioner.caption(frame, color)
            size = resident_bytes()
            gc.collect()  # which empties Python's lists of free blocks
            readings.append((size, sys.getallocatedblocks()))
    size, blocks = np.subtract(readings[1], readings[0]).tolist()
    print(json.dumps({"frames": arguments.frames, "grown_bytes": size, "grown_python_blocks": blocks}))


if __name__ == "__main__":
    main()

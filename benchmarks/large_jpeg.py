"""What decoding very large JPEGs at reduced size saves in time, and costs in CIDEr.

    python benchmarks/large_jpeg.py DATASET [--engine nano] [--split val]

Captioned data sets hold small photos, so each is enlarged, given a sensor's grain, and saved as a camera would. Its
size is the worst for a quarter: the least that is reduced so far, plus one pixel, which the reduction rounds up.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops
from tqdm import tqdm

from edgecap import Captioner
from edgecap.frames import read_frame
from edgecap.training.datasets import load_dataset
from edgecap.training.metrics.scores import compare, score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--engine", default="nano")
    parser.add_argument("--split", default="val")
    arguments = parser.parse_args()
    photos = load_dataset(arguments.dataset).split(arguments.split)
    captioner = Captioner(arguments.engine, backend="cpu", threads=1)
    assert captioner.engine.encoder is not None
    preprocessing = captioner.engine.encoder.spec.preprocessing
    width, height = 16 * preprocessing.side + 1, 12 * preprocessing.side + 1
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 17, (height, width, 3), np.uint8))

    whole, reduced, seconds, levels = [], [], [], []
    for photo in tqdm(photos, disable=None):
        enlarged = read_frame(photo.path).resize((width, height), Image.Resampling.BICUBIC)
        ImageChops.add(enlarged, grain, offset=-8).save(file := io.BytesIO(), "JPEG", quality=90)
        start = time.process_time()
        exact = preprocessing.pixels(Image.open(file))  # an image that is already open is never reduced
        middle = time.process_time()
        quick = preprocessing.pixels(file)
        seconds.append((middle - start, time.process_time() - middle))
        levels.append(np.abs(exact.astype(int) - quick).mean())
        whole.append(captioner.caption(exact))
        reduced.append(captioner.caption(quick))

    references = [photo.captions for photo in photos]
    slow, fast = 1000 * np.median(seconds, axis=0)
    change, low, high, _ = compare(reduced, whole, references)["CIDEr"]
    print(f"{len(photos)} photos of {width}x{height}: {slow:.0f} ms whole, {fast:.0f} ms reduced (CPU time, medians)")
    print(f"pixels differ by {np.mean(levels):.2f} of 255; {sum(map(str.__ne__, whole, reduced))} captions differ")
    print(
        f"CIDEr {score(whole, references)['CIDEr']:.1f} whole; reduced {change:+.2f} (95%: {low:+.2f} to {high:+.2f})"
    )


if __name__ == "__main__":
    main()

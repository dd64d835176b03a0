"""What decoding very large JPEGs at reduced size saves in time, and costs in CIDEr.

    python benchmarks/large_jpeg.py DATASET [--engine nano] [--split val]

Captioned data sets hold small photos, so each is enlarged, given a sensor's grain, and saved as a camera would. Its
size is the worst for a quarter: the least that is reduced so far, plus one pixel, which the reduction rounds up.

Any change of pixels tips a few near-ties, and on a few hundred photos that alone moves CIDEr by a point. So each photo
is also captioned in more shots, with the same faint noise added to both readings, and the differences are averaged.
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
from edgecap.training.metrics.scores import METRICS, RESAMPLES, Scores

SHOTS = 12  # the first has no noise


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

    noise = np.random.default_rng(1).integers(-2, 3, (SHOTS, preprocessing.side, preprocessing.side, 3))
    noise[0] = 0

    captions, seconds, levels = [], [], []
    for photo in tqdm(photos, disable=None):
        enlarged = read_frame(photo.path).resize((width, height), Image.Resampling.BICUBIC)
        ImageChops.add(enlarged, grain, offset=-8).save(file := io.BytesIO(), "JPEG", quality=90)
        start = time.process_time()
        exact = preprocessing.pixels(Image.open(file))  # an image that is already open is never reduced
        middle = time.process_time()
        quick = preprocessing.pixels(file)
        seconds.append((middle - start, time.process_time() - middle))
        levels.append(np.abs(exact.astype(int) - quick).mean())
        shots = (np.stack([exact, quick])[:, None] + noise).clip(0, 255).astype(np.uint8)
        captions.append([captioner.caption_batch(reading) for reading in shots])

    whole, reduced = np.array(captions, str).transpose(1, 2, 0)  # [shots, photos] each
    references = [photo.captions for photo in photos]
    slow, fast = 1000 * np.median(seconds, axis=0)
    print(f"{len(photos)} photos of {width}x{height}: {slow:.0f} ms whole, {fast:.0f} ms reduced (CPU time, medians)")
    print(f"pixels differ by {np.mean(levels):.2f} of 255; {np.mean(whole != reduced):.1%} of captions differ")
    (before, before_draws), (after, after_draws) = (cider(each, references) for each in (whole, reduced))
    low, high = np.percentile((after_draws - before_draws).mean(0), [2.5, 97.5])
    print("CIDEr of each shot, whole:", *before.round(1), "\nreduced:", *after.round(1))
    print(f"mean {before.mean():.2f} whole; reduced {(after - before).mean():+.2f} (95%: {low:+.2f} to {high:+.2f})")


def cider(shots: np.ndarray, references: list[tuple[str, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Of each shot, [shots]; and over draws of photos that are the same in every call, [shots, draws]."""
    scores = [Scores(captions, references) for captions in shots.tolist()]
    draws = [each.resampled(RESAMPLES, seed=0)[:, METRICS.index("CIDEr")] for each in scores]
    return np.array([each.values["CIDEr"] for each in scores]), np.array(draws)


if __name__ == "__main__":
    main()

"""How often `edgecap.view` calls real photos unclear, and how often it catches frames that are.

python benchmarks/unclear.py FOLDER... [--side 224] [--photos N] [--each N]

The spoilt frames are simulated, with random settings. The real photos that were called unclear go to standard error.
"""

import argparse
import io
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter

from edgecap.frames import Preprocessing, read_frame
from edgecap.view import flaw

CAMERAS = [(320, 240), (640, 480), (640, 480), (1280, 720)]
SIZES = [(64, 64), (96, 96), (160, 120), (224, 224), (320, 240), (640, 480), (1280, 720), (1920, 1080), (3840, 2160)]
WIDTH, HEIGHT = 640, 480  # of the photos that are blurred


def image_of(values: np.ndarray) -> Image.Image:
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def jpeg(image: Image.Image, random: Generator) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=int(random.integers(30, 95)))
    return read_frame(file.getvalue())


def filmed(light: np.ndarray, random: Generator) -> Image.Image:
    """With a sensor's noise, and half of the time a camera's compression."""
    image = image_of(light + random.standard_normal(light.shape, np.float32) * random.uniform(0, 8))
    return jpeg(image, random) if random.random() < 0.5 else image


def lit(color: Iterable[float], falloff: float, random: Generator) -> np.ndarray:
    """[height, width, 3] of one colour, which fades away from a random point."""
    width, height = CAMERAS[random.integers(len(CAMERAS))]
    x, y = (np.linspace(0, 1, length, dtype=np.float32) - random.random() for length in (width, height))
    return np.exp(-falloff * (x**2 + y[:, None] ** 2))[..., None] * np.array(color, np.float32)


def covered(random: Generator) -> Image.Image:
    light = lit(random.uniform(0, 20) + random.uniform(0, 4, 3), random.random(), random)
    light.reshape(-1, 3)[random.integers(light.size // 3, size=random.integers(30))] = 255  # hot pixels
    return filmed(light, random)


def stamped(random: Generator) -> Image.Image:
    image = covered(random)
    x, y, anchor = [(0.02, 0.02, "lt"), (0.98, 0.02, "rt"), (0.02, 0.98, "lb"), (0.98, 0.98, "rb")][random.integers(4)]
    place, size = (x * image.width, y * image.height), random.uniform(0.03, 0.08) * image.height
    ImageDraw.Draw(image).text(place, "2024-05-17 23:41:08 CAM 2", "white", anchor=anchor, font_size=size)
    return image


def noise(random: Generator) -> Image.Image:
    width, height = SIZES[random.integers(len(SIZES))]
    shape = (height, width, 3) if random.random() < 0.5 else (height, width)
    levels = [  # that a pixel is drawn from
        np.arange(256),
        random.normal(random.uniform(60, 190), random.uniform(15, 80), 256),
        random.permutation(np.where(np.arange(256) < random.integers(10, 128), np.arange(256) % 2 * 255, 128)),
        np.arange(256) % 2 * 255,
    ][random.integers(4)]
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8)[random.integers(256, size=shape, dtype=np.uint8)])


def convolved(photo: Image.Image, draw: Callable[[ImageDraw.ImageDraw], None]) -> Image.Image:
    """With the shape that `draw` makes around (64, 64)."""
    draw(ImageDraw.Draw(shape := Image.new("F", (129, 129))))
    padded = np.pad(np.asarray(photo.convert("L"), np.float32), 64, "reflect")  # grey, since only brightness is judged
    spectrum = np.fft.rfft2(padded) * np.fft.rfft2(np.asarray(shape) / np.sum(shape), padded.shape)
    return image_of(np.fft.irfft2(spectrum)[128:, 128:])


def defocused(photo: Image.Image, random: Generator) -> Image.Image:
    radius = random.uniform(16, 40)
    return convolved(photo, lambda draw: draw.ellipse([64 - radius] * 2 + [64 + radius] * 2, 1))


def shaken(photo: Image.Image, random: Generator) -> Image.Image:
    reach = random.uniform(25, 60) * np.exp(1j * random.uniform(0, np.pi))
    ends = [64 - reach.real, 64 - reach.imag, 64 + reach.real, 64 + reach.imag]
    return convolved(photo, lambda draw: draw.line(ends, 1))


def gaussian(photo: Image.Image, random: Generator) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(random.uniform(8, 24)))


EMPTY: dict[str, Callable[[Generator], Image.Image]] = {
    "Covered lens, with noise and hot pixels": covered,
    "The same, with a timestamp": stamped,
    "Finger on the lens": lambda random: filmed(lit(random.uniform((60, 0, 0), (255, 60, 40)), 3, random), random),
    "Wall, unevenly lit": lambda random: filmed(lit([random.uniform(90, 250)] * 3, random.random(), random), random),
    "Overexposed": lambda random: filmed(lit(random.uniform(260, 400, 3), random.random(), random), random),
    "One colour": lambda random: image_of(lit(random.uniform(0, 255, 3), 0, random)),
    "Noise and static, 64x64 to 4K": noise,
}
BLURS: dict[str, Callable[[Image.Image, Generator], Image.Image]] = {
    "Gaussian blur, radius 8": lambda photo, _: photo.filter(ImageFilter.GaussianBlur(8)),
    "Gaussian blur, radius 8 to 24": gaussian,
    "The same, with noise and JPEG": lambda photo, random: filmed(np.float32(gaussian(photo, random)), random),
    "Box blur, radius 14 to 40": lambda photo, random: photo.filter(ImageFilter.BoxBlur(random.uniform(14, 40))),
    "Defocus, radius 16 to 40": defocused,
    "Motion, 50 to 120 pixels": shaken,
}


def report(name: str, frames: Iterable[Path | Image.Image], side: int) -> None:
    found, seconds = Counter[str | None](), []
    for frame in frames:
        pixels = Preprocessing(side).pixels(frame)
        start = time.perf_counter()
        verdict = flaw(pixels)
        seconds.append(time.perf_counter() - start)
        found[verdict] += 1
        if verdict and isinstance(frame, Path):
            print(f"{frame}\t{verdict}", file=sys.stderr)
    share = 1 - found.pop(None, 0) / len(seconds)
    verdicts = ", ".join(f"{verdict} {count}" for verdict, count in found.most_common())
    print(f"| {name} | {len(seconds):,} | {share:.1%} | {verdicts} | {np.median(seconds) * 1e3:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER", help="of photos that are not unclear")
    parser.add_argument("--side", type=int, default=224, help="of the encoder's input (default: 224)")
    parser.add_argument("--photos", type=int, default=4000, help="the most that are read (default: 4,000)")
    parser.add_argument("--each", type=int, default=200, help="frames of each simulated kind (default: 200)")
    arguments = parser.parse_args()
    random, side, suffixes = np.random.default_rng(0), arguments.side, (".jpg", ".jpeg", ".png", ".webp")
    paths = sorted(
        path for folder in arguments.folders for path in folder.rglob("*") if path.suffix.lower() in suffixes
    )
    if not paths:
        parser.error("found no photos")
    paths = [paths[number] for number in random.permutation(len(paths))[: arguments.photos]]
    some = [read_frame(path).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC) for path in paths[: arguments.each]]

    print("| Frames | Number | Unclear | Called | ms |\n|---|---:|---:|---|---:|")
    report("Real photos", paths, side)
    for width in (128, 96, 64):
        small = (photo.resize((width, width * 3 // 4)) for photo in some)
        report(f"Real photos, shrunk to {width}x{width * 3 // 4}", small, side)
    for name, make in EMPTY.items():
        report(name, (make(random) for _ in range(arguments.each)), side)
    for name, blur in BLURS.items():
        report(name, (blur(photo, random) for photo in some), side)


if __name__ == "__main__":
    main()

"""The figures of docs/sources.md, on the CPU: python benchmarks/sources.py PHOTOS, a folder of JPEG files."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import edgecap
from edgecap.cli import main

ROUNDS = 3


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        work()
    return time.perf_counter() - start


def against_a_batch(folder: Path) -> None:
    """Both sides load the engine. They alternate, and the best round of each counts."""
    photos = sorted(folder.glob("*.jpg"))

    def batch() -> None:
        with edgecap.Captioner(backend="cpu") as captioner:
            captioner.caption_batch(photos)

    def command() -> None:
        main(["caption", str(folder), "--backend", "cpu"])

    rounds = [(seconds(batch), seconds(command)) for _ in range(ROUNDS)]
    rates = [len(photos) / min(side) for side in zip(*rounds, strict=True)]
    print(f"{len(photos)} photos: caption_batch {rates[0]:.0f} a second, the command {rates[1]:.0f}")


def first_line(photo: Path, files: int) -> None:
    """From the start of a fresh process; and its peak memory after 200 captions."""
    with tempfile.TemporaryDirectory() as folder:
        for number in range(files):
            Path(folder, f"{number:06}.jpg").symlink_to(photo.resolve())
        command = [Path(sys.executable).with_name("edgecap"), "caption", folder, "--backend", "cpu"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
            delay = time.perf_counter() - start
            assert all(process.stdout.readline() for _ in range(200))
            peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
            process.kill()
    print(f"{files:,} files: first line after {delay:.2f} s, peak memory {peak / 1000:.0f} MB")


if __name__ == "__main__":
    photos = Path(sys.argv[1])
    against_a_batch(photos)
    for files in (1000, 100_000):
        first_line(min(photos.glob("*.jpg")), files)

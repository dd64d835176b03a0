"""A data set as the rest of edgecap sees it, whatever file it came from."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from PIL import Image
from tqdm import tqdm

from edgecap.cores import usable_cores
from edgecap.errors import DataError, FrameError
from edgecap.frames import read_frame
from edgecap.limits import MAX_PIXELS

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")


@dataclass(frozen=True, slots=True)
class Photo:
    id: int | str  # the data set's own, or else the file's name
    path: Path
    captions: tuple[str, ...]  # as written, on one line each
    split: Split
    model_labelled: bool = False


@dataclass(frozen=True)
class Dataset:
    name: str
    photos: Sequence[Photo]
    seeded: bool = False  # whether edgecap drew the splits, since the files had none
    terms: str = ""  # what its file says of them, for the card of whatever is trained on it

    @property
    def splits(self) -> list[Split]:
        """The splits that have photos."""
        present = {photo.split for photo in self.photos}
        return [split for split in SPLITS if split in present]

    def split(self, name: str) -> list[Photo]:
        """The photos of one split, or of `all`. There is at least one."""
        if photos := [photo for photo in self.photos if name in (photo.split, "all")]:
            return photos
        raise DataError(f"{self.name} has no {name!r} split; it has: {', '.join(self.splits)}")


def require_readable(photos: Sequence[Photo]) -> None:
    """Raise one error that names every photo that is missing, cut short or not an image."""
    paths = [photo.path for photo in photos]
    faulty = defaultdict(list)
    pool = ThreadPoolExecutor(usable_cores())
    try:
        faults = tqdm(pool.map(_fault, paths), "checking photos", len(paths), leave=False, delay=1, disable=None)
        for path, fault in zip(paths, faults, strict=True):
            if fault:
                faulty[fault].append(str(path))
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for all of them
    if len(paths) > 20 and len(faulty.get("missing", ())) == len(paths):
        raise DataError(f"all {len(paths):,} photos are missing, such as {paths[0]}; name their folder with --images")
    if faulty:
        listed = "; ".join(f"{fault}: {', '.join(names)}" for fault, names in faulty.items())
        raise DataError(f"{sum(map(len, faulty.values())):,} of {len(paths):,} photos cannot be used; {listed}")


def _fault(path: Path) -> str | None:
    # Decoding a JPEG at an eighth of its size reads every byte in a fraction of the time.
    with suppress(Exception), Image.open(path, formats=["JPEG"]) as image:
        if image.width * image.height <= MAX_PIXELS:
            image.draft(None, (1, 1))
            read_frame(image)
            return None
    try:
        read_frame(path)
    except FrameError as error:
        cause = error.__cause__
        return "missing" if isinstance(cause, FileNotFoundError) else str(getattr(cause, "strerror", None) or cause)
    return None

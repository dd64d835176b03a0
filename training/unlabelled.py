"""Photos that need no captions, for distilling an encoder and for labelling."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from edgecap.errors import DataError, FrameError
from edgecap.sources.folders import photos_in
from edgecap.training.datasets import Photo, load_dataset
from edgecap.training.datasets.layouts import is_data_set


def gather_photos(sources: Iterable[str | os.PathLike[str]]) -> list[Photo]:
    """Every photo in and below each folder, once. A data set gives only its training photos: the rest stay unseen."""
    photos: dict[Path, Photo] = {}
    for source in map(Path, sources):
        found = (
            _in_folder(source) if source.is_dir() and not is_data_set(source) else load_dataset(source).split("train")
        )
        for photo in found:
            photos.setdefault(photo.path.resolve(), photo)
    return list(photos.values())


def _in_folder(folder: Path) -> list[Photo]:
    photos = []
    for path in photos_in(os.fspath(folder), Counter()):
        if isinstance(path, FrameError):
            raise DataError(str(path))
        photos.append(Photo(path, Path(path), (), "train"))
    if not photos:
        raise DataError(f"{folder} holds no photos")
    return photos

"""A caption in a `.txt` beside its photo, as trainers of image models read them."""

import os
from pathlib import Path

from edgecap.files import replacing
from edgecap.sources.folders import PHOTO_SUFFIXES
from edgecap.sources.names import suffix

_SPELLINGS = PHOTO_SUFFIXES | {each.upper() for each in PHOTO_SUFFIXES}


def sidecar(photo: str) -> Path:
    """`a.txt` for `a.jpg`; but `a.jpg.txt` if `a.txt` could be another photo's, or if it has had that name before."""
    path, full = Path(photo), Path(f"{photo}.txt")
    stem = photo.removesuffix(path.suffix)
    if path.suffix not in _SPELLINGS or suffix(stem) in PHOTO_SUFFIXES or os.path.lexists(full):
        return full
    if os.path.isfile(stem):  # noqa: PTH113 (never raises). A photo with no suffix has the short name
        return full
    for other in _SPELLINGS - {path.suffix}:
        # On a camera's card, which ignores case, a.JPG is a.jpg itself.
        if os.path.lexists(stem + other) and (other != path.suffix.swapcase() or not _same(photo, stem + other)):
            return full
    return Path(f"{stem}.txt")


def _same(one: str, other: str) -> bool:
    return os.path.lexists(one) and os.path.samestat(os.lstat(one), os.lstat(other))


def has_sidecar(photo: str) -> bool:
    return os.path.lexists(sidecar(photo))


def write_sidecar(photo: str, caption: str) -> None:
    """Whole or not at all, so that one which exists is one that is done."""
    if not os.path.lexists(path := sidecar(photo)):
        with replacing(path) as temporary:
            temporary.write_text(f"{caption}\n", "utf-8")

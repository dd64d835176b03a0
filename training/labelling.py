"""`label`: a data set in which a good captioner has described the photos that nobody else has."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from edgecap.captioner import Captioner
from edgecap.engine import AnyEngine, EncoderGraph
from edgecap.errors import DataError, SettingError
from edgecap.files import replacing
from edgecap.training.datasets import Dataset, Photo, require_readable
from edgecap.training.encoders import Encoder
from edgecap.training.features import FeatureCache, Pixels, photo_digests
from edgecap.training.repetition import Repetition
from edgecap.training.unlabelled import gather_photos
from edgecap.training.workers import joining
from edgecap.vocabulary import tokenise


def label(
    photos: Iterable[str | os.PathLike[str]],
    dataset: Dataset,
    engine: AnyEngine,
    out: Path,
    encoder: Encoder | EncoderGraph | None = None,
) -> int:
    """Write `dataset` and the model-labelled photos as one file in Karpathy's format. Returns how many those are.

    They all join the training split, so the validation and test photos keep people's captions. A copy of any photo of
    `dataset` is left out, as is one whose every caption repeats itself or never ends: a student would copy that.
    `encoder` is the engine's as a training run has it, whose cached features can then be used.
    """
    if (encoder := encoder or engine.encoder) is None:
        raise SettingError("labelling photos needs an engine that has an encoder")
    found = gather_photos(photos)
    require_readable([*dataset.photos, *found])
    known = set(photo_digests(dataset.photos))
    new = {digest: photo for digest, photo in zip(photo_digests(found), found, strict=True) if digest not in known}
    if not new:
        raise DataError(f"every one of those photos is in {dataset.name} already")
    pixels = Pixels([photo.path for photo in new.values()], list(new), encoder.spec.preprocessing)
    listed = [_entry(photo, photo.captions, out) for photo in dataset.photos]
    repeats = Repetition(tokenise(caption) for photo in dataset.split("train") for caption in photo.captions)
    with joining() as workers:
        cache = FeatureCache(encoder, pixels)
        cache.fill([(number, 0) for number in range(len(new))], workers)
        with Captioner(engine) as captioner:
            for number, photo in enumerate(workers.progress(new.values(), "labelling", unit="photo")):
                caption = captioner.decode(cache.read(number, 0))
                sound = (
                    each for each in (caption, *caption.alternatives) if not (each.truncated or repeats(tokenise(each)))
                )
                if chosen := next(sound, None):
                    listed.append(_entry(photo, [str(chosen)], out) | {"model_labelled": True})
    count = len(listed) - len(dataset.photos)
    with replacing(out) as temporary:
        name = f"{dataset.name} and {count:,} model-labelled photos"
        temporary.write_bytes(msgspec.json.encode({"dataset": name, "images": listed}))
    return count


def _entry(photo: Photo, captions: Iterable[str], out: Path) -> dict[str, Any]:
    name = os.path.relpath(photo.path.resolve(), out.resolve().parent)
    return {"filename": name, "split": photo.split, "sentences": [{"raw": caption} for caption in captions]}

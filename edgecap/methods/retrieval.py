"""Retrieval (Im2Text, Ordonez et al. 2011): of the nearest photos' captions, the one that most agree with."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from edgecap.errors import EngineError
from edgecap.limits import MAX_NEIGHBOURS
from edgecap.methods.base import Candidate, Method, Rules
from edgecap.program.ops import Floats
from edgecap.vocabulary import tokenise

MOST_CAPTIONS = 10  # of one photo
MOST_CHARACTERS = 1000  # of one caption


class Settings(Struct, frozen=True, forbid_unknown_fields=True):
    captions: list[
        Annotated[
            list[Annotated[str, Meta(min_length=1, max_length=MOST_CHARACTERS)]],
            Meta(min_length=1, max_length=MOST_CAPTIONS),
        ]
    ]  # for each photo of the gallery
    neighbours: Annotated[int, Meta(ge=1, le=MAX_NEIGHBOURS)]
    sharpness: Annotated[float, Meta(ge=0, le=100)]  # a neighbour weighs exp(-sharpness * its cosine distance)


class Retrieval(Method):
    """`arrays` has the gallery's `centre`, [width], and `photos`, [photos, width]: unit vectors from it, in fp16."""

    name = "retrieval"

    def __init__(self, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], width: int) -> None:
        super().__init__(settings, arrays, width)
        self._settings = msgspec.convert(settings, Settings)
        captions = self._settings.captions
        self._centre, self._photos = (arrays[name].astype(np.float32) for name in ("centre", "photos"))
        shaped = self._centre.shape == (width,) and self._photos.shape == (len(captions), width)
        if not (captions and shaped and np.isfinite(self._centre).all() and np.abs(self._photos).max() <= 1):
            raise EngineError("the gallery does not fit its captions or its encoder")
        if not all(caption.isprintable() for photo in captions for caption in photo):
            raise EngineError("a caption of the gallery holds a control character")
        having = Counter(word for photo in captions for word in set(tokenise(" ".join(photo))))
        self._rarity = {word: np.log((1 + len(captions)) / photos) for word, photos in having.items()}

    @classmethod
    def of(cls, means: Floats, captions: Sequence[Sequence[str]], neighbours: int, sharpness: float) -> "Retrieval":
        """From each photo's mean region, [photos, width], and its captions."""
        centre = means.mean(0) if len(means) > 1 else np.zeros_like(means[0])
        arrays = {"centre": centre, "photos": _unit(means - centre).astype(np.float16)}
        listed = [list(photo) for photo in captions]
        return cls({"captions": listed, "neighbours": neighbours, "sharpness": sharpness}, arrays, len(centre))

    def describe(self, features: Floats, pixels: NDArray[np.uint8] | None, rules: Rules) -> list[Candidate]:
        settings = self._settings
        nearness = np.einsum("pw,w->p", self._photos, _unit(features.mean(0) - self._centre))  # BLAS's threads spin
        found: list[tuple[str, float]] = []
        photos = 0
        for photo in np.argsort(-nearness, kind="stable").tolist():
            allowed = [(caption, nearness[photo]) for caption in settings.captions[photo] if rules.allow(caption)]
            found += allowed
            if (photos := photos + bool(allowed)) == settings.neighbours:
                break
        if not found:
            return []
        sentences, cosines = [sentence for sentence, _ in found], np.array([cosine for _, cosine in found])
        weights = np.exp(settings.sharpness * (cosines - cosines[0]))
        # A caption votes for itself too, so that one very near photo wins against many that only agree.
        agreement = self._similarities(sentences) @ (weights / weights.sum())
        ranked: dict[str, Candidate] = {}
        for place in np.argsort(-agreement, kind="stable").tolist():
            share = float(np.clip(agreement[place], 1e-6, 1))
            confidence = share * float(np.clip(cosines[0], 0, 1))  # far neighbours can agree too
            ranked.setdefault(sentences[place], Candidate(sentences[place], float(np.log(share)), confidence))
        return list(ranked.values())[: rules.most]

    def summary(self) -> dict[str, Any]:
        captions = self._settings.captions
        return {"photos": len(captions), "captions": sum(map(len, captions)), "neighbours": self._settings.neighbours}

    def _similarities(self, sentences: Sequence[str]) -> Floats:
        """[sentences, sentences]: the cosines of their TF-IDF vectors, averaged over words and pairs of words."""
        words = [tokenise(sentence) for sentence in sentences]
        total = np.zeros((len(words), len(words)), np.float32)
        for order in (1, 2):
            grams = [[tuple(each[at : at + order]) for at in range(max(1, len(each) - order + 1))] for each in words]
            columns = {gram: column for column, gram in enumerate(dict.fromkeys(g for each in grams for g in each))}
            counts = np.zeros((len(words), len(columns)), np.float32)
            for row, each in enumerate(grams):
                np.add.at(counts[row], [columns[gram] for gram in each], 1)
            vectors = _unit(
                counts * [max((self._rarity.get(word, 1.0) for word in gram), default=0) for gram in columns]
            )
            total += vectors @ vectors.T / 2
        return total


def _unit(vectors: np.ndarray) -> Floats:
    return (vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)).astype(np.float32)

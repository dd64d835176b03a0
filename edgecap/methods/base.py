"""What a way to caption without a neural decoder provides."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgecap.limits import MAX_BEAM, MAX_WORDS
from edgecap.program.ops import Floats
from edgecap.search import banned_words, require_whole
from edgecap.vocabulary import tokenise


class Candidate(NamedTuple):
    sentence: str
    score: float  # a log-probability: at most 0, and higher is better
    confidence: float  # from 0 to 1


@dataclass(frozen=True)
class Rules:
    """What a `Captioner`'s arguments ask of whole sentences."""

    most: int = 3  # candidates
    min_words: int = 1
    max_words: int = MAX_WORDS
    banned: frozenset[str] = frozenset()

    @classmethod
    def of(cls, beam: int, min_words: int, max_words: int | None, banned: Iterable[str]) -> "Rules":
        require_whole("beam", beam, 1, MAX_BEAM)
        max_words = MAX_WORDS if max_words is None else max_words
        require_whole("max_words", max_words, 1, MAX_WORDS)
        require_whole("min_words", min_words, 0, max_words)
        words = frozenset(word for entry in banned for word in banned_words(entry))
        return cls(int(beam), int(min_words), int(max_words), words)

    def allow(self, sentence: str) -> bool:
        words = tokenise(sentence)
        return self.min_words <= len(words) <= self.max_words and self.banned.isdisjoint(words)


class Method:
    """Turns an encoder's features into sentences. An engine stores its `settings` and `arrays`, and nothing else.

    The constructor gets them back from a file that may be anyone's, and raises an `EdgecapError` or a `ValueError`
    unless `describe` can trust them. `width` is that of the encoder's regions.
    """

    name: ClassVar[str]

    def __init__(self, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], width: int) -> None:
        self.settings, self.arrays = dict(settings), dict(arrays)

    def describe(self, features: Floats, pixels: NDArray[np.uint8] | None, rules: Rules) -> list[Candidate]:
        """Up to `rules.most` different sentences that `rules` allow, best first; none if it has no such sentence.

        `features` is [regions, width]. `pixels` is the encoder's [side, side, 3] input, or None under `decode`.
        """
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """A few facts for `edgecap info`."""
        raise NotImplementedError

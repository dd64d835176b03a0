"""Whether a new engine should call dark, blank, noisy and blurred frames unclear, and in which words."""

import re
from collections.abc import Sequence

from edgecap.engine import UNCLEAR
from edgecap.frames import Preprocessing
from edgecap.training.datasets import Photo
from edgecap.training.datasets.documents import log
from edgecap.view import flaw
from edgecap.vocabulary import HAN

_IN_CHINESE = "画面不清晰"
_SAMPLE = 200  # photos
_USUAL = 0.05  # of everyday photos, under a hundredth look unclear


def unclear_sentence(wanted: str | bool, photos: Sequence[Photo], preprocessing: Preprocessing) -> str:
    """Empty for none. Left to choose, it gives none where such frames are the subject, as night skies are."""
    if wanted is not True:
        return " ".join((wanted or "").split())
    sample = photos[:: -(-len(photos) // _SAMPLE)]
    share = sum(flaw(preprocessing.pixels(photo.path)) is not None for photo in sample) / len(sample)
    if share > _USUAL:
        log.info(
            "%.0f%% of these photos look dark, blank, noisy or blurred, so the engine will describe such frames too",
            100 * share,
        )
        return ""
    chinese = sum(bool(re.search(f"[{HAN}]", "".join(photo.captions))) for photo in sample)
    return _IN_CHINESE if 2 * chinese > len(sample) else UNCLEAR

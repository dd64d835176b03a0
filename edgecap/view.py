"""Whether a frame shows anything to describe. A captioner has words even for a covered lens."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Flaw = Literal["dark", "blank", "noisy", "blurred"]


def flaw(pixels: NDArray[np.uint8]) -> Flaw | None:
    """What makes the view unclear, if anything. `pixels` is an encoder's input, [side, side, 3]."""
    if len(pixels) < 64:
        return None
    grey = np.asarray(Image.fromarray(pixels).convert("L").resize((112, 112), Image.Resampling.BOX), np.float32)[14:-14]
    slope = np.diff(grey)
    if np.abs(slope).max() < 6:
        return "dark" if grey.mean() < 40 else "blank"
    if slope.var() > 1.4 * grey.var():
        return "noisy"
    return "blurred" if np.diff(slope).var() < 0.35 * slope.var() else None

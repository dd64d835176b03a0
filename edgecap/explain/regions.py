"""Where an encoder's regions lie in the photo."""

from math import isqrt
from typing import NamedTuple

import numpy as np
from PIL import Image

from edgecap.engine import EncoderSpec
from edgecap.errors import SettingError
from edgecap.methods.templates.detections import boxes_of
from edgecap.program.ops import Floats


class Regions(NamedTuple):
    boxes: Floats  # [regions, 4]: left, top, right and bottom, as fractions of the photo
    grid: int | None  # cells a side, which come first, in row order. None: the boxes are a detector's

    @classmethod
    def of(cls, spec: EncoderSpec, features: Floats) -> "Regions":
        if (boxes := boxes_of(spec, features)) is not None:
            return cls(boxes, None)
        grid = isqrt(len(features))
        if (overviews := len(features) - grid * grid) > 1:
            raise SettingError(f"the {len(features)} regions of {spec.name} form no square, so they cannot be drawn")
        top, left = np.divmod(np.arange(grid * grid), grid)
        cells = np.stack([left, top, left + 1, top + 1], 1) / grid
        return cls(np.vstack([cells, *[(0, 0, 1, 1)] * overviews]).astype(np.float32), grid)

    @property
    def has_overview(self) -> bool:
        """Whether the last region is the whole picture."""
        return self.grid is not None and len(self.boxes) > self.grid**2

    def spread(self, shares: Floats, width: int, height: int) -> Floats:
        """[regions] of attention as [height, width], whose peak is 1. An overview's share lies evenly on the cells."""
        if self.grid is None:
            left, top, right, bottom = self.boxes.T[..., None]  # [regions, 1] each
            x, y = ((np.arange(length) + 0.5) / length for length in (width, height))
            heat = (((top <= y) & (y < bottom)).T * shares) @ ((left <= x) & (x < right))
        else:
            count = self.grid**2
            cells = Image.fromarray((shares[:count] + shares[count:].sum() / count).reshape(self.grid, self.grid))
            heat = np.asarray(cells.resize((width, height), Image.Resampling.BICUBIC)).clip(0)
        return (heat / (heat.max() or 1)).astype(np.float32)

"""What a detector's region holds, and the things that its regions show."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgecap.engine import EncoderSpec
from edgecap.methods.templates.classes import ANIMALS, CLASSES, FOOD, SEATS, family
from edgecap.program.ops import Floats

# A region starts with its box, and then has a probability for each of COCO's class numbers, some of which are unused.
BOX = slice(0, 4)
PROBABILITIES = [BOX.stop + number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]

_LOOK_ALIKE = (ANIMALS, FOOD, SEATS, family("car, bus, truck, train"), family("backpack, handbag, suitcase"))
_SAME_PLACE = 0.7  # intersection over union, above which two boxes of one class, or of look-alikes, are one thing


class Box(NamedTuple):
    """In shares of the frame's width and height, from its top left corner."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    def across(self, other: "Box") -> float:
        """The width that both span. A gap between them is negative."""
        return min(self.right, other.right) - max(self.left, other.left)

    def down(self, other: "Box") -> float:
        """As `across`, for the height."""
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def shared(self, other: "Box") -> float:
        return max(self.across(other), 0) * max(self.down(other), 0)

    def inside(self, other: "Box") -> float:
        """The share of this box that `other` covers."""
        return self.shared(other) / self.area

    def depth(self, y: float) -> float:
        """How far down this box `y` lies: 0 at its top, and 1 at its bottom."""
        return (y - self.top) / self.height


@dataclass(frozen=True, eq=False)
class Thing:
    label: str  # one of `CLASSES`
    probability: float
    box: Box  # never empty


def boxes_of(spec: EncoderSpec, features: Floats) -> Floats | None:
    """[regions, 4], as in `Box`; or None if the encoder's regions are the cells of a grid."""
    return features[:, BOX].clip(0, 1) if spec.boxes else None


def detect(features: Floats, threshold: float) -> list[Thing]:
    """The things in [regions, width] features, surest first, and each once."""
    labels, best = features[:, PROBABILITIES].argmax(1), features[:, PROBABILITIES].max(1)  # [regions] each
    things: list[Thing] = []
    for region in np.argsort(-best, kind="stable")[: np.count_nonzero(best >= threshold)]:
        box = Box(*features[region, BOX].clip(0, 1).tolist())
        thing = Thing(CLASSES[labels[region]], min(float(best[region]), 1.0), box)
        if box.width > 0 and box.height > 0 and not any(_same(thing, other) for other in things):
            things.append(thing)
    return things


def _same(one: Thing, other: Thing) -> bool:
    shared = one.box.shared(other.box)
    if shared <= _SAME_PLACE * (one.box.area + other.box.area - shared):
        return False
    return one.label == other.label or any({one.label, other.label} <= alike for alike in _LOOK_ALIKE)

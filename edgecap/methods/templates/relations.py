"""How two things stand to each other.

Boxes are flat, so overlap alone says little: a person in front of a horse covers it as a rider does. Each relation
therefore asks both that the classes allow it, and that the boxes lie as they would if it held. A frame may have been
squashed, so widths are compared only with widths, and heights with heights.
"""

from collections.abc import Callable, Sequence

from edgecap.methods.templates.classes import FOOD, FURNITURE, LIVING, SEATS, VEHICLES, family
from edgecap.methods.templates.detections import Thing

_MOUNTS = family("horse, elephant, bicycle, motorcycle")
_BOARDS = family("skateboard, surfboard, snowboard, skis")
_WORN = family("tie, backpack, baseball glove")
_SWUNG = family("tennis racket, baseball bat")  # held at arm's length, so mostly outside the person's box
_PORTABLE = FOOD | family(
    """handbag, frisbee, bottle, wine glass, cup, fork, knife, spoon, bowl, remote, cell phone, book, scissors,
    teddy bear, hair drier, toothbrush"""
)
_PETS = family("cat, dog, bird")
_SET_DOWN = _PORTABLE | _PETS | family("backpack, suitcase, potted plant, tv, laptop, mouse, keyboard, clock, vase")
_HOLDERS = {"bowl": FOOD, "sink": _PETS, "suitcase": _PETS} | dict.fromkeys(["boat", "car", "bus", "truck"], LIVING)
_STANDING = LIVING | VEHICLES | FURNITURE | family("fire hydrant, parking meter, refrigerator, oven, toilet, suitcase")


def _riding(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    if one.label != "person":
        return False
    if other.label in _BOARDS:  # it is under the feet, and those are in the frame
        under = a.across(b) > 0.4 * min(a.width, b.width) and a.depth(b.y) > 0.7 and a.depth(b.top) < 1.15
        return under and b.bottom < 0.98
    # The head is clear of the mount, and the feet are off the ground.
    astride = b.left < a.x < b.right and a.depth(b.top) > 0.1 and 0.2 < b.depth(a.bottom) < 0.95
    return other.label in _MOUNTS and astride and a.height > 0.3 * b.height


def _wearing(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    return one.label == "person" and other.label in _WORN and b.inside(a) > 0.6 and a.depth(b.y) > 0.1


def _holding(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    if one.label != "person":
        return False
    if other.label == "umbrella":  # it is just over the head
        return b.left < a.x < b.right and b.y < a.y and a.down(b) > -0.1 * a.height and b.width < 4 * a.width
    if other.label in _SWUNG:
        return a.across(b) > -0.15 * a.width and a.down(b) > -0.1 * a.height and b.height < a.height
    if other.label in _BOARDS:
        return b.inside(a) > 0.25 and 0.2 < a.depth(b.y) <= 0.7
    return other.label in _PORTABLE and b.inside(a) > 0.5 and b.area < 0.6 * a.area and a.depth(b.y) < 0.85


def _in(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    if one.label not in _HOLDERS.get(other.label, ()):
        return False
    if other.label in VEHICLES:  # the legs are hidden, unlike those of someone who stands beside it
        return a.inside(b) > (0.4 if other.label == "boat" else 0.95) and a.area < b.area and b.depth(a.bottom) < 0.7
    return a.inside(b) > 0.8 and a.area < b.area


def _on(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    within = a.across(b) > 0.7 * a.width
    if one.label != "person":
        rests = one.label in _SET_DOWN and other.label in FURNITURE and a.area < b.area
        return rests and within and b.depth(a.bottom) > 0.05 and (b.depth(a.bottom) < 0.95 or a.inside(b) > 0.9)
    if other.label == "bed":
        return within and a.inside(b) > 0.65 and b.depth(a.bottom) < 1.02
    # Someone who stands in front of a seat is over twice its height.
    seated = a.across(b) > 0.7 * min(a.width, b.width) and a.depth(b.top) < 0.5 and 0.5 < b.depth(a.bottom) < 1.2
    return other.label in SEATS and seated and 0.5 * b.height < a.height < 1.9 * b.height


def _at(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    beside = a.across(b) > 0.3 * a.width and a.top < b.top and a.down(b) > -0.05 * a.height
    return one.label == "person" and other.label == "dining table" and beside


def _next_to(one: Thing, other: Thing) -> bool:
    """Side by side. Things that are equally far from the camera end at about the same height."""
    a, b = one.box, other.box
    apart = -0.6 * max(a.width, b.width) < a.across(b) < 0.6 * min(a.width, b.width)
    short, tall = sorted([a.height, b.height])
    return apart and short > 0.25 * tall and a.down(b) > 0.4 * short and _level(one, other)


def _in_front_of(one: Thing, other: Thing) -> bool:
    """Of two things on the ground, the nearer ends lower in the frame."""
    a, b = one.box, other.box
    covers = a.across(b) > 0.6 * a.width and a.down(b) > 0.3 * a.height
    return {one.label, other.label} <= _STANDING and covers and b.depth(a.bottom) > 1.05 and not _on(one, other)


def _above(one: Thing, other: Thing) -> bool:
    """What stands on the ground and is higher in the frame is farther away, so it is above nothing."""
    a, b = one.box, other.box
    over = a.across(b) > 0.6 * min(a.width, b.width) and -max(a.height, b.height) < a.down(b) < 0
    return one.label not in _STANDING and a.y < b.y and over


def _near(one: Thing, other: Thing) -> bool:
    a, b = one.box, other.box
    close = a.across(b) > -max(a.width, b.width) and a.down(b) > -0.25 * min(a.height, b.height)
    return close and (_level(one, other) or not {one.label, other.label} <= _STANDING)


def _level(one: Thing, other: Thing) -> bool:
    return abs(one.box.bottom - other.box.bottom) < 0.35 * max(one.box.height, other.box.height)


_CONTACTS: dict[str, Callable[[Thing, Thing], bool]] = {
    "riding": _riding,
    "wearing": _wearing,
    "holding": _holding,
    "in": _in,
    "on": _on,
    "at": _at,
}
_POSITIONS = {"next to": _next_to, "in front of": _in_front_of, "above": _above}
RELATIONS = (*_CONTACTS, *_POSITIONS, "near")  # the most telling first


def relations(one: Thing, other: Thing, scene: Sequence[Thing]) -> list[str]:
    """Each relation for which "`one` RELATION `other`" is true: the most telling one, and "near", which it implies."""
    for name, holds in _CONTACTS.items():
        if holds(one, other) and not (name in ("wearing", "holding") and _taken(other, one, scene)):
            return [name, "near"]
    if any(holds(other, one) for holds in _CONTACTS.values()):  # a horse is not next to its rider
        return ["near"]
    for name, holds in _POSITIONS.items():
        if holds(one, other):
            return [name, "near"]
    return ["near"] if _near(one, other) else []


def _taken(thing: Thing, person: Thing, scene: Sequence[Thing]) -> bool:
    """Whether a table bears the thing, or a nearer person does. A cup lies inside the box of all who are behind it."""

    def distance(other: Thing) -> float:
        return abs(other.box.x - thing.box.x)

    if any(other.label == "dining table" and _on(thing, other) for other in scene):
        return True
    return any(
        distance(other) < distance(person) for other in scene if _holding(other, thing) or _wearing(other, thing)
    )

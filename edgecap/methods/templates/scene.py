"""What one frame shows, in a style's words."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import permutations, product

import numpy as np
from numpy.typing import NDArray

from edgecap.methods.templates.classes import ANIMALS, CLASSES, FURNITURE, LIVING
from edgecap.methods.templates.colours import colour_of
from edgecap.methods.templates.detections import PROBABILITIES, Thing, detect
from edgecap.methods.templates.english import number
from edgecap.methods.templates.relations import relations
from edgecap.methods.templates.style import Style
from edgecap.program.ops import Floats
from edgecap.vocabulary import tokenise

# People speak of a cat before the couch that it lies on, though the couch is larger.
_INTEREST = {"person": 1.5} | dict.fromkeys(ANIMALS, 2.5) | dict.fromkeys(FURNITURE, 0.5) | {"dining table": 0.25}
_MUCH = 0.35

Group = Sequence[Thing]  # things of one name
Pairs = list[tuple[Thing, Thing]]


class Scene:
    """`groups` holds the things by name, the most prominent first."""

    def __init__(
        self, style: Style, features: Floats, pixels: NDArray[np.uint8] | None, banned: frozenset[str]
    ) -> None:
        self._style, self._pixels, self._banned = style, pixels, banned
        self._probabilities = features[:, PROBABILITIES]  # [regions, classes]
        self._detected = detect(features, style.threshold)  # an ignored thing still hides others, or bears them
        self._colours: dict[Thing, str] = {}
        by_name: dict[str, list[Thing]] = {}
        for thing in self._detected:
            noun = style.nouns[thing.label]
            if thing.label not in style.ignored and banned.isdisjoint(tokenise(f"{noun.one} {noun.form(2)}")):
                by_name.setdefault(noun.one, []).append(thing)
        self.groups: list[Group] = sorted(map(self._foreground, by_name.values()), key=prominence, reverse=True)

    @cached_property
    def links(self) -> dict[str, list[Pairs]]:
        """For each relation, the pairs between which it holds: one list for each two groups."""
        links: dict[str, list[Pairs]] = {}
        for subjects, objects in permutations(self.groups, 2):
            found: dict[str, Pairs] = {}
            for pair in product(subjects, objects):
                for relation in relations(*pair, self._detected):
                    found.setdefault(relation, []).append(pair)
            for relation, pairs in found.items():
                links.setdefault(relation, []).append(pairs)
        return links

    def is_mainly(self, things: Collection[Thing]) -> bool:
        """Whether they make up much of the most prominent group. One phone in a crowd is not what a photo is of."""
        areas = {thing: thing.box.area for thing in self.groups[0]}
        return sum(area for thing, area in areas.items() if thing in things) >= _MUCH * sum(areas.values())

    def chance_of(self, labels: Collection[str]) -> float:
        """That one of these is in view, however far below the threshold. A van may be half car and half truck."""
        return float(self._probabilities[:, [label in labels for label in CLASSES]].sum(1).max()) if labels else 0.0

    def phrase(self, things: Group, counted: bool = True) -> str:
        """As "a red bus", "two dogs" or "a group of people"; or, if not `counted`, "dogs"."""
        style, label, count = self._style, things[0].label, len(things)
        amount = number(count) if 1 < count <= style.count_to else "a group of" if label in LIVING else "several"
        colour = self.colour(things) if all(thing.label in style.coloured for thing in things) else ""
        return style.nouns[label].phrase(count, colour, amount if counted else "")

    def colour(self, things: Group) -> str:
        """The one that they all have, if any."""
        if self._pixels is None:
            return ""
        for thing in things:
            if thing not in self._colours:
                self._colours[thing] = colour_of(thing, self._detected, self._pixels)
        colours = {self._colours[thing] for thing in things}
        return colours.pop() if len(colours) == 1 and self._banned.isdisjoint(colours) else ""

    def place(self) -> str:
        """The style's place for which the most kinds of thing speak. The first wins a tie."""
        labels = {thing.label for thing in self._detected}
        words, signs = max(self._style.places.items(), key=lambda place: len(place[1] & labels))
        return words if signs & labels else ""

    def _foreground(self, things: Group) -> Group:
        least = self._style.background * max(thing.box.area for thing in things)
        return [thing for thing in things if thing.box.area >= least]


def prominence(things: Group) -> float:
    return math.sqrt(sum(thing.box.area * _INTEREST.get(thing.label, 1.0) ** 2 for thing in things))


def where(things: Group) -> str:
    """The third of the frame in which they all are, if any."""
    thirds = {min(int(thing.box.x * 3), 2) for thing in things}
    return ("on the left", "in the middle", "on the right")[thirds.pop()] if len(thirds) == 1 else ""

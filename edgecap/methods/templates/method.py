"""Filling templates from a scene."""

import math
from collections.abc import Iterator, Mapping
from itertools import permutations, product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgecap.errors import EngineError
from edgecap.methods.base import Candidate, Method, Rules
from edgecap.methods.templates.detections import PROBABILITIES
from edgecap.methods.templates.english import listing
from edgecap.methods.templates.scene import Group, Scene, prominence, where
from edgecap.methods.templates.style import Style, Template
from edgecap.program.ops import Floats

_DOUBT = 0.5  # "nobody is here" needs more than that nobody reached the threshold
_LEAST_CONFIDENCE = 1e-6  # which keeps a score finite


class Roles(NamedTuple):
    """What a template could speak of."""

    subjects: Group = ()
    relation: str = ""
    objects: Group = ()


class Templates(Method):
    """`settings` is the tables of a templates file, and there are no `arrays`."""

    name = "templates"

    def __init__(self, settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], width: int) -> None:
        super().__init__(settings, arrays, width)
        if width <= PROBABILITIES[-1]:
            raise EngineError("templates need a detector of COCO's classes as their encoder")
        self._style = Style(settings)

    def describe(self, features: Floats, pixels: NDArray[np.uint8] | None, rules: Rules) -> list[Candidate]:
        """The templates that fit, in the file's order."""
        scene = Scene(self._style, features, pixels, rules.banned)
        found: dict[str, Candidate] = {}
        for template in self._style.templates:
            if candidate := next((x for x in self._filled(template, scene) if rules.allow(x.sentence)), None):
                found.setdefault(candidate.sentence, candidate)
            if len(found) == rules.most:
                break
        if not found and rules.allow(self._style.otherwise):
            return [_candidate(self._style.otherwise, 0.0)]
        return list(found.values())

    def summary(self) -> dict[str, Any]:
        return {"templates": len(self._style.templates), "threshold": self._style.threshold}

    def _filled(self, template: Template, scene: Scene) -> Iterator[Candidate]:
        intruder = scene.chance_of(template.without)
        if intruder >= min(_DOUBT, self._style.threshold):
            return
        for roles in _choices(template, scene):
            said = {*roles.subjects, *roles.objects}
            if template.main and not scene.is_mainly(said):
                continue
            slots, subjects = template.text.slots, roles.subjects
            noun = self._style.nouns[subjects[0].label] if subjects else None
            plural, article = (noun.is_plural(len(subjects)), noun.article) if noun else (False, "")
            most = self._style.others if slots & {"others", "everything"} else 0
            others = [group for group in scene.groups if said.isdisjoint(group)][:most]
            # Ever shorter forms follow, for a caller whose rules refuse the whole sentence.
            for whole, count in product((True, False), range(len(others), -1, -1)):
                values = {slot: self._value(slot, roles, others[:count], scene) for slot in slots}
                if sentence := template.text.filled(values, plural, whole, article):
                    named = [group for group in (subjects, roles.objects, *others[:count]) if group]
                    chances = [fmean(thing.probability for thing in group) for group in named]
                    yield _candidate(sentence, math.prod(chances) * (1 - max(intruder, 0)))

    def _value(self, slot: str, roles: Roles, others: list[Group], scene: Scene) -> str:
        subjects, relation, objects = roles
        match slot:
            case "subject":
                return scene.phrase(subjects)
            case "object":  # "two people riding horses" needs no second number
                return scene.phrase(objects, counted=not relation or len(subjects) == 1)
            case "relation":
                return relation
            case "others":
                return listing([scene.phrase(group) for group in others])
            case "everything":
                return listing([scene.phrase(group) for group in (subjects, objects, *others) if group])
            case "place":
                return scene.place()
            case "count":
                return str(len(subjects))
            case "name":
                return self._style.nouns[subjects[0].label].form(len(subjects))
            case "colour":
                return scene.colour(subjects)
            case _:
                return where(subjects)


def _choices(template: Template, scene: Scene) -> list[Roles]:
    """Each way to give the template its subject and object, the most prominent first."""
    subjects, objects, relations = template.subjects, template.objects, template.relations
    if subjects is None:
        return [Roles()]
    if objects is None:
        choices = [Roles(_only(subjects, group)) for group in scene.groups]
    elif relations is None:
        pairs = permutations(scene.groups, 2)
        choices = [Roles(_only(subjects, one), "", found) for one, other in pairs if (found := _only(objects, other))]
    else:
        choices = []
        for relation in relations:
            for links in scene.links.get(relation, []):
                if kept := [(one, other) for one, other in links if one.label in subjects and other.label in objects]:
                    ones, others = (list(dict.fromkeys(side)) for side in zip(*kept, strict=True))
                    choices.append(Roles(ones, relation, others))
    choices = [roles for roles in choices if len(roles.subjects) >= template.at_least]
    order = relations or ("",)
    return sorted(choices, key=lambda x: (order.index(x.relation), -prominence(x.subjects), -prominence(x.objects)))


def _only(labels: frozenset[str], things: Group) -> Group:
    return [thing for thing in things if thing.label in labels]


def _candidate(sentence: str, confidence: float) -> Candidate:
    return Candidate(sentence, math.log(max(confidence, _LEAST_CONFIDENCE)), confidence)

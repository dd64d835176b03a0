"""A file of templates, checked, and with its names resolved to classes."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import msgspec

from edgecap.errors import SettingError
from edgecap.methods.templates.classes import CLASSES, GROUPS
from edgecap.methods.templates.english import Noun
from edgecap.methods.templates.file import Entry, File, Names
from edgecap.methods.templates.relations import RELATIONS
from edgecap.methods.templates.text import Text, known, plain
from edgecap.vocabulary import tokenise

_NOUNS = {  # the classes whose own name does not follow "a"
    "broccoli": Noun("broccoli", counted=False),
    "scissors": Noun("pair of scissors"),
    "skis": Noun("pair of skis"),
}
_OF_THE_SUBJECT = {"subject", "count", "name", "colour", "where"}
_CONTROL = re.compile("[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]")  # but for white space, which becomes one space


class Template(NamedTuple):
    text: Text
    subjects: frozenset[str] | None  # None if the sentence needs none
    relations: tuple[str, ...] | None  # None if the object only has to be in view
    objects: frozenset[str] | None
    without: frozenset[str]
    at_least: int
    main: bool


class Style:
    """The templates, and the settings that they share."""

    def __init__(self, tables: Mapping[str, Any]) -> None:
        try:
            file = msgspec.convert(tables, File)
        except msgspec.ValidationError as error:
            raise SettingError(_for_people(str(error))) from None
        self.threshold, self.background = file.threshold, file.background
        self.count_to, self.others = file.count_to, file.others
        self.nouns = {label: _NOUNS.get(label, Noun(label)) for label in CLASSES}
        self._meanings = {**GROUPS, **{label: frozenset([label]) for label in CLASSES}}
        with _at("groups"):
            self._define(file.groups)
        with _at("names"):
            self._rename(file.names)
        with _at("ignore"):
            self.ignored = self._classes(file.ignore)
        with _at("coloured"):
            self.coloured = self._classes(file.coloured)
            if "person" in self.coloured:
                raise SettingError("a person is never given a colour")
        with _at("places"):
            self.places = {_words(words): self._classes(names) for words, names in file.places.items()}
        with _at("otherwise"):
            self.otherwise = _sentence(file.otherwise)
        self.templates: list[Template] = []
        for number, entry in enumerate(file.template, 1):
            with _at(f"template {number}"):
                self.templates.append(self._template(entry))

    def _define(self, groups: Mapping[str, Names]) -> None:
        for name, members in groups.items():
            if plain(name) in CLASSES:
                raise SettingError(f"{name!r} is a class already")
            self._meanings[plain(name)] = self._classes(members)

    def _rename(self, names: Mapping[str, str | Noun]) -> None:
        """A class's own name wins over its group's. Afterwards a template may use the new names too."""
        chosen = sorted(((self._classes(name), noun) for name, noun in names.items()), key=lambda each: -len(each[0]))
        for labels, given in chosen:
            noun = Noun(given) if isinstance(given, str) else given
            many, article = (words and _words(words) for words in (noun.many, noun.article))
            self.nouns |= dict.fromkeys(labels, Noun(_words(noun.one), many, article, noun.counted))
        for label, noun in self.nouns.items():
            self._meanings[plain(noun.one)] = self._meanings.get(plain(noun.one), frozenset()) | {label}

    def _template(self, entry: Entry) -> Template:
        text = Text(_sentence(entry.text))
        related = entry.relation is not None or "relation" in text.slots
        has_object = related or entry.object is not None or "object" in text.slots
        about_subject = text.slots & _OF_THE_SUBJECT or text.agrees or entry.main or entry.at_least > 1
        subjects = self._choice("subject", entry.subject) if entry.subject is not None or about_subject else None
        if has_object and subjects is None:
            subjects = self._choice("subject", None)
        relations = None
        if related:
            names = RELATIONS if entry.relation is None else _each(entry.relation)
            relations = tuple(known(name, RELATIONS, "relation") for name in names)
            if not relations:
                raise SettingError("its list of relations is empty")
        if "place" in text.slots and not self.places:
            raise SettingError("{place} needs a [places] table")
        objects = self._choice("object", entry.object) if has_object else None
        without = self._classes(entry.without)
        if any(needed is not None and needed <= without for needed in (subjects, objects)):
            raise SettingError("`without` rules out what it needs, so it can never fit")
        return Template(text, subjects, relations, objects, without, entry.at_least, entry.main)

    def _choice(self, role: str, names: Names | None) -> frozenset[str]:
        if labels := (frozenset(CLASSES) if names is None else self._classes(names)) - self.ignored:
            return labels
        raise SettingError(f"its {role} is empty or ignored, so it can never fit")

    def _classes(self, names: Names) -> frozenset[str]:
        meanings = self._meanings
        return frozenset(label for name in _each(names) for label in meanings[known(name, meanings, "class or group")])


def _each(names: Names) -> list[str]:
    return names.split(",") if isinstance(names, str) else names


def _words(text: str) -> str:
    """A caption is one line."""
    if _CONTROL.search(text):
        raise SettingError(f"{text!r} holds a control character")
    if not text.strip():
        raise SettingError("a text is empty")
    return " ".join(text.split())


def _sentence(text: str) -> str:
    """A `Captioner` asks for one word at least, so signs alone would never be said."""
    if not tokenise(words := _words(text)):
        raise SettingError(f"{text!r} holds no word")
    return words


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        raise SettingError(f"{place}: {error}") from None


def _for_people(problem: str) -> str:
    """msgspec counts from 0, and calls every table an object, which here is a key."""
    problem, _, place = problem.partition(" - at ")
    place = re.sub(r"\[(\d+)\]", lambda index: f" {int(index[1]) + 1}", place.replace("`", "").replace("$.", ""))
    problem = problem.replace("Object contains unknown field", "there is no key")
    problem = problem.replace("Object missing required field", "it lacks")
    if place and any(problem == f"there is no key `{key}`" for key in File.__struct_fields__):
        problem += "; settings go above the first table"
    if place == "template" and problem.startswith("Expected `array`,"):
        problem = "write [[template]], in double brackets, above each"
    return " ".join((f"{place.replace('.', ', ')}: {problem}" if place else problem).split())

"""A template's text: words, `{slots}`, `{is|are}` and `[optional parts]`. Nothing in it is ever evaluated."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from edgecap.errors import SettingError
from edgecap.methods.templates.english import article

SLOTS = ("subject", "object", "relation", "others", "everything", "place", "count", "name", "colour", "where")

_TOKEN = re.compile(r"\{\{|\}\}|\[\[|\]\]|\{[^{}]*\}|[^{}\[\]]+|.")
_LAST_ARTICLE = re.compile(r"(^A|(?<!\S)a)n? +$")


class Slot(NamedTuple):
    name: str


class Agreement(NamedTuple):
    """Words that follow the subject's number."""

    one: str
    many: str


class Part(NamedTuple):
    pieces: list[str | Slot | Agreement]
    optional: bool


class Text:
    def __init__(self, source: str) -> None:
        self._parts = [Part([], optional=False)]
        for token in _TOKEN.findall(source):
            if token == ("]" if self._parts[-1].optional else "["):
                self._parts.append(Part([], optional=token == "["))
            else:
                self._parts[-1].pieces.append(_piece(token))
        if self._parts[-1].optional:
            raise SettingError("a [ is never closed; write [[ for the sign itself")
        if any(part.optional and not any(isinstance(x, Slot) for x in part.pieces) for part in self._parts):
            raise SettingError("a part in [ ] holds no slot; write [[ and ]] for the signs themselves")
        pieces = [piece for part in self._parts for piece in part.pieces]
        self.slots = {piece.name for piece in pieces if isinstance(piece, Slot)}
        self.agrees = any(isinstance(piece, Agreement) for piece in pieces)

    def filled(self, values: Mapping[str, str], plural: bool, with_optional: bool, name_article: str) -> str:
        """The sentence. An empty slot drops its optional part or, outside of one, leaves no sentence at all.

        `name_article` is the one that the author gave the subject's name, if any.
        """
        sentence = ""
        for pieces, optional in (part for part in self._parts if with_optional or not part.optional):
            if not all(values[piece.name] for piece in pieces if isinstance(piece, Slot)):
                if optional:
                    continue
                return ""
            for piece in pieces:
                if isinstance(piece, Slot):
                    sentence = _joined(sentence, values[piece.name], name_article if piece.name == "name" else "")
                else:
                    sentence += piece if isinstance(piece, str) else piece.many if plural else piece.one
        return " ".join(sentence.split())


def _piece(token: str) -> str | Slot | Agreement:
    if token in ("{{", "}}", "[[", "]]"):
        return token[0]
    if token in ("{", "}", "[", "]"):
        raise SettingError(f"a {token} has no partner, or is inside another; write {token * 2} for the sign itself")
    if not token.startswith("{"):
        return token
    inside = token[1:-1]
    if inside.count("|") == 1:
        return Agreement(*inside.split("|"))
    return Slot(known(inside, SLOTS, "slot"))


def _joined(sentence: str, words: str, given_article: str) -> str:
    """The author of "a {colour} {name}" cannot know that the colour will be orange."""
    if given_article not in ("", "a", "an"):  # so it is not English, and an "a" is some other word
        return sentence + words
    ending = (given_article or article(words))[1:]
    return _LAST_ARTICLE.sub(lambda found: f"{found[1]}{ending} ", sentence) + words


def plain(name: str) -> str:
    """A name, whatever its letter case and spacing."""
    return " ".join(name.lower().replace("_", " ").split())


def known(name: str, names: Collection[str], kind: str) -> str:
    """The one of `names` that a user means."""
    if plain(name) in names:
        return plain(name)
    if len(names) < 20:
        raise SettingError(f"there is no {kind} {name!r}; choose from {', '.join(names)}")
    close = difflib.get_close_matches(plain(name), names, 1, 0.7)
    remedy = f"did you mean {close[0]!r}?" if close else "docs/templates.md lists them"
    raise SettingError(f"there is no {kind} {name!r}; {remedy}")

"""Plurals, articles, numbers and lists."""

import re
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

Words = Annotated[str, Meta(max_length=300)]

_NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_IRREGULAR = {"person": "people", "child": "children", "mouse": "mice", "human": "humans", "goose": "geese"}
_ENDINGS = (  # the first that matches a word
    (r"(sheep|deer|fish|craft)$", r"\1"),
    (r"man$", "men"),
    (r"(kni|wi)fe$", r"\1ves"),
    (r"(l|ea|oa|ar)f$", r"\1ves"),
    (r"([^aeiou])y$", r"\1ies"),
    (r"(s|x|z|ch|sh|ato)$", r"\1es"),
    (r"$", "s"),
)
_HEAD = re.compile(r"(\w+)(?= (?:of|in|on|with) |$)")  # what takes the plural: "pairs of skis", but "teddy bears"
_VOWEL_SOUND = re.compile(
    r"[AEFHILMNORSX](?![a-zA-Z]*[a-z])"  # said letter by letter: an AGV, an X-ray
    r"|8|1[18](?!\d)"
    r"|(?i:hour|honest|heir|(?!eu|ewe|one\b|u\b|uni[^dmn]|u[rst][aeiou]|ups\b|usb|uv|uav)[aeiou])"
)


class Noun(Struct, frozen=True, forbid_unknown_fields=True):
    """What a class is called. `many` and `article` are for where the rules would go wrong."""

    one: Words
    many: Words = ""
    article: Words = ""
    counted: bool = True  # false for "broccoli" and "luggage", which take no article and no number

    def form(self, count: int) -> str:
        return (self.many or plural(self.one)) if self.is_plural(count) else self.one

    def is_plural(self, count: int) -> bool:
        return self.counted and count != 1

    def phrase(self, count: int, colour: str, amount: str) -> str:
        """As "a red bus" or "two red buses". `amount` is the word for a count above one, and may be empty."""
        named = f"{colour} {self.form(count)}".lstrip()
        if not self.counted:
            return named
        if count == 1:
            return f"{self.article if self.article and not colour else article(named)} {named}"
        return f"{amount} {named}".lstrip()


def plural(noun: str) -> str:
    return _HEAD.sub(lambda head: _plural_word(head[0]), noun, count=1)


def _plural_word(word: str) -> str:
    if irregular := _IRREGULAR.get(word.lower()):
        return word[0] + irregular[1:]
    return next(re.sub(ending, new, word) for ending, new in _ENDINGS if re.search(ending, word))


def article(phrase: str) -> str:
    return "an" if _VOWEL_SOUND.match(phrase) else "a"


def number(count: int) -> str:
    """A count above one, as prose has it."""
    return _NUMBERS[count - 2] if count - 2 < len(_NUMBERS) else str(count)


def listing(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))

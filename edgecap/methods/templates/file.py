"""A file of templates as its author writes it. `docs/templates.md` explains each key."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edgecap.errors import SettingError
from edgecap.methods.templates.english import Noun, Words

MOST_BYTES = 64 << 10
MOST_TEMPLATES = 200
_SETS = Path(__file__).parent / "sets"

Names = Words | Annotated[list[Words], Meta(max_length=200)]  # of classes, groups or relations


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """One `[[template]]`."""

    text: Words
    subject: Names | None = None
    relation: Names | None = None
    object: Names | None = None
    without: Names = []
    at_least: Annotated[int, Meta(ge=1, le=100)] = 1
    main: bool = False


class File(Struct, frozen=True, forbid_unknown_fields=True):
    template: Annotated[list[Entry], Meta(min_length=1, max_length=MOST_TEMPLATES)]
    otherwise: Words = "nothing to report"
    threshold: Annotated[float, Meta(ge=0.05, le=1)] = 0.9
    ignore: Names = []
    background: Annotated[float, Meta(ge=0, le=1)] = 0.0
    count_to: Annotated[int, Meta(ge=1, le=100)] = 100
    others: Annotated[int, Meta(ge=1, le=20)] = 3
    coloured: Names = []
    names: dict[Words, Words | Noun] = {}
    groups: dict[Words, Names] = {}
    places: dict[Words, Names] = {}


def shipped_sets() -> list[str]:
    return sorted(path.stem for path in _SETS.glob("*.toml"))


def read_templates(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The tables of a TOML file, given its path or a shipped set's name."""
    path = _SETS / f"{source}.toml" if isinstance(source, str) and source in shipped_sets() else Path(source)
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise SettingError(f"it is over the limit of {MOST_BYTES >> 10} KiB")
        return msgspec.toml.decode(content.decode("utf-8-sig"))
    except FileNotFoundError:
        raise SettingError(f"no such file (the shipped sets are: {', '.join(shipped_sets())})") from None
    except UnicodeError:
        raise SettingError("it is not UTF-8; save it as that") from None
    except RecursionError:
        raise SettingError("it is nested too deeply") from None
    except (OSError, msgspec.DecodeError) as error:
        raise SettingError(getattr(error, "strerror", None) or str(error)) from None

"""Ways to caption without a neural decoder, by the name that an engine gives them."""

from importlib import import_module

from edgecap.errors import EngineError
from edgecap.methods.base import Candidate, Method, Rules

__all__ = ["Candidate", "Method", "Rules", "method_named"]

_METHODS = {"retrieval": "Retrieval", "templates": "Templates"}


def method_named(name: str) -> type[Method]:
    """Each is imported only for an engine that uses it."""
    if name not in _METHODS:
        raise EngineError(f"it captions by {name!r}, which this edgecap does not know; upgrade edgecap")
    method: type[Method] = getattr(import_module(f"{__name__}.{name}"), _METHODS[name])
    return method

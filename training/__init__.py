"""Models, data sets, metrics and the training loop. All but data sets and metrics need the `train` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edgecap.extras import requiring

if TYPE_CHECKING:
    from edgecap.training.distillation import distil
    from edgecap.training.models import create_model, model_from_engine
    from edgecap.training.run import train

__all__ = ["create_model", "distil", "model_from_engine", "train"]

_MODULES = {"train": ".run", "distil": ".distillation"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with requiring("train"):
        return getattr(import_module(_MODULES.get(name, ".models"), __name__), name)

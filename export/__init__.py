"""From a trained model to an engine file. This needs the `train` extra."""

from edgecap.extras import requiring

with requiring("train"):
    from edgecap.export.build import build_engine, export
    from edgecap.export.trace import require_compilable

__all__ = ["build_engine", "export", "require_compilable"]

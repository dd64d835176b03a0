"""What both importers do: take weights by name and shape, and find the file of words."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from edgecap.errors import DataError
from edgecap.export.importers.torch_files import TorchFile
from edgecap.training.models.base import Decoder

Named = dict[str, Tensor]

_log = logging.getLogger(__name__)


class Imported(NamedTuple):
    decoder: Decoder
    encoder: nn.Module | None  # from pixels to regions, with `spec` and `width`
    project: str


class Weights:
    """A model's tensors under that project's names. Each shape is checked before any layer of that size is made."""

    def __init__(self, file: TorchFile, records: Mapping[str, Any]) -> None:
        self._file = file
        self._left = {name: each for name, each in records.items() if not name.endswith("num_batches_tracked")}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int | None) -> Tensor:
        """The tensor in float32. None in `shape` allows any size."""
        if name not in self._left:
            raise DataError(f"it lacks the weight {name!r}, so it is not that project's own model")
        tensor = self._file.tensor(self._left.pop(name), name)
        wanted = [found if size is None else size for size, found in zip(shape, tensor.shape, strict=False)]
        if tensor.dim() != len(shape) or list(tensor.shape) != wanted:
            sizes = ", ".join(str(size or "any") for size in shape)
            raise DataError(f"the weight {name!r} has the shape {list(tensor.shape)}, where [{sizes}] would fit")
        if not (tensor := tensor.float()).isfinite().all():
            raise DataError(f"the weight {name!r} holds NaN or infinity")
        return tensor

    def linear(self, theirs: str, ours: str, outputs: int | None, inputs: int | None) -> Named:
        weight = self.take(f"{theirs}.weight", outputs, inputs)
        return {f"{ours}.weight": weight, f"{ours}.bias": self.take(f"{theirs}.bias", len(weight))}

    def lstm(self, theirs: str, ours: str, inputs: int, hidden: int) -> Named:
        columns = {"weight_ih": [inputs], "weight_hh": [hidden], "bias_ih": [], "bias_hh": []}
        return {f"{ours}.{name}": self.take(f"{theirs}.{name}", 4 * hidden, *rest) for name, rest in columns.items()}

    def attention(self, key: str, query: str, score: str, values: int, hidden: int) -> Named:
        """Three linear layers as our `Attention`. The query's bias joins the key's; a softmax ignores the score's."""
        named = self.linear(key, "attention.key", None, values)
        width = len(named["attention.key.bias"])
        named |= self.linear(query, "attention.query", width, hidden)
        named["attention.key.bias"] = named["attention.key.bias"] + named.pop("attention.query.bias")
        return named | {"attention.score": self.linear(score, "score", 1, width)["score.weight"][0]}

    def batch_norm(self, name: str, width: int, epsilon: float = 1e-5) -> tuple[Tensor, Tensor]:
        """The scale and the shift that it applies in eval mode."""
        weight, bias, mean, variance = (
            self.take(f"{name}.{part}", width) for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = weight * torch.rsqrt(variance + epsilon)
        return scale, bias - mean * scale

    def require_all_taken(self) -> None:
        """A weight without a place means a changed model, whose captions we would get wrong."""
        if self._left:
            raise DataError(f"it has the weight {min(self._left)[:200]!r}, so it is not that project's own model")


def beside(checkpoint: Path, contains: str, suffix: str) -> list[Path]:
    """The files in the checkpoint's folder with such a name, in any letter case."""
    files = (path for path in checkpoint.parent.iterdir() if not path.name.startswith("."))  # macOS leaves "._NAME"
    return sorted(path for path in files if contains in path.stem.lower() and path.suffix.lower() == suffix)


def only(candidates: Sequence[Path], what: str, usual: Path) -> Path:
    if not candidates:
        raise DataError(f"its {what} {str(usual)!r} is missing; name it with --words FILE")
    if len(candidates) > 1:
        names = ", ".join(repr(path.name) for path in candidates[:5])
        raise DataError(f"its {what} could be any of {names}; name one with --words FILE")
    _log.info("taking the words from %s", candidates[0])
    return candidates[0]


def require_same_size(words: int, rows: int, source: str) -> None:
    if words != rows:
        raise DataError(f"{source} gives {words:,} words, special tokens included, but the model has {rows:,}")

"""A pickled `nn.Module` as a list of its layers and weights, without its class."""

from typing import Any, TypeVar

from msgspec import Struct, field

from edgecap.errors import DataError
from edgecap.export.importers.parts import Weights
from edgecap.export.importers.pickles import Record
from edgecap.export.importers.torch_files import TorchFile, checked

MOST_PARTS = 5000  # layers and weights: ResNet-152 has 1,400. A pickle can hold itself, or one layer many times
_LONGEST_NAME = 80  # which bounds the nesting too
_WRAPPERS = ("DataParallel", "DistributedDataParallel")
_T = TypeVar("_T")


class _Parts(Struct):
    parameters: dict[str, Any] = field(name="_parameters")
    buffers: dict[str, Any] = field(name="_buffers")
    modules: dict[str, Any] = field(name="_modules")


class Modules:
    """Layers and `weights` go by their dotted names, which start with `name`."""

    def __init__(self, file: TorchFile, root: Any, name: str) -> None:
        self._layers: dict[str, Record] = {}
        self._children: dict[str, list[str]] = {}
        records: dict[str, Any] = {}
        waiting, seen = [(name, root)], 0
        while waiting:
            name, layer = waiting.pop()
            if not isinstance(layer, Record):
                raise DataError(f"its {name!r} is not a whole module, as that project saves it")
            self._layers[name] = layer
            parts = self.settings(name, _Parts)
            keys = [*parts.parameters, *parts.buffers, *parts.modules]
            seen += len(keys)
            if seen > MOST_PARTS or len(name) + max(map(len, keys), default=0) > _LONGEST_NAME:
                raise DataError(f"its model has over {MOST_PARTS:,} parts, or a name of over {_LONGEST_NAME} letters")
            if any("." in key for key in keys):
                raise DataError(f"a part of {name!r} has a dot in its name")
            if self.kind(name) in _WRAPPERS and "module" in parts.modules:
                waiting.append((name, parts.modules["module"]))
                continue
            records |= {f"{name}.{key}": x for key, x in (parts.parameters | parts.buffers).items() if x is not None}
            children = {f"{name}.{key}": child for key, child in parts.modules.items() if child is not None}
            self._children[name] = list(children)
            waiting += children.items()
        self.weights = Weights(file, records)

    def __contains__(self, name: str) -> bool:
        return name in self._layers

    def kind(self, name: str) -> str:
        """The name of a layer's class, such as "Conv2d"."""
        return self._layer(name).name[-_LONGEST_NAME:].rpartition(".")[2]

    def require(self, name: str, kind: str) -> None:
        if self.kind(name) != kind:
            raise DataError(f"its layer {name!r} is a {self.kind(name)!r}, where that project has a {kind!r}")

    def children(self, name: str) -> list[str]:
        return self._children[name]

    def settings(self, name: str, kind: type[_T]) -> _T:
        """The attributes of a layer that the struct `kind` lists."""
        return checked(self._layer(name).state, kind, f"its layer {name!r} is not supported")

    def _layer(self, name: str) -> Record:
        if name not in self._layers:
            raise DataError(f"it lacks the layer {name!r}, so it is not that project's own model")
        return self._layers[name]

"""A pickled torchvision ResNet, made again layer by layer, since its weights do not show its strides."""

import math
from typing import Annotated, Literal, NamedTuple

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.nn import functional

from edgecap.engine import EncoderSpec
from edgecap.errors import DataError
from edgecap.export.importers.modules import Modules
from edgecap.frames import Preprocessing
from edgecap.limits import MAX_REGIONS

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_LARGEST_MAP = 1 << 23  # numbers: eight times ResNet's largest
_BLOCKS = {"BasicBlock": 2, "Bottleneck": 3}  # their convolutions
_WINDOWS = {"kernel_size": range(1, 8), "stride": range(1, 5), "padding": range(4), "dilation": range(1, 2)}
_Sides = int | list[int]  # one number, or the height's and the width's


class _Window(Struct):
    """The settings of a convolution, or of max pooling."""

    kernel_size: _Sides
    stride: _Sides
    padding: _Sides
    dilation: _Sides
    groups: Annotated[int, Meta(ge=1, le=4096)] = 1
    padding_mode: Literal["zeros"] = "zeros"
    ceil_mode: bool = False


class _Norm(Struct):
    eps: Annotated[float, Meta(gt=0, le=1)]


class _Pooling(Struct):
    output_size: _Sides


class _Map(NamedTuple):
    channels: int
    side: int


class _Residual(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return (self.main(x) + self.shortcut(x)).relu()


class PooledResNet(nn.Module):
    """uint8 [batch, side, side, 3] to [batch, regions, width], from the layers `resnet` and `adaptive_pool`."""

    mean: Tensor
    deviation: Tensor
    pooling: Tensor

    def __init__(self, modules: Modules, side: int) -> None:
        super().__init__()
        if others := set(modules.children("encoder")) - {"encoder.resnet", "encoder.adaptive_pool"}:
            raise DataError(f"it has the layer {min(others)!r}, so it is not that project's own model")
        modules.require("encoder.adaptive_pool", "AdaptiveAvgPool2d")
        pooled = modules.settings("encoder.adaptive_pool", _Pooling).output_size
        grid = _square(pooled, range(1, math.isqrt(MAX_REGIONS) + 1), "output_size", "encoder.adaptive_pool")
        self.trunk, (self.width, cells) = _layer(modules, "encoder.resnet", _Map(3, side))
        modules.weights.require_all_taken()
        if cells > side // 8:
            raise DataError(f"its encoder shrinks {side} pixels only to {cells}, so it is no ResNet")
        # From 8 cells to 14, every second region is the mean of two cells. No two are alike, so none can be dropped.
        pooling = functional.adaptive_avg_pool2d(torch.eye(cells**2).view(-1, cells, cells), grid).flatten(1).T
        self.register_buffer("pooling", pooling.contiguous())  # [regions, cells]
        for name, values in ("mean", _MEAN), ("deviation", _DEVIATION):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        convolutions = [layer for name, layer in self.trunk.named_modules() if "shortcut" not in name]
        depth = 1 + sum(isinstance(layer, nn.Conv2d) for layer in convolutions)  # the classifier counts in the name
        self.spec = EncoderSpec(f"resnet{depth}", Preprocessing(side), grid**2)

    def forward(self, pixels: Tensor) -> Tensor:
        whole = self.trunk((pixels.float().permute(0, 3, 1, 2) - self.mean) / self.deviation)
        return self.pooling @ whole.flatten(2).transpose(1, 2)


def _layer(modules: Modules, name: str, given: _Map) -> tuple[nn.Module, _Map]:
    """The layer, and the size of what it makes of `given`."""
    kind = modules.kind(name)
    if kind == "Sequential":
        return _chain(modules, modules.children(name), given)
    if kind in _BLOCKS:
        return _block(modules, name, given)
    if kind in ("Conv2d", "MaxPool2d"):
        return _window(modules, name, given)
    if kind == "BatchNorm2d":
        epsilon = modules.settings(name, _Norm).eps
        scale, shift = modules.weights.batch_norm(name, given.channels, epsilon)
        norm = nn.BatchNorm2d(given.channels, epsilon)  # which ONNX folds into the convolution before it
        norm.weight.data, norm.bias.data = scale * math.sqrt(1 + epsilon), shift
        return norm, given
    if kind == "ReLU":
        return nn.ReLU(), given
    raise DataError(f"its layer {name!r} is a {kind!r}, and only torchvision's ResNets can be imported")


def _chain(modules: Modules, names: list[str], given: _Map) -> tuple[nn.Module, _Map]:
    chain = nn.Sequential()
    for name in names:
        layer, given = _layer(modules, name, given)
        chain.append(layer)
    return chain, given


def _block(modules: Modules, name: str, given: _Map) -> tuple[nn.Module, _Map]:
    modules.require(f"{name}.relu", "ReLU")
    numbers = range(1, 1 + _BLOCKS[modules.kind(name)])
    names = [f"{name}.{part}" for number in numbers for part in (f"conv{number}", f"bn{number}", "relu")]
    main, made = _chain(modules, names[:-1], given)
    shortcut, kept = _chain(modules, [f"{name}.downsample"] * (f"{name}.downsample" in modules), given)
    if made != kept:
        raise DataError(f"the two paths of its layer {name!r} differ in size")
    return _Residual(main, shortcut), made


def _window(modules: Modules, name: str, given: _Map) -> tuple[nn.Module, _Map]:
    window = modules.settings(name, _Window)
    size, stride, padding, _ = (_square(getattr(window, key), allowed, key, name) for key, allowed in _WINDOWS.items())
    side, groups = (given.side + 2 * padding - size) // stride + 1, window.groups
    if window.ceil_mode or 2 * padding >= size or side < 1 or given.channels % groups:
        raise DataError(f"the padding, groups or ceil_mode of its layer {name!r} are not those of a ResNet")
    if modules.kind(name) == "MaxPool2d":
        return nn.MaxPool2d(size, stride, padding), _Map(given.channels, side)
    weight = modules.weights.take(f"{name}.weight", None, given.channels // groups, size, size)
    if len(weight) % groups or len(weight) * side**2 > _LARGEST_MAP:
        raise DataError(f"its layer {name!r} has more channels than a ResNet, or they do not fit its groups")
    convolution = nn.Conv2d(given.channels, len(weight), size, stride, padding, groups=groups, bias=False)
    convolution.load_state_dict({"weight": weight})
    return convolution, _Map(len(weight), side)


def _square(sides: _Sides, allowed: range, setting: str, name: str) -> int:
    for side in allowed:
        if sides in (side, [side, side]):
            return side
    raise DataError(f"the {setting} of its layer {name!r} must be square, and from {allowed[0]} to {allowed[-1]}")

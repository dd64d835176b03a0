"""A PyTorch decoder to a step program, by running `prepare` and `step` once and recording what they call.

Shapes are real, so a model may use `len(x)` or branch on its settings. What depends on neither the image nor the word
is simply computed, and stored as a constant. A call that has no op is an error only if the logits depend on it.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, get_args

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from edgecap.errors import ProgramError
from edgecap.program import ops
from edgecap.program.ops import FEATURES, WORD, Product, Program, State, Weight
from edgecap.program.passes import lower, prune
from edgecap.program.shapes import shapes_of
from edgecap.training.layers import Attended, Cell, Regions, Squash
from edgecap.training.models.base import Decoder, map_tensors, weights_by_name

_OPERATORS: dict[str, ops.Operator] = {name: name for name in get_args(ops.Operator)}
_REVERSED_OPERATORS: dict[str, ops.Operator] = {"__rsub__": "sub", "__rdiv__": "div", "__rtruediv__": "div"}
_UNCHANGED = {"dropout", "clone", "contiguous", "detach", "float", "to", "type_as"}
_SHAPE_ONLY = {"new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"}
_READS_VALUES = {"__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


def trace(model: Decoder) -> Program:
    """The program of a float32 model that is on the CPU and in eval mode. It holds all of the model's weights."""
    recorder = _Recorder(model)
    features = recorder.bind(torch.ones(1, 3, model.settings.features), FEATURES)
    word = recorder.bind(torch.tensor([model.vocabulary.start]), WORD)
    with torch.no_grad(), recorder.watching(model):
        with recorder:
            first, memory = model.prepare(features)
        state = map_tensors(lambda part: recorder.bind(part.clone()), first)
        inherited = tree_leaves(state)
        with recorder:
            logits, following = model.advance(word, state, memory)
            # A state that is handed on as it is needs an op to copy it.
            following = map_tensors(lambda part: part * 1 if any(part is x for x in inherited) else part, following)
    nests = [[part for part in tree_leaves(nest) if isinstance(part, Tensor)] for nest in (state, first, following)]
    if len(nests[0]) != len(nests[2]):
        raise ProgramError("step must return a state of the same form as prepare's")
    states = tuple(State(*map(recorder.state_name, parts)) for parts in zip(*nests, strict=True))
    program = Program(model.settings.features, tuple(recorder.ops), states, recorder.name(logits), recorder.weights)
    program = prune(program)
    read = {program.logits, *(name for op in program.ops for name in op.inputs)}
    read.update(name for state in program.states for name in (state.first, state.next))
    for name, problem in recorder.unsupported.items():
        if name in read:
            raise ProgramError(problem)
    program = replace(program, weights=program.weights | recorder.own_weights)
    shapes_of(program)
    return program


def require_compilable(model: Decoder) -> None:
    """Raise now the `ProgramError` that export would raise after training. The model is left as it is."""
    lower(trace(copy.deepcopy(model).cpu().float().eval()), project_regions=False)


class _NoOp(Exception):
    """A call cannot be expressed in ops."""


class _Recorder(TorchFunctionMode):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        named = weights_by_name(model)
        self.own_weights = {name: _weight(tensor) for name, tensor in named.items()}
        self.weights = dict(self.own_weights)
        self.ops: list[ops.AnyOp] = []
        self.unsupported: dict[str, str] = {}  # values that no op can give, and why
        self._stored = {tensor: name for name, tensor in named.items()}  # tensors hash by identity
        self._values: dict[Tensor, str] = {}
        self._layers = [type(model).__name__]
        self._kinds = {name: type(layer).__name__ for name, layer in model.named_modules()}
        self._numbers = count()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Keep track of which layer is running, for the names of values and for errors."""
        with ExitStack() as hooks:
            for name, layer in list(model.named_modules())[1:]:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: self._layers.append(name)))
                hooks.enter_context(layer.register_forward_hook(lambda *_: self._layers.__delitem__(-1)))
            yield

    def bind(self, tensor: Tensor, name: str | None = None) -> Tensor:
        self._values[tensor] = name or self._fresh()
        return tensor

    def name(self, value: Tensor | float) -> str:
        """The name of a traced value, or of a constant row."""
        if isinstance(value, Tensor) and value in self._values:
            return self._values[value]
        row = torch.as_tensor(value)
        if row.numel() != (row.shape[-1] if row.dim() else 1):
            raise _NoOp
        return self._store(row if row.dim() == 1 and row.is_floating_point() else row.float().reshape(-1))

    def state_name(self, part: Tensor) -> str:
        try:
            return self.name(part)
        except _NoOp:
            name = self._fresh()
            self.unsupported[name] = f"each part of a state must be [batch, width], not of shape {list(part.shape)}"
            return name

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, func.__name__
        traced = any(isinstance(leaf, Tensor) and leaf in self._values for leaf in tree_leaves((args, kwargs)))
        if traced and call in _READS_VALUES:
            raise ProgramError(f"{self._caller} reads a tensor's value in Python ({call}), so it cannot be compiled")
        result = func(*args, **kwargs)
        if traced and call not in _SHAPE_ONLY:
            problem = self._problem(call, tree_leaves((args, kwargs)))
            try:
                names = self._record(call, result, args, kwargs)
            except (_NoOp, TypeError):  # TypeError: arguments that the op does not have
                names = []
            written = args[:1] if call == "__setitem__" else tree_leaves(result)
            for index, tensor in enumerate(leaf for leaf in written if isinstance(leaf, Tensor)):
                self.bind(tensor, names[index] if index < len(names) else None)
                if index >= len(names):
                    self.unsupported[self._values[tensor]] = problem
        return result

    @property
    def _caller(self) -> str:
        name = self._layers[-1]
        return name if len(self._layers) == 1 else f"the {self._kinds[name]} layer {name}"

    def _problem(self, call: str, arguments: list[Any]) -> str:
        """What to say if `call` has no op. A model that only slices what a layer gave hears about that layer."""
        names = [self._values.get(leaf, "") for leaf in arguments if isinstance(leaf, Tensor)]
        earlier = [self.unsupported[name] for name in names if name in self.unsupported]
        if earlier and len(self._layers) == 1:
            return earlier[0]
        return f"{self._caller} calls {call}, which a step program has no op for in this form"

    def _record(self, call: str, result: Any, args: Any, kwargs: dict[str, Any]) -> list[str]:
        """Add the ops of one call. Returns the names of its results."""
        plain = call.removesuffix("_")  # after an op in place, the tensor simply has a new name
        if call in _UNCHANGED and args[0].is_floating_point() == result.is_floating_point():
            return [self.name(args[0])]
        if plain in get_args(ops.Function) and plain != "arctan":  # PyTorch's arctan is not scaled as ours is
            return self._emit(ops.Map, [self.name(args[0])], function=plain)
        if (plain in _OPERATORS or call in _REVERSED_OPERATORS) and not kwargs:
            operands = [self.name(operand) for operand in (args if plain in _OPERATORS else args[::-1])]
            return self._emit(ops.Arithmetic, operands, operator=_OPERATORS.get(plain) or _REVERSED_OPERATORS[call])
        handler = getattr(self, f"_on_{call}", None)
        if handler is None:
            raise _NoOp
        return handler(*args, **kwargs)

    def _on_neg(self, x: Tensor) -> list[str]:
        return self._emit(ops.Arithmetic, [self.name(x), self.name(-1.0)], operator="mul")

    def _on_scaled_arctan(self, x: Tensor) -> list[str]:
        return self._emit(ops.Map, [self.name(x)], function="arctan")

    def _on_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[str]:
        product = Product(self._store(weight), None if bias is None else self._store(bias))
        return self._emit(ops.Linear, [self.name(input)], products=(product,))

    def _on_embedding(self, input: Tensor, weight: Tensor, max_norm: float | None = None, **_: Any) -> list[str]:
        if self._values.get(input) != WORD or max_norm is not None:
            raise _NoOp
        return self._emit(ops.Embed, [WORD], table=self._store(weight))

    def _on_cat(self, tensors: list[Tensor], dim: int = 0) -> list[str]:
        if dim not in (-1, tensors[0].dim() - 1):
            raise _NoOp
        return self._emit(ops.Concat, [self.name(part) for part in tensors])

    def _on_batch_norm(
        self, x: Tensor, mean: Tensor, variance: Tensor, *, weight: Tensor | None, bias: Tensor | None, **rest: Any
    ) -> list[str]:
        if x.dim() != 2 or rest["training"]:
            raise _NoOp
        scale = (variance + rest["eps"]).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        scaled = self._emit(ops.Arithmetic, [self.name(x), self.name(scale)], operator="mul")
        return self._emit(ops.Arithmetic, [*scaled, self.name(shift)], operator="add")

    def _on_mean_over_regions(self, regions: Tensor, mask: Tensor | None) -> list[str]:
        return self._emit(ops.Mean, [self.name(regions)])

    def _on_select_rows(self, scores: Tensor, groups: Tensor, table: Tensor) -> list[str]:
        return self._emit(ops.Select, [self.name(scores)], groups=self._store(groups), table=self._store(table))

    def _on_update_lstm(self, gates: Tensor, cell: Tensor, activation: Squash) -> list[str]:
        return self._emit(ops.Lstm, [self.name(gates), self.name(cell)], 2, activation=activation)

    def _on_lstm_cell(
        self, x: Tensor, state: Cell, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> list[str]:
        """PyTorch's own `LSTMCell`."""
        products = self._on_linear(x, w_ih, b_ih) + self._on_linear(state[0], w_hh, b_hh)
        gates = self._emit(ops.Arithmetic, products, operator="add")
        return self._emit(ops.Lstm, [*gates, self.name(state[1])], 2, activation="tanh")

    def _on_attend(
        self, query: Tensor, regions: Regions, weight: Tensor, sharpness: Tensor | None, activation: str, hard: bool
    ) -> list[str]:
        inputs = [self.name(x) for x in (regions.keys, regions.values, query, sharpness) if x is not None]
        outputs = Attended._fields.index("weights")
        return self._emit(ops.Attend, inputs, outputs, weight=self._store(weight), activation=activation, hard=hard)

    def _emit(self, kind: Callable[..., ops.AnyOp], inputs: list[str], outputs: int = 1, **fields: Any) -> list[str]:
        names = [self._fresh() for _ in range(outputs)]
        self.ops.append(kind(tuple(inputs), tuple(names), **fields))
        return names

    def _store(self, tensor: Tensor) -> str:
        """The name of a weight: its own in PyTorch, or a new one if the model derived it."""
        if tensor in self._values:
            raise _NoOp
        if tensor not in self._stored:
            self._stored[tensor] = self._fresh()
            self.weights[self._stored[tensor]] = _weight(tensor)
        return self._stored[tensor]

    def _fresh(self) -> str:
        return f"{self._layers[-1]}:{next(self._numbers)}"


def _weight(tensor: Tensor) -> Weight:
    return Weight(tensor.detach().numpy().astype(np.float32 if tensor.is_floating_point() else np.int32))

"""The shape of every value of a program. Finding them proves the program safe to hand to native code."""

from typing import Literal, NamedTuple

import numpy as np

from edgecap.errors import ProgramError
from edgecap.limits import MAX_BEAM, MAX_OPS, MAX_REGIONS, MAX_WORKING_FLOATS
from edgecap.program.ops import (
    FEATURES,
    WORD,
    AnyOp,
    Arithmetic,
    Attend,
    Concat,
    Embed,
    Linear,
    Lstm,
    Map,
    Mean,
    Program,
    Select,
    Stage,
    Weight,
)

Rows = int | Literal["regions", "beams"]  # a number is 1 for the image or a constant, or the rows of a `Select`


class Shape(NamedTuple):
    rows: Rows
    width: int

    @property
    def most_rows(self) -> int:
        return self.rows if isinstance(self.rows, int) else {"regions": MAX_REGIONS, "beams": MAX_BEAM}[self.rows]


def shapes_of(program: Program) -> dict[str, Shape]:
    """The shape of each value, constants included. Raises `ProgramError` if anything does not fit."""
    _require(len(program.ops) + len(program.states) <= MAX_OPS, f"the program has over {MAX_OPS} ops")
    _require(sum(len(op.outputs) for op in program.ops) <= 2 * MAX_OPS, f"the program has over {2 * MAX_OPS} values")
    _require(program.features > 0, "the features have no width")
    shapes = {FEATURES: Shape("regions", program.features)}
    states = {state.name: state for state in program.states}
    _require(len(states) == len(program.states), "two states share a name")
    _require(not {FEATURES, WORD} & {*states, *program.weights}, "a reserved name is in use")
    _require(not states.keys() & program.weights.keys(), "a state has the name of a weight")

    def written(name: str) -> Shape:
        if name not in shapes:
            _require(name in program.weights, f"value {name!r} is read before it is written")
            shapes[name] = Shape(1, _weight(program, name, 1).values.size)
        return shapes[name]

    def shape(name: str) -> Shape:  # not recursive: that is a cycle, which would keep the weights until a collection
        if name in states and name not in shapes:
            _require(states[name].first not in states, f"state {name!r} starts from a state")
            first = written(states[name].first)
            _require(first.rows == 1, f"state {name!r} must start as one vector for the image")
            shapes[name] = Shape("beams", first.width)
        return written(name)

    for op in program.ops:
        try:
            inputs = [] if isinstance(op, Embed) else [shape(name) for name in op.inputs]
            outputs = _output_shapes(op, inputs, program)
            _require(0 < len(outputs) == len(op.outputs), "it has the wrong number of outputs")
            for name, output in zip(op.outputs, outputs, strict=True):
                taken = name == WORD or name in shapes or name in states or name in program.weights
                _require(not taken, f"{name!r} is written twice")
                shapes[name] = output
        except ProgramError as error:
            raise ProgramError(f"{type(op).__name__} op for {', '.join(map(repr, op.outputs))}: {error}") from None

    stepped = {name for op in program.step for name in op.outputs}
    for state in program.states:
        _require(state.next in stepped, f"state {state.name!r} is not updated by the step")
        _require(shape(state.name) == shapes[state.next], f"state {state.name!r} changes its width")
    _require(program.logits in stepped, "the logits must depend on both the image or state and the word")
    for op in program.ops:
        if isinstance(op, Embed):
            words = len(program.weights[op.table].values)
            _require(words == shapes[program.logits].width, f"{op.table!r} and the logits differ in their words")
        if isinstance(op, Attend):
            _require(program.stages[op.outputs[0]] is Stage.STEP, "attention must be part of the step")
    floats = sum(value.most_rows * value.width for value in shapes.values())
    _require(floats <= MAX_WORKING_FLOATS, f"the program needs over {MAX_WORKING_FLOATS * 4 >> 20} MiB of values")
    return shapes


def _output_shapes(op: AnyOp, inputs: list[Shape], program: Program) -> list[Shape]:
    match op, inputs:
        case Linear(products=products), [x]:
            outputs = []
            for product in products:
                height, width = _weight(program, product.weight, 2).values.shape
                _require(width == x.width, f"{product.weight!r} takes {width} inputs, not {x.width}")
                if product.bias is not None:
                    _require(_weight(program, product.bias, 1).values.size == height, "the bias does not fit")
                outputs.append(Shape(x.rows, height))
            return outputs
        case Embed(table=table), [] if op.inputs == (WORD,):
            return [Shape("beams", _weight(program, table, 2).values.shape[1])]
        case Select(groups=name, table=table), [Shape(1, choices)]:
            words, width = _weight(program, table, 2).values.shape
            _require(name in program.weights, f"weight {name!r} is missing")
            groups = program.weights[name].values
            _require(groups.dtype == np.int32 and groups.ndim == 2, f"{name!r} is not a matrix of int32")
            _require(len(groups) == choices and 0 < groups.shape[1] <= MAX_REGIONS, f"{name!r} has the wrong shape")
            _require(0 <= groups.min() <= groups.max() < words, f"{name!r} points outside the table")
            return [Shape(groups.shape[1], width)]
        case Lstm(), [gates, cell]:
            _require(gates.width == 4 * cell.width, "the gates are not four times as wide as the cell")
            _require(_common_rows(inputs) in (1, "beams"), "an LSTM cannot run on regions")
            return [Shape(_common_rows(inputs), cell.width)] * 2
        case Attend(weight=weight), [keys, values, query, *sharpness] if len(sharpness) <= 1:
            _require(keys.rows == values.rows != "beams", "keys and values must be the same regions")
            _require(_common_rows([query, *sharpness]) == "beams", "the query must depend on the beam")
            _require(keys.width == query.width == _weight(program, weight, 1).values.size, "the widths differ")
            _require(all(value.width == 1 for value in sharpness), "the sharpness must be one number for each beam")
            return [Shape("beams", values.width), Shape("beams", 1)]
        case Map(), [x]:
            return [x]
        case Arithmetic(), [a, b]:
            _require(a.width == b.width or 1 in (a.width, b.width), f"widths {a.width} and {b.width} do not match")
            return [Shape(_common_rows(inputs), max(a.width, b.width))]
        case Mean(), [x] if x.rows != "beams":
            return [Shape(1, x.width)]
        case Concat(), [_, *_]:
            return [Shape(_common_rows(inputs), sum(part.width for part in inputs))]
    raise ProgramError("it has the wrong inputs")


def _common_rows(shapes: list[Shape]) -> Rows:
    rows = {shape.rows for shape in shapes} - {1}
    _require(len(rows) <= 1, "only attention can bring regions and beams together")
    return rows.pop() if rows else 1


def _weight(program: Program, name: str, dimensions: int) -> Weight:
    _require(name in program.weights, f"weight {name!r} is missing")
    weight = program.weights[name]
    values, scale = weight.values, weight.scale
    _require(values.ndim == dimensions and values.size > 0, f"weight {name!r} has the shape {values.shape}")
    if scale is None:
        fits = values.dtype == np.float32 or (values.dtype == np.float16 and dimensions == 2)
    else:
        fits = (values.dtype, scale.dtype, scale.shape) == (np.int8, np.float32, (len(values),)) and dimensions == 2
    _require(fits, f"weight {name!r} has the wrong type or scale")
    return weight


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ProgramError(problem)

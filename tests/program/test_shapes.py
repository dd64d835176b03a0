import numpy as np
import pytest
from msgspec.structs import replace

from edgecap.errors import ProgramError
from edgecap.program.ops import (
    Arithmetic,
    Attend,
    Embed,
    Linear,
    Lstm,
    Map,
    Mean,
    Product,
    Program,
    Select,
    State,
    Weight,
)
from edgecap.program.shapes import Shape, shapes_of


def ones(*shape, dtype=np.float32):
    return Weight(np.ones(shape, dtype))


WEIGHTS = {"embed": ones(7, 4), "out": ones(7, 4), "row": ones(4), "groups": ones(4, 3, dtype=np.int32)}
OPS = (
    Mean(("features",), ("mean",)),
    Embed(("word",), ("x",), "embed"),
    Arithmetic(("x", "h"), ("next",), "add"),
    Linear(("next",), ("logits",), (Product("out"),)),
)
PROGRAM = Program(4, OPS, (State("h", "mean", "next"),), "logits", WEIGHTS)


def with_op(op, **weights):
    return replace(PROGRAM, ops=(*OPS, op), weights=WEIGHTS | weights)


def test_rows_follow_from_what_a_value_reads():
    shapes = shapes_of(with_op(Select(("mean",), ("topic",), "groups", "embed")))
    assert [shapes[name] for name in ("features", "mean", "topic", "logits")] == [
        Shape("regions", 4),
        Shape(1, 4),
        Shape(3, 4),
        Shape("beams", 7),
    ]


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (with_op(Map(("nothing",), ("y",), "tanh")), "read before it is written"),
        (with_op(Map(("word",), ("y",), "tanh")), "read before it is written"),
        (with_op(Map(("x",), ("next",), "tanh")), "written twice"),
        (with_op(Map(("x", "x"), ("y",), "tanh")), "wrong inputs"),
        (with_op(Map(("x",), (), "tanh")), "number of outputs"),
        (with_op(Arithmetic(("x", "logits"), ("y",), "mul")), "widths 4 and 7"),
        (with_op(Arithmetic(("x", "features"), ("y",), "mul")), "only attention"),
        (with_op(Linear(("logits",), ("y",), (Product("out"),))), "takes 4 inputs, not 7"),
        (with_op(Linear(("x",), ("y",), (Product("out", "row"),))), "bias"),
        (with_op(Linear(("x",), ("y",), (Product("w"),)), w=ones(2, 4, dtype=np.int8)), "type or scale"),
        (with_op(Lstm(("x", "h"), ("a", "b"))), "four times"),
        (with_op(Mean(("x",), ("y",))), "wrong inputs"),
        (with_op(Embed(("word",), ("y",), "short"), short=ones(6, 4)), "differ in their words"),
        (with_op(Select(("mean",), ("y",), "far", "embed"), far=Weight(np.full((4, 3), 7, np.int32))), "outside"),
        (with_op(Attend(("features", "mean", "h"), ("a", "b"), "row")), "same regions"),
        (with_op(Attend(("features", "features", "h", "x"), ("a", "b"), "row")), "sharpness"),
        (replace(PROGRAM, states=(State("h", "features", "next"),)), "one vector"),
        (replace(PROGRAM, states=(State("h", "h", "next"),)), "starts from a state"),
        (replace(PROGRAM, states=(State("h", "mean", "logits"),)), "changes its width"),
        (replace(PROGRAM, states=(State("h", "mean", "x"),)), "not updated"),
        (replace(PROGRAM, logits="x"), "logits"),
        (replace(PROGRAM, ops=OPS * 200), "over 512 ops"),
        (with_op(Linear(("x",), tuple(map(str, range(2000))), (Product("out"),) * 2000)), "over 1024 values"),
    ],
)
def test_an_unsafe_program_is_refused_with_its_cause(program, cause):
    with pytest.raises(ProgramError, match=cause):
        shapes_of(program)

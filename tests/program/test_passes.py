import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from edgecap.errors import ProgramError
from edgecap.export.trace import trace
from edgecap.program import interpreter, passes
from edgecap.program.ops import Attend, Concat, Linear, Map, Stage, Weight
from edgecap.program.shapes import shapes_of
from support.models import VARIANTS, random_features, sharp_model

PASSES = [
    passes.prune,
    passes.split_products,
    passes.group_sums,
    passes.share_repeats,
    passes.push_products_into_regions,
    passes.carry_products,
    passes.fold_constants,
    passes.merge_products,
]


def scores(program):
    return interpreter.force(program, random_features(7, program.features), 1, [5, 9, 9, 30, 2])


def matrices(program, ops):
    return sorted(product.weight for op in ops if isinstance(op, Linear) for product in op.products)


def lowered(variant, project_regions=True):
    return passes.lower(trace(sharp_model(variant)), project_regions=project_regions)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_pass_alone_keeps_the_meaning(variant):
    program = trace(sharp_model(variant))
    for rewrite in PASSES:
        shapes_of(rewrite(program))
        np.testing.assert_allclose(scores(rewrite(program)), scores(program), atol=1e-4, err_msg=rewrite.__name__)


@given(st.sampled_from(list(VARIANTS)), st.lists(st.sampled_from(PASSES), max_size=8))
def test_passes_in_any_order_keep_the_meaning(variant, rewrites):
    program = rewritten = trace(sharp_model(variant))
    for rewrite in rewrites:
        rewritten = rewrite(rewritten)
    shapes_of(rewritten)
    np.testing.assert_allclose(scores(rewritten), scores(program), atol=1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_lowered_step_reads_each_vector_in_one_product_as_soon_as_it_is_made(variant):
    program = lowered(variant)
    read = [op.inputs[0] for op in program.step if isinstance(op, Linear)]
    assert len(read) == len(set(read))
    assert not {state.name for state in program.states} & set(read)
    assert not any(isinstance(op, Concat) for op in program.ops)
    assert all(program.stages[op.outputs[0]] is not Stage.CONSTANT for op in program.ops)


def test_the_images_and_the_words_share_of_a_product_leave_the_step():
    program = lowered("updown")
    assert "visual.weight_ih[0:20]" in matrices(program, program.prepare)
    assert matrices(program, program.table) == ["visual.weight_ih[20:40]"]
    assert len(program.table_values) == 1
    assert sum(isinstance(op, Linear) for op in program.step) == 2


@pytest.mark.parametrize("project_regions", [True, False])
def test_the_contexts_product_moves_to_the_regions_on_request(project_regions):
    program = lowered("updown", project_regions)
    assert ("language.weight_ih[0:20]" in matrices(program, program.prepare)) == project_regions


def test_a_gate_on_each_channel_keeps_the_product_after_attention():
    program = lowered("sat")
    (attend,) = (op for op in program.step if isinstance(op, Attend))
    assert attend.inputs[1] == "features"


def test_passes_that_share_an_input_take_its_product_once():
    program = lowered("ifmtd-h")
    assert matrices(program, program.step).count("language.weight_ih[20:40]") == 1
    assert matrices(program, program.step).count("language.weight_hh") == 2


def test_concatenations_that_double_again_and_again_are_refused_at_once():
    program = trace(sharp_model("nic"))
    doubling = [Concat((f"x{n}", f"x{n}"), (f"x{n + 1}",)) for n in range(23)]
    ops = (*program.ops, *doubling, Map(("x23",), ("y",), "tanh"))
    program = replace(program, ops=ops, weights=program.weights | {"x0": Weight(np.ones(1, np.float32))})
    assert shapes_of(program)["y"].width == 2**23
    with pytest.raises(ProgramError, match="concatenations need over"):
        passes.lower(program, project_regions=False)

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import edgecap
from edgecap.engine import load_engine
from edgecap.errors import EngineError, ProgramError, SettingError
from edgecap.export import build_engine, export
from edgecap.program import interpreter
from edgecap.search import Search
from edgecap.training import create_model, model_from_engine
from edgecap.training.models.base import Decoder, Settings
from edgecap.training.models.nic import Nic
from edgecap.vocabulary import Vocabulary
from support.models import VARIANTS, random_features, sharp_model
from support.parity import replay


def nic_with(change, **layers):
    """`nic`, with `change(model, hidden, word)` applied to what its step returns."""

    class Changed(Nic):
        def step(self, word, state, memory):
            hidden, state = super().step(word, state, memory)
            return change(self, hidden, word), state

    torch.manual_seed(0)
    model = Changed(Vocabulary.of("abcdef"), Settings(features=24, hidden=8))
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval()


def test_a_fresh_model_exports_and_decodes(tmp_path):
    model = create_model("updown", words=["a", "cat", "sits"], features=16, hidden=8)
    export(model, tmp_path / "model.edgecap", precision="int8")
    caption = edgecap.Captioner(tmp_path / "model.edgecap", min_words=3).decode(random_features(4, 16))
    assert len(caption.split()) >= 3 and set(caption.split()) <= {"a", "cat", "sits"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_pytorch_decoder_is_rebuilt_whole_from_its_engine(variant, tmp_path):
    model = sharp_model(variant)
    export(model, tmp_path / "model", "fp32")
    rebuilt = model_from_engine(tmp_path / "model")
    assert (type(rebuilt), rebuilt.settings, rebuilt.vocabulary) == (type(model), model.settings, model.vocabulary)
    torch.testing.assert_close(rebuilt.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("precision", "dtype", "error"), [("fp16", np.float16, 2**-11), ("int8", np.int8, 3 / 127)])
def test_matrices_are_stored_in_the_precision_asked_for(precision, dtype, error):
    model = sharp_model(tied=True)
    engine = build_engine(model, precision)
    assert engine.program.weights["embed.weight"].values.dtype == dtype
    assert "output.weight" not in engine.program.weights
    rebuilt = model_from_engine(engine)
    assert rebuilt.output.weight is rebuilt.embed.weight
    assert ((rebuilt.embed.weight - model.embed.weight).abs().amax(1) <= error * model.embed.weight.abs().amax(1)).all()


def test_passing_errors_on_keeps_int8_closer_to_pytorch_than_plain_rounding(monkeypatch):
    model, words = sharp_model(words=200, features=64, hidden=48), [7, 90, 12, 12, 150, 33, 2]

    def scores(precision):
        program = build_engine(model, precision).program
        return np.array([interpreter.force(program, random_features(20, 64, seed), 1, words) for seed in range(10)])

    exact, ours = scores("fp32"), scores("int8")
    monkeypatch.setattr("edgecap.export.precision._pass_errors_on", lambda *_: None)
    assert np.abs(ours - exact).mean() < np.abs(scores("int8") - exact).mean()


def test_a_model_in_train_mode_gives_the_same_engine_and_is_left_as_it_was():
    model = sharp_model("itlstm")
    expected, before = build_engine(model, "int8").checksum, {k: v.clone() for k, v in model.state_dict().items()}
    assert build_engine(model.train(), "int8").checksum == expected
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_file_at_the_path_is_kept_unless_forced(tmp_path):
    (path := tmp_path / "model.edgecap").write_text("precious")
    with pytest.raises(EngineError, match="--force"):
        export(sharp_model(), path)
    assert path.read_text() == "precious"
    export(sharp_model(), path, force=True)
    assert load_engine(path).architecture == "updown"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("value", "precision"), [(float("nan"), "fp32"), (float("nan"), "int8"), (1e6, "fp16")])
def test_a_weight_that_is_not_finite_is_named(value, precision):
    model = sharp_model()
    model.language.weight_hh.data[0, 0] = value
    with pytest.raises(edgecap.EdgecapError, match=r"language\.weight_hh"):
        build_engine(model, precision)


def test_an_unknown_precision_is_refused():
    with pytest.raises(SettingError, match="fp32, fp16, int8"):
        build_engine(sharp_model(), "int4")


@pytest.mark.parametrize(
    "change",
    [
        lambda _, h, __: 1 - h / 2 + (-h).exp() * 3 - 1 / (2 + h),
        lambda _, h, __: torch.sigmoid(h.clone().mul_(4)) * nn.functional.softsign(h),
        lambda model, h, _: model.wide(torch.cat([h, torch.cat([h.relu(), h], -1)], 1).tanh() * 2),
        lambda model, h, word: h + model.embed(word) * torch.arange(8.0) if len(h) else None,
    ],
)
def test_ordinary_pytorch_arithmetic_compiles(change):
    model = nic_with(change, wide=nn.Linear(24, 8))
    engine, features, search = build_engine(model, "fp32"), random_features(2, 24), Search.of(model.vocabulary)
    assert max(replay(model, features, search, interpreter.decode(engine.program, features, search))) < 1e-4
    assert edgecap.Captioner(engine, backend="cpu").decode(features).score < 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model, h, _: model.norm(h), "norm calls layer_norm"),
        (lambda _, h, __: h.flip(1), "Changed calls flip"),
        (lambda _, h, __: torch.add(h, h, alpha=2), "calls add"),
        (lambda _, h, __: h if h.sum() > 0 else -h, "reads a tensor's value"),
        (lambda _, h, word: h * word[:, None], "calls __getitem__"),
    ],
)
def test_what_cannot_be_compiled_is_named(change, cause):
    with pytest.raises(ProgramError, match=cause):
        build_engine(nic_with(change, norm=nn.LayerNorm(8)), "fp32")


def test_an_engine_of_a_changed_model_is_not_rebuilt_as_the_plain_one():
    with pytest.raises(EngineError, match="another model"):
        model_from_engine(build_engine(nic_with(lambda _, h, __: h * 30), "fp32"))


def test_a_decoder_without_a_name_is_refused():
    with pytest.raises(SettingError, match="`architecture`"):
        build_engine(Decoder(Vocabulary.of("abc"), Settings(features=4, hidden=4)), "fp32")


def test_a_state_of_three_axes_is_an_error_only_if_the_logits_read_it():
    class Keeping(Nic):
        read = False

        def prepare(self, features, mask=None):
            return (super().prepare(features)[0], features.new_zeros(len(features), 2, 8)), None

        def step(self, word, state, memory):
            hidden, cell = super().step(word, state[0], memory)
            return hidden + state[1].sum(1) if self.read else hidden, (cell, state[1] + 1)

    model = Keeping(Vocabulary.of("abc"), Settings(features=4, hidden=8))
    assert len(build_engine(model, "fp32").program.states) == 2
    model.read = True
    with pytest.raises(ProgramError, match="calls sum"):
        build_engine(model, "fp32")


def test_a_change_that_tracing_cannot_see_is_caught():
    calls = iter(range(1, 10**6))
    with pytest.raises(ProgramError, match="disagree"):
        build_engine(nic_with(lambda _, h, __: h * next(calls)), "fp32")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_pytorchs_lstm_cell_in_train_mode_on_any_device_gives_the_engine_of_the_cpu_in_eval_mode(device):
    model = nic_with(lambda model, h, _: model.dropout(model.cell(h, (h, 2 * h))[0]) * 20, cell=nn.LSTMCell(8, 8))
    engine, features, search = build_engine(model, "fp32"), random_features(2, 24), Search.of(model.vocabulary)
    assert max(replay(model, features, search, interpreter.decode(engine.program, features, search))) < 1e-4
    assert build_engine(model.to(device).train(), "fp32").checksum == engine.checksum
    assert model.training and model.cell.weight_ih.device.type == device


def test_the_layer_is_named_rather_than_the_slice_of_what_it_gave():
    with pytest.raises(ProgramError, match="the GRU layer more calls"):
        build_engine(nic_with(lambda model, h, _: model.more(h[None])[0][0], more=nn.GRU(8, 8)), "fp32")


def test_settings_far_larger_than_an_engines_weights_are_refused_before_they_are_allocated():
    engine = build_engine(sharp_model("vass"), "fp32")
    huge = {"hidden": 16384, "embedding": 16384, "features": 16384}  # some 40 GB
    with pytest.raises(EngineError, match="do not fit"):
        model_from_engine(replace(engine, settings=engine.settings | huge))

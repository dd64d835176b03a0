"""The engines in the package."""

import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageFilter
from skimage import data

from edgecap import Captioner
from edgecap.engine import embedded_engines, engine_path, load_engine
from edgecap.errors import EngineError
from edgecap.training.config import Distillation, make_config, make_table, read_settings
from support.tools import need


def test_together_they_stay_small():
    assert sum(engine_path(name).stat().st_size for name in embedded_engines()) < 35_000_000


@pytest.mark.parametrize("name", ["nano", "base"])
def test_an_engine_is_what_its_recipe_says_and_carries_its_terms(name, pytestconfig):
    engine, recipe = load_engine(name), make_config(read_settings(pytestconfig.rootpath / f"recipes/{name}.toml"))
    assert (engine.architecture, engine.card.data) == (recipe.architecture, recipe.card.data)
    assert recipe.model.items() <= engine.settings.items()
    assert "non-commercial" in engine.card.terms
    assert engine.calibration(-4) > engine.calibration(-12) + 0.1


def test_the_recipes_share_their_teachers_features(pytestconfig):
    base, student = (read_settings(pytestconfig.rootpath / f"recipes/{name}.toml") for name in ("base", "nano-encoder"))
    assert make_table(Distillation, student).teacher == make_config(base).encoder


def test_nano_says_by_default_that_it_cannot_see():
    photo = Image.fromarray(data.coffee())
    noise = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    spoilt = [noise // 64, noise | 255, noise, photo.filter(ImageFilter.GaussianBlur(10))]
    *unclear, clear = Captioner().caption_batch([*spoilt, photo])
    assert [caption.unclear for caption in unclear] == ["dark", "blank", "noisy", "blurred"]
    assert {(caption, caption.confidence) for caption in unclear} == {("the view is unclear", 0)}
    assert clear.unclear is None
    assert 0.3 < clear.confidence < 1


def test_base_captions_without_torch_and_without_a_network_once_it_has_its_weights(pytestconfig):
    try:
        load_engine("base").encoder.missing_weights()
    except EngineError as error:
        need(False, f"SigLIP's weights ({error})")
    program = """if True:
        import socket, sys
        sys.modules["torch"] = sys.modules["onnx"] = socket.socket.connect = None
        from edgecap.cli import main
        sys.exit(main(["caption", "docs/cat.jpg", "--engine", "base", "--backend", "cpu"]))"""
    said = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath, text=True)
    assert re.search(r"\bcat\b", said)

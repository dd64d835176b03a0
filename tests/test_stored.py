"""What users stored with a release opens in every later one. The files in `stored/` are never made again."""

from pathlib import Path

import numpy as np
import pytest

from edgecap import Captioner
from edgecap.caption import Calibration
from edgecap.engine import load_any_engine, load_engine
from edgecap.export import build_engine
from edgecap.methods import Rules
from edgecap.training import model_from_engine
from support.training import COLOURS

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.edgecap")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_stored_engine_passes_its_check_and_rebuilds_its_decoder(path):
    with Captioner(path, backend="cpu") as stored:
        rebuilt = Captioner(build_engine(model_from_engine(path), "fp32"), backend="cpu")
        features = stored.engine.check.features
        assert stored.decode(features).score == pytest.approx(rebuilt.decode(features).score, abs=0.05)


@pytest.mark.parametrize("run", sorted(STORED.glob("*/run")), ids=lambda run: run.parent.name)
def test_a_stored_run_still_exports_what_it_learned(run):
    captioner = Captioner(build_engine(run, "fp32"), backend="cpu")
    for number, colour in enumerate(COLOURS):
        assert colour in captioner.decode(3 * np.eye(8)[[number] * 10]).split()


def test_format_2_keeps_what_it_added():
    engine = load_engine(STORED / "format-2/updown.edgecap")
    assert (engine.unclear, engine.calibration) == ("nothing to see", Calibration(0.2, 1.5))
    gallery = Captioner(STORED / "format-2/methods/retrieval.edgecap", backend="cpu")
    for colour, pixel in COLOURS.items():
        assert colour in gallery.caption(np.full((40, 56, 3), pixel, np.uint8)).split()
    templates = load_any_engine(STORED / "format-2/methods/templates.edgecap")
    assert templates.encoder.spec.hub.repository == "facebook/detr-resnet-50"
    nothing = np.zeros((templates.encoder.spec.regions, templates.width), np.float32)
    assert "no one" in templates.method.describe(nothing, None, Rules())[0].sentence

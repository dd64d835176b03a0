import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DetrConfig, DetrForObjectDetection

from edgecap import Captioner, EdgecapError
from edgecap.backends.onnx_encoder import OnnxEncoder
from edgecap.engine import check_picture, load_any_engine
from edgecap.export.encoder import export_encoder
from edgecap.methods.templates.classes import CLASSES
from edgecap.methods.templates.detections import PROBABILITIES, boxes_of
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders import create_encoder
from support.tools import need

SIDE = 80  # not a multiple of the stride
CONFIG = EncoderConfig(name=f"tests/tiny-detr@{'0' * 40}", side=SIDE)
PIXELS = np.stack([check_picture(SIDE), check_picture(SIDE)[::-1, :, ::-1]])


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """transformers' own DETR, and the folder that it is saved in."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 24}
    config = DetrConfig(backbone="resnet18", use_pretrained_backbone=False, num_queries=5, num_labels=3, **sizes)
    model = DetrForObjectDetection(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():  # fresh attention is flat, and would hide wrong positions
        if "running_var" in name or weight.ndim == 1:
            weight.add_(0.1 * torch.rand_like(weight))
        else:
            weight.normal_(0, weight[0].numel() ** -0.5 * (2 if weight.ndim == 2 else 1))
    folder = tmp_path_factory.mktemp("detr")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def encoder(published, monkeypatch):
    monkeypatch.setenv("EDGECAP_WEIGHTS", str(published[1]))
    return create_encoder(CONFIG)


def test_regions_are_what_transformers_computes(published, encoder):
    pixels = torch.from_numpy(PIXELS)
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    theirs = published[0](((pixels / 255 - mean) / deviation).permute(0, 3, 1, 2))
    boxes, probabilities, hidden = encoder(pixels).split([4, 4, 32], 2)
    centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    assert (encoder.width, encoder.spec.regions) == (40, 5)
    torch.testing.assert_close(hidden, theirs.last_hidden_state, atol=2e-3, rtol=0)
    torch.testing.assert_close(probabilities, theirs.logits.softmax(2), atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.cat([centres, sizes], 2), theirs.pred_boxes, atol=1e-3, rtol=0)
    assert (hidden[0] - hidden[1]).abs().max() > 0.05


def test_it_runs_in_bfloat16_as_the_feature_cache_runs_it(encoder):
    expected = encoder(torch.from_numpy(PIXELS))
    quick = encoder.bfloat16()(torch.from_numpy(PIXELS))
    assert torch.cosine_similarity(quick.float(), expected, 2).mean() > 0.98


def test_the_graph_leaves_the_weights_out_and_tells_its_boxes(encoder):
    graph = export_encoder(encoder, "fp32")
    features = OnnxEncoder(graph, 1).encode(PIXELS[1])
    assert len(graph.onnx) < 200_000
    expected = encoder(torch.from_numpy(PIXELS))[1, :, :4].clamp(0, 1)
    np.testing.assert_allclose(boxes_of(graph.spec, features), expected, atol=1e-3)


def test_a_variant_that_would_be_computed_wrongly_is_refused(published, tmp_path, monkeypatch):
    config = json.loads((published[1] / "config.json").read_text()) | {"position_embedding_type": "learned"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("EDGECAP_WEIGHTS", str(tmp_path))
    with pytest.raises(EdgecapError, match="position_embedding_type"):
        create_encoder(CONFIG)


def test_the_embedded_engine_sees_a_cat_with_the_published_detector():
    hub = load_any_engine("templates").encoder.spec.hub
    try:
        labels = json.loads(hub.file("config.json").read_bytes())["id2label"]
    except EdgecapError:
        labels = None
    need(labels, "the Hugging Face hub")
    assert [labels[str(column - 4)] for column in PROBABILITIES] == list(CLASSES)
    with Captioner("templates", backend="cpu", threads=1) as captioner:
        assert "cat" in captioner.caption(Path(__file__).parents[2] / "docs" / "cat.jpg").split()
        assert captioner.caption(np.zeros((480, 640, 3), np.uint8)).unclear

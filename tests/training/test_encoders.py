import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch

from edgecap.engine import check_picture
from edgecap.errors import EngineError, SettingError
from edgecap.export import encoder as exporting
from edgecap.export.encoder import export_encoder
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders import create_encoder


def make(name, **settings):
    torch.manual_seed(0)
    encoder = create_encoder(EncoderConfig(**{"name": name, "pretrained": False, "side": 96} | settings))
    for layer in encoder.modules():  # fresh batch norms do nothing, so folding them wrongly would pass
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.weight.data.uniform_(0.8, 1.6)
    return encoder


def pixels(batch, side=96):
    return np.random.default_rng(0).integers(0, 256, (batch, side, side, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("test_resnet", {"grid": 0}, (9, 96)),
        ("test_resnet", {"grid": 7}, (9, 96)),
        ("test_convnext", {"grid": 2}, (4, 64)),
        ("mobilenetv3_small_050", {"grid": 2, "overview": True}, (5, 1024)),
        ("mobilenetv3_small_050", {"grid": 1, "head": False}, (1, 288)),
        ("test_vit", {"grid": 4}, (16, 64)),
        ("test_vit", {"grid": 1}, (1, 64)),
    ],
)
def test_onnx_gives_pytorchs_regions_at_another_batch_size(name, settings, shape):
    encoder = make(name, **settings)
    graph = export_encoder(encoder, "fp32")
    expected = encoder(torch.from_numpy(pixels(5))).numpy()
    (features,) = onnxruntime.InferenceSession(graph.onnx).run(["features"], {"pixels": pixels(5)})
    assert features.shape == (5, *shape) == (5, graph.spec.regions, encoder.width)
    np.testing.assert_allclose(features, expected, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_allclose(graph.check, encoder(torch.tensor(check_picture(96))[None])[0].mean(0), atol=1e-4)


def test_vgg_gives_its_fc_features_for_one_region_and_its_map_for_more():
    with torch.device("meta"):
        shapes = [(each.spec.regions, each.width) for each in (make("vgg16", side=224, grid=g) for g in (1, 0))]
    assert shapes == [(1, 4096), (49, 512)]


def test_overview_is_the_models_own_summary_of_the_picture():
    picture = torch.from_numpy(pixels(2))
    regions = make("mobilenetv3_small_050", grid=2, overview=True)(picture)
    torch.testing.assert_close(regions[:, -1], make("mobilenetv3_small_050", grid=1)(picture)[:, 0])


def test_graph_is_portable_and_fp16_halves_it():
    encoder = make("test_resnet")
    whole, halved = (export_encoder(encoder, precision).onnx for precision in ("fp32", "int8"))
    model = onnx.load_from_string(halved)
    onnx.checker.check_model(model, full_check=True)
    assert len(halved) < 0.55 * len(whole)
    assert [opset.version for opset in model.opset_import] == [17]
    assert [node.op_type for node in model.graph.node if "pixels" in node.input] == ["Cast"]
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    assert b".py" not in halved


def test_graph_that_disagrees_with_pytorch_is_refused(monkeypatch):
    trace = exporting._trace
    monkeypatch.setattr(exporting, "_trace", lambda _, example: trace(make("test_resnet"), example))
    encoder = make("test_resnet")
    encoder.mean += 60
    with pytest.raises(EngineError, match="away from PyTorch"):
        export_encoder(encoder, "fp16")


def test_tuned_blocks_count_only_those_that_regions_pass_through():
    def tuned(**settings):
        weights = make("mobilenetv3_small_050", **settings).model.named_parameters()
        return [name for name, tensor in weights if tensor.requires_grad and name.endswith("weight")]

    assert tuned(tuned_blocks=0) == []
    assert tuned(tuned_blocks=1) == ["conv_head.weight"]
    assert tuned(tuned_blocks=1, head=False) == ["blocks.5.0.conv.weight", "blocks.5.0.bn1.weight"]


def test_unknown_encoder_and_too_many_regions_are_refused():
    with pytest.raises(SettingError, match="cannot load the encoder 'nonet'"):
        make("nonet")
    with pytest.raises(SettingError, match=r"289 regions.*encoder\.grid"):
        make("test_resnet", side=544, grid=0)


def test_weights_that_cannot_be_fetched_get_one_line_with_a_remedy(monkeypatch):
    def offline(*_, **__):
        raise OSError("403 Forbidden.\n\nCannot access content.")

    monkeypatch.setattr(timm, "create_model", offline)
    with pytest.raises(SettingError, match=r"'resnet152' from timm \(403 Forbidden\. Cannot.*--encoder local-dir:"):
        make("resnet152", pretrained=True)

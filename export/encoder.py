"""An encoder as ONNX that both ONNX Runtime and TensorRT take."""

import copy
import hashlib
import io
import warnings

import numpy as np
import onnx
import torch
from msgspec.structs import replace
from onnx import TensorProto, external_data_helper, helper, numpy_helper
from safetensors import safe_open

from edgecap.backends.onnx_encoder import OnnxEncoder
from edgecap.engine import EncoderGraph, Precision, check_picture
from edgecap.errors import EngineError
from edgecap.hub import WEIGHTS_FILE, HubWeights
from edgecap.training.encoders import Encoder

_OPSET = 17
_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}  # the features' error over their norm
_FEWEST_HALVED = 1024  # numbers in a weight. Smaller ones save nothing, and are biases and scales whose errors spread


def export_encoder(encoder: Encoder, precision: Precision) -> EncoderGraph:
    """The encoder's graph, checked against PyTorch. It computes in fp32; unless `precision` is, it stores fp16."""
    encoder = copy.deepcopy(encoder).cpu().float().requires_grad_(False)
    picture = check_picture(encoder.spec.preprocessing.side)
    pixels = np.stack([picture, 255 - picture[::-1], picture[:, ::-1]])
    expected = encoder(torch.from_numpy(pixels)).numpy()
    model, spec = _trace(encoder, torch.from_numpy(pixels[:2])), encoder.spec
    if spec.hub is not None:
        spec = replace(spec, hub=_leave_out_weights(model.graph, spec.hub))
    if precision != "fp32":
        _halve_weights(model.graph)
    graph = EncoderGraph(spec, model.SerializeToString(), expected[0].mean(0))
    session = OnnxEncoder(graph, torch.get_num_threads())  # at batch 1, which shows that the traced 2 was not kept
    error = max(
        np.linalg.norm(session.encode(x) - y) / np.linalg.norm(y) for x, y in zip(pixels, expected, strict=True)
    )
    if not error <= _TOLERANCE["fp32" if precision == "fp32" else "fp16"]:
        remedy = "" if precision == "fp32" else "; try --precision fp32"
        raise EngineError(f"as ONNX, the encoder {encoder.spec.name} is {error:.1%} away from PyTorch{remedy}")
    return graph


def _trace(encoder: Encoder, pixels: torch.Tensor) -> onnx.ModelProto:
    """TorchScript's exporter folds batch norm and writes opset 17 itself, where the newer one starts at 18."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of sizes that become constants: all but the batch should, and we check
        try:
            torch.onnx.export(
                encoder,
                (pixels,),
                file,  # type: ignore[arg-type]
                input_names=["pixels"],
                output_names=["features"],
                dynamic_axes={"pixels": {0: "batch"}, "features": {0: "batch"}},
                opset_version=_OPSET,
                dynamo=False,
                do_constant_folding=encoder.spec.hub is None,  # which would make the weights differ from the hub's
            )
        except RuntimeError as error:
            raise EngineError(f"cannot write the encoder {encoder.spec.name} as ONNX: {error}") from error
    model = onnx.load_from_string(file.getvalue())
    _, regions, width = model.graph.output[0].type.tensor_type.shape.dim
    regions.dim_value, width.dim_value = encoder.spec.regions, encoder.width
    helper.strip_doc_string(model)  # stack traces, with this machine's paths
    return model


def _leave_out_weights(graph: onnx.GraphProto, hub: HubWeights) -> HubWeights:
    """Mark as external each weight that equals one of the hub's, and give it that one's name."""
    with safe_open(hub.file(WEIGHTS_FILE), "np") as stored:
        names = [name for name in stored.keys() if stored.get_slice(name).get_dtype() == "F32"]  # noqa: SIM118
    theirs = {_content(values): name for name, values in replace(hub, tensors=tuple(names)).read().items()}
    renamed = {}
    for weight in graph.initializer:
        # Taken out of `theirs`, since two initialisers cannot share a name.
        if name := theirs.pop(_content(numpy_helper.to_array(weight)), None):
            renamed[weight.name] = name
            weight.name = name
            external_data_helper.set_external_data(weight, WEIGHTS_FILE)
            weight.ClearField("raw_data")
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
    return replace(hub, tensors=tuple(renamed.values()))


def _content(values: np.ndarray) -> tuple[str, tuple[int, ...], bytes]:
    return values.dtype.str, values.shape, hashlib.sha256(values.tobytes()).digest()


def _halve_weights(graph: onnx.GraphProto) -> None:
    """Store each large weight as fp16 behind a Cast, which a runtime folds away at load."""
    casts = []
    for weight in graph.initializer:
        if external_data_helper.uses_external_data(weight):
            continue
        values = numpy_helper.to_array(weight)
        if values.dtype == np.float32 and values.size >= _FEWEST_HALVED and np.abs(values).max() <= 65504:
            name, half = weight.name, f"{weight.name}.fp16"
            weight.CopyFrom(numpy_helper.from_array(values.astype(np.float16), half))
            casts.append(helper.make_node("Cast", [half], [name], to=TensorProto.FLOAT))
    nodes = [*casts, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)

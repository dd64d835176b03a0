"""DETR (Carion et al. 2020), a detector whose queries are the regions."""

import math
from typing import Literal

import msgspec
import timm
import torch
from msgspec import Struct
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from edgecap.engine import EncoderSpec
from edgecap.errors import SettingError
from edgecap.frames import Preprocessing
from edgecap.hub import WEIGHTS_FILE, HubWeights
from edgecap.limits import MAX_REGIONS
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders.base import Encoder

SIDE = 512  # unless `encoder.side` is set. The detector learnt on photos of 480 to 800 pixels
_STRIDE = 32
_PREFIXES = {  # the file's names, and ours
    "model.backbone.conv_encoder.model.": "backbone.",
    "model.encoder.layers.": "encoder.",
    "model.decoder.layers.": "decoder.",
    "model.decoder.layernorm.": "norm.",
    "model.input_projection.": "projection.",
    "model.query_position_embeddings.": "queries.",
    "class_labels_classifier.": "classes.",
    **{f"bbox_predictor.layers.{layer}.": f"boxes.{2 * layer}." for layer in range(3)},
}


class _Backbone(Struct):
    backbone: Literal["resnet18", "resnet34", "resnet50", "resnet101"]


class _Shape(Struct):
    """What matters of `config.json`. The literals rule out the variants that this file does not compute."""

    d_model: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    encoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    decoder_layers: int
    num_queries: int
    id2label: dict[str, str]
    activation_function: Literal["relu"]
    position_embedding_type: Literal["sine"]
    dilation: bool


class DetrEncoder(Encoder):
    """A region is one query: its box (left, top, right, bottom, from 0 to 1), the probability of each class and then
    of no object, and its last hidden state.

    Every query is kept, in the model's order. Picking the surest would let a rounding error swap whole regions.
    The model is written out here since transformers' masks and position codes trace to shapes known only at run time.
    """

    caches_in_bfloat16 = True  # cosine 0.999 with fp32
    mean: Tensor
    deviation: Tensor
    waves: Tensor

    def __init__(self, config: EncoderConfig, hub: HubWeights) -> None:
        super().__init__(config)
        try:
            published = msgspec.json.decode(hub.file("config.json").read_bytes(), type=dict)
            shape = msgspec.convert(published, _Shape)
            backbone = msgspec.convert(published.get("backbone_config") or published, _Backbone).backbone
        except msgspec.DecodeError as error:
            raise SettingError(f"{hub.repository} is a kind of DETR that edgecap cannot read: {error}") from None
        if shape.dilation or shape.num_queries > MAX_REGIONS:
            raise SettingError(f"{hub.repository} is dilated or has over {MAX_REGIONS} queries; edgecap takes neither")
        side, hidden = SIDE if config.side == EncoderConfig().side else config.side, shape.d_model
        with torch.device("meta"):
            self._build(shape, backbone)
        self._load(hub)
        for name, values in ("mean", timm.data.IMAGENET_DEFAULT_MEAN), ("deviation", timm.data.IMAGENET_DEFAULT_STD):
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))
        self.register_buffer("waves", _waves(math.ceil(side / _STRIDE), hidden // 2))
        self.eval().requires_grad_(False)
        self.width = 4 + self.classes.out_features + hidden
        self.spec = EncoderSpec(hub.repository, Preprocessing(side), shape.num_queries, hub, boxes=True)
        self.terms = f"The encoder is {hub.repository}, unchanged, from the Hugging Face hub"
        self.terms += " (licence: Apache-2.0)." if hub.repository.startswith("facebook/detr-") else "."

    def _build(self, shape: _Shape, backbone: str) -> None:
        hidden = shape.d_model
        self.backbone = timm.create_model(backbone, num_classes=0, global_pool="")
        self.projection = nn.Conv2d(int(self.backbone.num_features), hidden, 1)  # type: ignore[arg-type]
        self.encoder = nn.ModuleList(
            _Layer(hidden, shape.encoder_attention_heads, shape.encoder_ffn_dim) for _ in range(shape.encoder_layers)
        )
        self.decoder = nn.ModuleList(
            _Layer(hidden, shape.decoder_attention_heads, shape.decoder_ffn_dim, reads_picture=True)
            for _ in range(shape.decoder_layers)
        )
        self.queries, self.norm = nn.Embedding(shape.num_queries, hidden), nn.LayerNorm(hidden)
        self.classes = nn.Linear(hidden, len(shape.id2label) + 1)
        self.boxes = nn.Sequential(
            nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 4)
        )

    def _load(self, hub: HubWeights) -> None:
        try:
            weights = {
                ours + name.removeprefix(theirs): tensor
                for name, tensor in load_file(hub.file(WEIGHTS_FILE)).items()
                for theirs, ours in _PREFIXES.items()
                if name.startswith(theirs)
            }
            self.load_state_dict(weights, assign=True)
        except (SafetensorError, RuntimeError) as error:
            raise SettingError(f"cannot load {hub.repository}: {' '.join(str(error).split())[:200]}") from error

    def forward(self, pixels: Tensor) -> Tensor:
        picture = (pixels.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) / self.deviation
        count, half = map(int, self.waves.shape)
        cells = self.projection(self.backbone(picture)).reshape(-1, 2 * half, count * count).transpose(1, 2)
        rows, columns = self.waves[:, None].repeat(1, count, 1), self.waves[None].repeat(count, 1, 1)
        places = torch.cat([rows, columns], 2).reshape(count * count, 2 * half)  # [cells, hidden]
        for layer in self.encoder:
            cells = layer(cells, places)  # [batch, cells, hidden]
        # Zeros for one frame: they meet the batch in the first layer's look at the picture.
        regions = 0 * self.queries.weight[None]
        for layer in self.decoder:
            regions = layer(regions, self.queries.weight, (cells + places, cells))
        regions = self.norm(regions)  # [batch, regions, hidden]
        centre, size = self.boxes(regions).sigmoid().split(2, 2)
        return torch.cat([centre - size / 2, centre + size / 2, self.classes(regions).softmax(2), regions], 2)


class _Layer(nn.Module):
    """A transformer's layer, with the file's names. Positions are added to queries and keys, and not to values."""

    def __init__(self, hidden: int, heads: int, inner: int, reads_picture: bool = False) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = _Attention(hidden, heads), nn.LayerNorm(hidden)
        if reads_picture:
            self.encoder_attn, self.encoder_attn_layer_norm = _Attention(hidden, heads), nn.LayerNorm(hidden)
        self.fc1, self.fc2 = nn.Linear(hidden, inner), nn.Linear(inner, hidden)
        self.final_layer_norm = nn.LayerNorm(hidden)

    def forward(self, x: Tensor, places: Tensor, picture: tuple[Tensor, Tensor] | None = None) -> Tensor:
        placed = x + places
        x = self.self_attn_layer_norm(x + self.self_attn(placed, placed, x))
        if picture is not None:  # its keys and values
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + places, *picture))
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))


class _Attention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads, self.size = heads, hidden // heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(hidden, hidden) for _ in range(4))

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each is [batch, tokens, hidden]."""
        count = int(query.shape[1])
        query, key, value = (
            x.reshape(-1, int(x.shape[1]), self.heads, self.size).transpose(1, 2)  # [batch, heads, tokens, size]
            for x in (self.q_proj(query) * self.size**-0.5, self.k_proj(key), self.v_proj(value))
        )
        seen = (query @ key.transpose(2, 3)).softmax(3) @ value
        return self.out_proj(seen.transpose(1, 2).reshape(-1, count, self.heads * self.size))


def _waves(count: int, width: int) -> Tensor:
    """[count, width]: the sines and cosines that tell the rows of the map apart, and its columns."""
    angles = torch.arange(1, count + 1)[:, None] * (2 * math.pi / count) / 1e4 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

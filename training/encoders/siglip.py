"""SigLIP (Zhai et al. 2023), whose two towers put photos and sentences in one space."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import SiglipTextModel, SiglipTokenizer, SiglipVisionModel

from edgecap.engine import EncoderSpec
from edgecap.errors import SettingError
from edgecap.frames import Preprocessing
from edgecap.hub import HubWeights
from edgecap.limits import MAX_REGIONS
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders.base import Encoder, pooling, pretrained

_UNSEEN = -1e4  # added to the attention of a patch outside a region; -inf would not survive fp16


class SiglipEncoder(Encoder):
    """A region is what the model's own pooling head makes of that region's patches, so it lies in the shared space.

    The whole picture, as the one region of `grid = 1` or as the overview, is SigLIP's embedding of the photo.
    """

    caches_in_bfloat16 = True  # cosine 0.9999 with fp32
    windows: Tensor

    def __init__(self, config: EncoderConfig, hub: HubWeights) -> None:
        super().__init__(config)
        # Plain products are twice as fast on a CPU as the fused attention, and are what ONNX runtimes recognise.
        self.model = pretrained(SiglipVisionModel, hub, attn_implementation="eager")
        side, self.width = self.model.config.image_size, self.model.config.hidden_size
        if config.side not in (side, EncoderConfig().side):
            raise SettingError(f"{hub.repository} reads {side}-pixel photos, so encoder.side cannot be {config.side}")
        patches = (side // self.model.config.patch_size) ** 2
        shares = pooling(patches, config)
        shares = torch.eye(patches) if shares is None else shares
        if len(shares) > MAX_REGIONS:
            raise SettingError(f"{hub.repository} gives {len(shares)} regions, over {MAX_REGIONS}; set encoder.grid")
        self.register_buffer("windows", (shares == 0) * _UNSEEN, persistent=False)  # [regions, patches]
        self.spec = EncoderSpec(hub.repository, Preprocessing(side), len(shares), hub)
        licence = "Apache-2.0" if hub.repository.startswith("google/siglip-") else "see its page there"
        self.terms = f"The encoder is {hub.repository}, unchanged, from the Hugging Face hub (licence: {licence})."

    def forward(self, pixels: Tensor) -> Tensor:
        model = self.model
        patches = model.embeddings(pixels.float().permute(0, 3, 1, 2) / 127.5 - 1).contiguous()  # which casts them
        patches = model.post_layernorm(model.encoder(patches).last_hidden_state)  # [batch, patches, width]
        pooled = self._attend(model.head.probe, patches, model.head.attention)
        return pooled + model.head.mlp(model.head.layernorm(pooled))

    def _attend(self, probe: Tensor, patches: Tensor, attention: nn.MultiheadAttention) -> Tensor:
        """The head's attention, with its one query asked once for each region: [batch, regions, width]."""
        width, heads, size, count = self.width, attention.num_heads, attention.head_dim, self.windows.shape[1]
        weights, biases = attention.in_proj_weight, attention.in_proj_bias
        query = functional.linear(probe, weights[:width], biases[:width]).reshape(heads, 1, size)
        both = functional.linear(patches, weights[width:], biases[width:]).reshape(-1, count, 2 * heads, size)
        both = both.transpose(1, 2).contiguous()  # [batch, keys' heads then values' heads, patches, size]
        scores = (query * size**-0.5) @ both[:, :heads].transpose(2, 3) + self.windows
        seen = scores.softmax(3) @ both[:, heads:]  # [batch, heads, regions, size]
        return attention.out_proj(seen.transpose(1, 2).reshape(-1, len(self.windows), width))


class SiglipText(nn.Module):
    """The other tower: sentences to [sentences, width]."""

    def __init__(self, hub: HubWeights) -> None:
        super().__init__()
        self.hub = hub
        self.model = pretrained(SiglipTextModel, hub, attn_implementation="eager")

    @cached_property
    def _tokeniser(self) -> Any:
        return SiglipTokenizer(str(self.hub.file("spiece.model")))

    def forward(self, sentences: Sequence[str]) -> Tensor:
        length = self.model.config.max_position_embeddings  # it reads the last place, so the padding must all be there
        tokens = self._tokeniser(list(sentences), padding="max_length", max_length=length, truncation=True)
        return self.model(torch.tensor(tokens["input_ids"], device=self.model.device)).pooler_output

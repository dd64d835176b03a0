"""What every image encoder provides, and what those from the Hugging Face hub share."""

import hashlib
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgecap.engine import EncoderSpec
from edgecap.errors import SettingError
from edgecap.hub import WEIGHTS_FILE, HubWeights
from edgecap.training.config import EncoderConfig


class Encoder(nn.Module):
    """uint8 [batch, side, side, 3] to [batch, regions, width].

    Attributes:
        terms: A sentence for the engine's card, on where the weights came from.
    """

    spec: EncoderSpec
    width: int
    terms: str = ""
    caches_in_bfloat16: ClassVar[bool] = False  # only where that hardly moves the features

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config

    def train(self, mode: bool = True) -> "Encoder":
        """Always in eval mode: a batch holds too few photos for batch norm's statistics."""
        return super().train(False)

    def digest(self) -> str:
        """Changes whenever the features would."""
        config = self.config
        digest = hashlib.sha256(repr((self.spec, config.grid, config.overview, config.head)).encode())
        if self.spec.hub is None:  # or its revision stands for the weights
            for tensor in self.state_dict().values():
                digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def description(self) -> bytes | None:
        """A `config.json` that a run must keep to build this encoder again, if it needs one."""
        return None


def pretrained(model: Any, hub: HubWeights, **options: Any) -> Any:
    """A transformers class with the hub's weights, frozen. It takes no other file than these two, and runs no code."""
    from transformers.utils import logging

    hub.file("config.json")
    folder = hub.file(WEIGHTS_FILE).parent
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list every weight of the file that this part of the model does not use
    logging.disable_progress_bar()
    try:
        loaded, report = model.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except Exception as error:  # transformers raises many kinds
        raise SettingError(f"cannot load {hub.repository}: {' '.join(str(error).split())}") from error
    finally:
        logging.set_verbosity(verbosity)
    if report["missing_keys"]:
        raise SettingError(f"the weights of {hub.repository} lack {min(report['missing_keys'])!r}")
    return loaded.eval().requires_grad_(False)


def pooling(cells: int, config: EncoderConfig) -> Tensor | None:
    """[regions, cells]: adaptive average pooling as a matrix, which every ONNX runtime takes at any ratio."""
    if not config.grid and not config.overview:
        return None
    rows = torch.eye(cells)
    if config.grid:
        side = math.isqrt(cells)
        if side * side != cells:
            raise SettingError(f"the {cells} regions of {config.name} form no square; set encoder.grid = 0")
        rows = functional.adaptive_avg_pool2d(rows.view(cells, side, side), min(config.grid, side)).flatten(1).T
    if config.overview and len(rows) > 1:
        rows = torch.cat([rows, torch.full((1, cells), 1 / cells)])
    return rows.contiguous()

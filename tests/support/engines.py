"""A whole engine that is quick on an emulated GPU, and frames that it captions differently."""

import io
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import nn

from edgecap.engine import EncoderSpec
from edgecap.export import build_engine
from edgecap.export.encoder import export_encoder
from edgecap.frames import Preprocessing
from support.models import sharp_model

SIDE, REGIONS, WIDTH = 16, 4, 24


class _Encoder(nn.Module):
    width = WIDTH

    def __init__(self, side=SIDE):
        super().__init__()
        self.spec = EncoderSpec("tiny", Preprocessing(side), REGIONS)
        self.patches = nn.Conv2d(3, WIDTH, SIDE // 2, side // 2)

    def forward(self, pixels):
        return self.patches((pixels.float().permute(0, 3, 1, 2) - 128) / 24).relu().flatten(2).transpose(1, 2)


@cache
def tiny_engine(precision="fp16", side=SIDE):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        encoder = export_encoder(_Encoder(side), precision)
    return replace(build_engine(sharp_model(features=WIDTH), precision), encoder=encoder)


def random_frame(seed, height=30, width=40, channels=3):
    """Blocks of colour with a little noise."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 226, (3, 3, channels))[np.arange(height) * 3 // height][
        :, np.arange(width) * 3 // width
    ]
    return (blocks + random.integers(0, 30, blocks.shape)).astype(np.uint8)


def views():
    """A frame for each verdict on a view, for an engine whose side is `LEAST_SIDE`."""
    clear, (y, x) = random_frame(0, 64, 64), np.ogrid[:64, :64]
    waves = np.uint8(128 + 100 * np.sin(x / 5) * np.sin(y / 5))
    noise = np.random.default_rng(0).integers(0, 256, clear.shape, np.uint8)
    return {"dark": clear * 0, None: clear, "blank": clear | 255, "noisy": noise, "blurred": np.dstack([waves] * 3)}


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()

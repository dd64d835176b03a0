"""One picture in all the forms that users have."""

import importlib.util
import io
from functools import partial

import numpy as np
import torch
from PIL import Image

from support.tools import need


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def heic(array, **options):
    need(importlib.util.find_spec("pillow_heif"), "the heic extra")
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(array)).save(file, **options)
    return file.getvalue()


def _with_fourth(array, value):
    return np.dstack([array, np.full(array.shape[:2], value, np.uint8)])


def _sideways(array):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(np.rot90(array), exif=exif)


def _channels_first(array):
    return torch.from_numpy(array).permute(2, 0, 1)


_RGB = {
    "array": lambda x: x,
    "rgba": partial(_with_fourth, value=255),
    "fortran": np.asfortranarray,
    "strided": lambda x: x[::-1].repeat(2, 1)[::-1, ::2],
    "unit float64": lambda x: x / 255,
    "unit float16": lambda x: np.float16(x / 255),
    "float32": np.float32,
    "int64": np.int64,
    "uint16": lambda x: np.uint16(x) * 257,
    "big-endian": lambda x: (np.uint16(x) * 257).astype(">u2"),
    "tensor": _channels_first,
    "tensor in a batch": lambda x: _channels_first(x)[None],
    "tensor with a gradient": lambda x: (_channels_first(x) / 255).requires_grad_(),
    "bfloat16": lambda x: (_channels_first(x) / 255).bfloat16(),
    "pillow": Image.fromarray,
    "png": encoded,
    "sideways png": _sideways,
    "opaque png": lambda x: encoded(_with_fourth(x, 255)),
    "tiff": lambda x: bytearray(encoded(x, "TIFF", compression="tiff_lzw")),
    "bmp": lambda x: memoryview(encoded(x, "BMP")),
    "ppm": partial(encoded, format="PPM"),
    "webp": partial(encoded, format="WEBP", lossless=True),
    "open file": lambda x: io.BytesIO(encoded(x)),
}
_BGR = {
    "bgr": lambda x: x[..., ::-1],
    "bgra": lambda x: _with_fourth(x[..., ::-1], 255),
    "bgrx": lambda x: _with_fourth(x[..., ::-1], 0),
}


def lossless_forms():
    """By name: a function from a uint8 RGB array, over 4 pixels wide, to (frame, color)."""
    return {
        name: lambda array, form=form, color=color: (form(array), color)
        for color, forms in (("rgb", _RGB), ("bgr", _BGR))
        for name, form in forms.items()
    }

"""Colour conversion and resizing on the GPU: the host's side of `kernels/resize.cu`."""

import ctypes
import struct
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgecap import kernels
from edgecap.backends.base import MOST_IMAGES
from edgecap.backends.gpu import Device, DeviceArray, DeviceBuffer, Kernel, PinnedBuffer, Stream, nvrtc
from edgecap.frames import Color, channels_last, require_color
from edgecap.limits import MAX_PIXELS
from edgecap.yuv import YUV, matrix_of

SOURCE = Path(kernels.__file__).with_name("resize.cu")
_FRAME = struct.Struct("4Q3q3i12i0q")  # `Frame` of the kernel
_THREADS = 256
_ROWS_A_BLOCK = 16  # of `find_alpha`
_STAGING_STEP = 1 << 20


class Pixels(NamedTuple):
    """A frame that the kernel can read: uint8 [height, width, 1, 3 or 4], or YUV's [rows, bytes]; host or GPU."""

    array: np.ndarray | DeviceArray
    color: Color = "rgb"

    @classmethod
    def of(cls, array: np.ndarray | DeviceArray, color: Color) -> "Pixels | None":
        """The array as `read_frame` would see it, or None if `read_frame` must convert it or refuse it."""
        require_color(color)
        layout = _yuv_rows(array, color) if color in YUV else channels_last(array.shape, array.strides)
        if layout is None or array.dtype != np.uint8 or not 0 < layout[0][0] * layout[0][1] <= MAX_PIXELS:
            return None
        if layout == (array.shape, array.strides):
            return cls(array, color)
        if isinstance(array, DeviceArray):
            return cls(replace(array, shape=layout[0], strides=layout[1]), color)
        return cls(np.lib.stride_tricks.as_strided(array, *layout, writeable=False), color)

    def copied(self) -> "Pixels":
        """Safe from whoever fills the same buffer on the host again."""
        return self._replace(array=self.array.copy()) if isinstance(self.array, np.ndarray) else self

    @property
    def nbytes(self) -> int:
        """What it takes up on the host."""
        return self.array.nbytes if isinstance(self.array, np.ndarray) else 0


def _yuv_rows(array: np.ndarray | DeviceArray, color: Color) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and strides of a camera's buffer as [rows, bytes], if each row's bytes are evenly spaced."""
    width, _ = YUV[color].size(array.shape, array.dtype)
    step, (row, column, *within) = YUV[color].layout.step, array.strides
    byte = within[0] if within and step > 1 else column
    return None if within and column != step * byte else ((array.shape[0], width * step), (row, byte))


def _record(pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], color: Color) -> bytes:
    """The kernel's `Frame`. Its `alpha` starts null, for `find_alpha` to set."""
    if color in YUV:
        yuv, (row, byte) = YUV[color], strides
        (planar, first_y, first_u, first_v, step), (width, height) = yuv.layout, yuv.size(shape, np.dtype(np.uint8))
        places = pointer + first_y * byte, 0, 0, pointer + planar * height * row + first_u * byte
        steps = row, step * byte, (first_v - first_u) * byte
        return _FRAME.pack(*places, *steps, height, width, planar, *matrix_of(yuv))
    (height, width, channels), (row, column, channel) = shape, strides
    fourth = pointer + 3 * channel if channels == 4 else 0
    if channels == 1:
        channel = 0
    elif color == "bgr":
        pointer, channel = pointer + 2 * channel, -channel
    return _FRAME.pack(pointer, fourth, 0, 0, row, column, channel, height, width, 0, *[0] * 12)


class Resizer:
    """Call its methods inside `with device:`, and let the stream finish before the next `load`."""

    def __init__(self, device: Device) -> None:
        cubin = nvrtc.cached_cubin(SOURCE.read_text(encoding="utf-8"), {}, device.architecture)
        self._device, self._room, self._staging = device, 0, ExitStack()
        with ExitStack() as held:
            self._kernel = held.enter_context(closing(Kernel(device, cubin, "resize", _THREADS)))
            self._find_alpha = held.enter_context(closing(Kernel(device, cubin, "find_alpha", _THREADS)))
            self._frames = held.enter_context(closing(PinnedBuffer(device, MOST_IMAGES * _FRAME.size)))
            held.enter_context(self._staging)
            self._held = held.pop_all()

    def load(self, frames: Sequence[Pixels], images: int, stream: Stream) -> None:
        """Make `frames` the input of the next launch, with the last one repeated to make up `images`.

        A frame on the host costs one copy to the device. One on the GPU is read where it lies.
        """
        self._reserve(sum(frame.nbytes for frame in frames))
        used, records = 0, []
        for array, color in frames:
            if isinstance(array, DeviceArray):
                array.order_before(stream)
                pointer, strides = array.pointer, array.strides
            else:
                staged = np.ndarray(array.shape, np.uint8, self._pinned.array, used)
                staged[...] = array
                pointer, strides = self._uploaded.pointer + used, staged.strides
                stream.upload(pointer, staged)  # which travels while the next frame is staged
                used += staged.nbytes
            records.append(_record(pointer, array.shape, strides, color))
        self._frames.array.data[: images * _FRAME.size] = b"".join(records) + records[-1] * (images - len(records))
        if tallest := max((array.shape[0] for array, _ in frames if array.shape[2:] == (4,)), default=0):
            grid = -(-tallest // _ROWS_A_BLOCK), images, 1  # outside the graph, so that other frames pay nothing
            self._find_alpha.launch(stream, grid, [ctypes.c_uint64(self._frames.pointer)])

    def enqueue(self, pixels: DeviceArray, stream: Stream) -> None:
        """Fill uint8 [images, side, side, 3]. A graph that captures this reads whichever frames were loaded last."""
        images, side, _, _ = pixels.shape
        arguments = ctypes.c_uint64(self._frames.pointer), ctypes.c_uint64(pixels.pointer), ctypes.c_int32(side)
        self._kernel.launch(stream, (-(-side * side // _THREADS), images, 1), arguments)

    def close(self) -> None:
        self._held.close()

    def _reserve(self, size: int) -> None:
        """One pair of buffers serves frames of every size. It only grows, and no graph holds its address."""
        if size > self._room:
            self._staging.close()
            self._room, room = 0, -(-size // _STAGING_STEP) * _STAGING_STEP
            self._pinned = self._staging.enter_context(closing(PinnedBuffer(self._device, room)))
            self._uploaded = self._staging.enter_context(closing(DeviceBuffer(self._device, room)))
            self._room = room

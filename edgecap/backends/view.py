"""Judging views on the GPU: the host's side of `kernels/view.cu`."""

import ctypes
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from edgecap import kernels
from edgecap.backends.base import MOST_IMAGES
from edgecap.backends.gpu import Device, DeviceArray, DeviceBuffer, Kernel, PinnedBuffer, Stream, nvrtc
from edgecap.errors import BackendError
from edgecap.kernels.cuda import headers
from edgecap.view import Flaw, Grid, Sums, judge, measure

SOURCE = Path(kernels.__file__).with_name("view.cu")
_THREADS = 256
_SUMS = len(Sums._fields)


class Viewer:
    """Takes an encoder's pixels where they lie, and sends the host 128 bytes a frame. Call inside `with device:`."""

    def __init__(self, device: Device, side: int) -> None:
        cubin = nvrtc.cached_cubin(SOURCE.read_text(encoding="utf-8"), headers(), device.architecture)
        self._grid = grid = Grid.of(side)
        with ExitStack() as held:
            self._pool = held.enter_context(closing(Kernel(device, cubin, "pool", _THREADS)))
            self._measure = held.enter_context(
                closing(Kernel(device, cubin, "measure", _THREADS, _SUMS * _THREADS * 8))
            )
            self._cells = held.enter_context(closing(DeviceBuffer(device, MOST_IMAGES * grid.rows * grid.columns * 2)))
            self._sums = held.enter_context(closing(PinnedBuffer(device, (MOST_IMAGES, _SUMS), np.float64)))
            self._held = held.pop_all()

    def enqueue(self, pixels: DeviceArray, stream: Stream) -> None:
        """Measure uint8 [images, side, side, 3]. The caller synchronises before it reads the results."""
        images, side, _, _ = pixels.shape
        cells, grid = ctypes.c_uint64(self._cells.pointer), (ctypes.c_int32 * 4)(*self._grid)
        blocks = -(-self._grid.rows * self._grid.columns // _THREADS)
        self._pool.launch(
            stream, (blocks, images, 1), (ctypes.c_uint64(pixels.pointer), cells, ctypes.c_int32(side), grid)
        )
        self._measure.launch(stream, (images, 1, 1), (cells, ctypes.c_uint64(self._sums.pointer), grid))

    def sums(self, images: int) -> list[Sums]:
        return [Sums._make(row) for row in self._sums.array[:images].tolist()]

    def flaws(self, images: int) -> list[Flaw | None]:
        return [judge(sums, self._grid) for sums in self.sums(images)]

    def check(self, pixels: DeviceArray, picture: NDArray[np.uint8], stream: Stream) -> None:
        """Raise unless the kernels agree with the host. Each image of `pixels` must be `picture`."""
        try:
            self.enqueue(pixels, stream)
        finally:
            stream.synchronize()
        if set(self.sums(pixels.shape[0])) != {measure(picture)}:
            raise BackendError("the kernels that judge the view fail their check on this GPU")

    def close(self) -> None:
        self._held.close()

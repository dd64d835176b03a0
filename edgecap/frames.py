"""Any frame to the upright sRGB pixels that an encoder sees, in training and in use."""

import errno
import io
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from edgecap.errors import FrameError, SettingError
from edgecap.extras import how_to_install
from edgecap.limits import MAX_ENCODER_SIDE, MAX_PIXELS
from edgecap.yuv import YUV

Frame = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray
Color = str  # "rgb", "bgr", or a camera's buffer: "nv12", "yuyv" and the other names in `edgecap.yuv.YUV`

_LARGE_JPEG = 4_000_000  # pixels. Video frames up to 1440p are below it
_DETAIL = 3  # a large JPEG keeps this many pixels, each way, for each one of the encoder's
MOST_PIPED_BYTES = 4 * MAX_PIXELS  # the largest frame, uncompressed

# Pillow knows more formats, some through other programs (EPS runs Ghostscript). These are the ones photos come in.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftyphevx", b"ftypmif1", b"ftypmsf1")
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Preprocessing(Struct, frozen=True, forbid_unknown_fields=True):
    """How a frame becomes an encoder's input. The whole frame is squashed to a square, so nothing is cropped away."""

    side: Annotated[int, Meta(ge=1, le=MAX_ENCODER_SIDE)]
    resize: Literal["bilinear"] = "bilinear"  # antialiased, as in Pillow

    def pixels(self, frame: Frame, color: Color = "rgb") -> NDArray[np.uint8]:
        """[side, side, 3] RGB. The encoder itself normalises them."""
        image = read_frame(frame, color, self.side)
        return np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR))


def read_frame(frame: Frame, color: Color = "rgb", side: int | None = None) -> Image.Image:
    """The frame as an upright RGB image. The frame itself is left unchanged.

    Args:
        frame: A path, the bytes of an image file, an open binary file, a Pillow image, an array or a tensor.
        color: How an array holds its colours. Files and Pillow images say so themselves.
        side: The size that the image is wanted at. Given that, a very large JPEG file is decoded at reduced size.
    """
    require_color(color)
    if not isinstance(frame, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        if not hasattr(frame, "read"):
            return _to_rgb(_from_array(frame, color))
        if isinstance(frame, io.TextIOBase):
            raise FrameError("cannot read a frame from a file that is open as text: open it with 'rb'")
    try:
        if isinstance(frame, Image.Image):
            return _to_rgb(frame)
        with _seekable(frame) as file:
            image = _open(file, color)
            _check_size(*image.size)
            return _to_rgb(_reduced(image, side) if side else image)
    except IsADirectoryError as error:
        raise FrameError(f"cannot read {_name(frame)}: it is a folder; name its photos, as in FOLDER/*.jpg") from error
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        if isinstance(error, FileNotFoundError) and isinstance(frame, str):
            _refuse_address(frame)
        cause = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
        raise FrameError(f"cannot read {_name(frame)}: {cause}") from error


def require_color(color: Color) -> None:
    if color not in ("rgb", "bgr", *YUV):
        known = "'rgb', 'bgr', 'nv12', 'yuyv' or 'uyvy' (the last three may end in -709, -full or -709-full)"
        raise SettingError(f"color must be {known}, not {color!r}")


def plain_tensor(array: Any) -> Any:
    """A PyTorch tensor as NumPy and DLPack take it: without its gradient, and in a type that NumPy has."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    foreign = array.is_floating_point() and array.dtype not in (torch.float16, torch.float64)  # such as bfloat16
    return array.detach().float() if foreign else array.detach()


def _name(frame: Frame) -> str:
    path = frame if isinstance(frame, str | os.PathLike) else getattr(frame, "name", None)
    return repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the image"


def _refuse_address(missing: str) -> None:
    """A camera's address is no file, and an error about one would quote its password."""
    from edgecap.sources.names import Kind, kind_of, masked

    if kind_of(missing) in (Kind.URL, Kind.PIPELINE):
        cause = "it is not a file; `Captioner.stream` and `edgecap caption` take addresses and pipelines"
        raise FrameError(f"cannot read {masked(missing)!r}: {cause}") from None
    if masked(missing) != missing:
        raise FrameError(f"cannot read {masked(missing)!r}: {os.strerror(errno.ENOENT)}") from None


@contextmanager
def _seekable(source: Any) -> Iterator[IO[bytes]]:
    """The content from its start, as Pillow reads it. A caller's file stays open, and goes back to where it stood."""
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file, _seekable(file) as content:  # noqa: PTH123 (to pathlib, "" is this folder)
            yield content
    elif not hasattr(source, "read"):
        yield io.BytesIO(source)
    elif hasattr(source, "seekable") and source.seekable():
        position = source.tell()
        try:
            source.seek(0)
            yield source
        finally:
            source.seek(position)
    else:
        content = io.BytesIO()
        while piece := source.read(1 << 20):
            content.write(piece)
            if content.tell() > MOST_PIPED_BYTES:
                raise FrameError(f"it is over the limit of {MOST_PIPED_BYTES:,} bytes for a pipe")
        content.seek(0)
        yield content


def _open(file: IO[bytes], color: Color) -> Image.Image:
    head = file.read(30)
    if head[8:15] == b"WEBPVP8" and len(head) == 30:  # Pillow makes room for the pixels before it tells their number
        _check_size(*_webp_size(head))
    for load_plugins in (Image.preinit, Image.init):  # the second is slow, and only the rarer formats need it
        load_plugins()
        try:
            return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        except UnidentifiedImageError:
            continue
        except Image.DecompressionBombError:  # Pillow's own limit, which is above ours unless a program has lowered it
            most = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or 0))
            raise FrameError(f"it is over the limit of {most:,} pixels") from None
    if head[4:12] in _HEIC_BRANDS:
        return _open_heic(file)
    if not head:
        raise FrameError("it is empty")
    if color in YUV:
        raise FrameError(f"raw {color} bytes do not tell their size: give np.frombuffer(raw, np.uint8).reshape(...)")
    raise FrameError(f"it is not an image that Pillow can read as {', '.join(_FORMATS)} or HEIC")


def _webp_size(head: bytes) -> tuple[int, int]:
    """From the first chunk, which is extended (X), lossless (L) or lossy. The first two store each side less one."""
    first, apart, bits = {b"X": (192, 24, 24), b"L": (168, 14, 14)}.get(head[15:16], (208, 16, 14))
    number, less_one = int.from_bytes(head, "little") >> first, head[15:16] != b" "
    return number % (1 << bits) + less_one, (number >> apart) % (1 << bits) + less_one


def _open_heic(file: IO[bytes]) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile  # not registered with Pillow, which would change the whole program's
    except ModuleNotFoundError:
        raise FrameError(f"HEIC needs an extra: {how_to_install('heic')}") from None
    file.seek(0)
    return HeifImageFile(file)


def _reduced(image: Image.Image, side: int) -> Image.Image:
    """A very large JPEG at a half, a quarter or an eighth of its size, which its decoder gives for much less work."""
    large = image.format in ("JPEG", "MPO") and image.width * image.height > _LARGE_JPEG
    if not large or (drafted := image.draft(None, (_DETAIL * side, _DETAIL * side))) is None:
        return image
    # Sides are rounded up, and the last pixels lie partly outside the photo. Keeping them would shift all the others.
    return image.resize(image.size, Image.Resampling.BICUBIC, box=drafted[1])


def _to_rgb(image: Image.Image) -> Image.Image:
    _check_size(*image.size)
    image.load()
    profile, file_format = image.info.get("icc_profile"), image.format
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":
        grey = np.asarray(image)
        sixteen_bits = image.mode == "I" and (file_format == "PPM" or 255 < grey.max() <= 65535)  # as in a 16-bit PGM
        image = Image.fromarray(_to_bytes(grey.astype(np.uint16) if sixteen_bits else grey))
    if image.mode == "CMYK" and profile:
        from PIL import ImageCms

        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
        image = transform.apply(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`: it writes all the tags again, and fails on any that a camera got wrong."""
    with suppress(SyntaxError, struct.error):  # tags that cannot be read at all leave the picture as it is stored
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            turned = image.transpose(turn)
            turned.info = {key: value for key, value in image.info.items() if key == "transparency"}  # turn only once
            return turned
    return image


def _from_array(frame: Any, color: Color) -> Image.Image:
    if not hasattr(frame, "__array__") and not hasattr(frame, "__array_interface__"):
        raise FrameError(f"a frame is a path, bytes, a file, a Pillow image or an array, not {type(frame).__name__}")
    try:
        array = np.asarray(plain_tensor(frame))
    except (TypeError, RuntimeError) as error:
        raise FrameError(f"cannot read the frame as an array on the host: {error}") from error
    if color in YUV:
        _check_size(*YUV[color].size(array.shape, array.dtype))
        return YUV[color].image(array)
    if (layout := channels_last(array.shape, array.strides)) is None:
        hint = "; a camera's YUYV needs color='yuyv'" if array.shape[2:] == (2,) else ""
        raise FrameError(f"a frame must be [height, width] with 1, 3 or 4 channels, not of shape {array.shape}{hint}")
    height, width, channels = layout[0]
    _check_size(width, height)
    array = _to_bytes(np.lib.stride_tricks.as_strided(array, *layout, writeable=False))
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    order = mode.replace("RGB", color.upper())
    if channels == 4 and _is_padding(array[..., 3]):
        mode, order = "RGB", order.replace("A", "X")
    return Image.frombytes(mode, (width, height), np.ascontiguousarray(array).data, "raw", order)


def channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shape and strides of an array as [height, width, 1, 3 or 4], or None if it is no picture."""
    if len(shape) == 4 and shape[0] == 1:  # a batch of one
        shape, strides = shape[1:], strides[1:]
    if len(shape) == 2:
        shape, strides = (*shape, 1), (*strides, 0)
    if len(shape) == 3 and shape[2] > 4:
        shape, strides = (*shape[1:], shape[0]), (*strides[1:], strides[0])
    return (shape, strides) if shape[2:] in ((1,), (3,), (4,)) else None


def _is_padding(fourth: NDArray[np.uint8]) -> bool:
    """Zero throughout is a camera's BGRx, which as alpha would blank the frame. And 255 throughout hides nothing."""
    return fourth[0, 0] in (0, 255) and bool((fourth == fourth[0, 0]).all())


def _to_bytes(array: np.ndarray) -> NDArray[np.uint8]:
    """Scale 16 bits, and floats that reach no further than 1, to 8 bits."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind not in "fiu":
        raise FrameError(f"a frame's pixels must be integers or floats, not {array.dtype}")
    if array.dtype.kind == "u" and array.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    low, high = array.min(), array.max()
    slack = 1e-3  # resizing in floats overshoots by rounding
    if not -slack <= low <= high <= 255 + slack:
        raise FrameError(f"a frame's pixels must lie in 0 to 1 or 0 to 255, but these run from {low:g} to {high:g}")
    unit = array.dtype.kind == "f" and high <= 1 + slack
    return np.rint(array.astype(np.float32) * (255 if unit else 1)).astype(np.uint8)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise FrameError(f"a frame must have 1 to {MAX_PIXELS:,} pixels, not {width}x{height}")

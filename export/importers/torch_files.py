"""What `torch.save` writes, read without `torch.load`: the zip of PyTorch 1.6 and later, and the stream before it.

The pickle becomes plain data, in which a tensor is a `Record`. Only the tensors that an importer asks for are read, so
optimisers cost nothing, and the device that they were saved from does not matter.
"""

import io
import math
import mmap
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple, TypeVar

import msgspec
import torch
from msgspec import Meta
from torch import Tensor

from edgecap.errors import DataError
from edgecap.export.importers.pickles import Record, read_pickle

MOST_BYTES = 8 << 30

_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
_PARAMETERS = (
    "torch.nn.parameter.Parameter",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
)
_Count = Annotated[int, Meta(ge=0, le=MOST_BYTES)]
_Counts = Annotated[tuple[_Count, ...], Meta(max_length=4)]
_T = TypeVar("_T")


class _Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    start: int  # before 0.4, a storage could be a view into another


@contextmanager
def mapped(path: Path, most_bytes: int) -> Iterator[tuple[BinaryIO, mmap.mmap]]:
    """An open file, and its bytes."""
    if not path.is_file():
        raise DataError(f"there is no file {str(path)!r}")
    if not 0 < (size := path.stat().st_size) <= most_bytes:
        raise DataError(f"{str(path)!r} is " + (f"over the limit of {most_bytes >> 20:,} MiB" if size else "empty"))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield file, content


def checked(value: Any, kind: type[_T], what: str, strict: bool = True) -> _T:
    """Part of a pickle, as a type that is safe to use and to print."""
    try:
        return msgspec.convert(value, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise DataError(f"{what}: {str(error)[:200]}") from None


class TorchFile:
    """`content` is what was saved. Errors do not name the file: the caller does."""

    def __init__(self, file: BinaryIO, data: mmap.mmap) -> None:
        self._data = data
        self._types: dict[str, torch.dtype] = {}
        self._spans: dict[str, slice] = {}  # where each storage of a stream lies
        self._archive: zipfile.ZipFile | None = None
        self._read: dict[str, Tensor] = {}
        self._bytes_left = self._numbers_left = len(data)
        if data[257:262] == b"ustar":
            raise DataError("it is a tar archive; if it holds a checkpoint, unpack it first")
        with _damage():
            self.content = self._open_zip(file) if data[:4] == b"PK\x03\x04" else self._open_stream()

    def tensor(self, record: Any, name: str) -> Tensor:
        """A view of the file's numbers. All views together may hold no more numbers than the file has bytes."""
        if isinstance(record, Record) and record.name in _PARAMETERS and record.arguments:
            record = record.arguments[0]
        arguments = record.arguments if isinstance(record, Record) and record.name in _TENSORS else ()
        if not arguments or not isinstance(storage := arguments[0], _Storage):
            raise DataError(f"{name!r} is not a plain tensor")
        start, shape, strides = checked(arguments[1:4], tuple[_Count, _Counts, _Counts], f"the tensor {name!r}")
        self._numbers_left -= math.prod(shape)
        with _damage():
            if self._numbers_left < 0 or 0 in shape:
                raise ValueError(f"{name!r} is empty, or has more numbers than the file")
            numbers, start = self._numbers(storage), start + storage.start
            if start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= len(numbers):
                raise ValueError(f"{name!r} lies outside its storage")
        return numbers.as_strided(shape, strides, start)

    def _open_zip(self, file: BinaryIO) -> Any:
        self._archive = zipfile.ZipFile(file)
        names = self._archive.namelist()
        self._folder = next((name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), "")
        if not self._folder:
            raise DataError("it is a zip archive that `torch.save` did not write; unpack it first")
        if f"{self._folder}byteorder" in names and self._member("byteorder") != b"little":
            raise DataError("it was saved on a big-endian machine")
        return read_pickle(io.BytesIO(self._member("data.pkl")), self._persistent)

    def _member(self, name: str) -> bytes:
        assert self._archive is not None
        info = self._archive.getinfo(self._folder + name)
        self._bytes_left -= info.compress_size  # members may claim any size, and overlap
        if info.compress_type != zipfile.ZIP_STORED or self._bytes_left < 0:
            raise ValueError("a part of it is compressed or oversized, as `torch.save` never leaves one")
        return self._archive.read(info)

    def _open_stream(self) -> Any:
        """Five pickles, and then each storage after its length."""
        data = self._data
        if data[:1] != b"\x80" or read_pickle(data) != _MAGIC:
            raise DataError("it is neither a run's .safetensors checkpoint nor a file that `torch.save` wrote")
        _version, _machine, content, keys = (read_pickle(data, self._persistent) for _ in range(4))
        end = data.tell()
        for key in checked(keys, list[str], "its list of storages"):
            start = end + 8
            end = start + int.from_bytes(data[end:start], "little") * self._types[key].itemsize
            if end > len(data):
                raise ValueError("it ends among its tensors")
            self._spans[key] = slice(start, end)
        return content

    def _persistent(self, identifier: Any) -> Any:
        match identifier:
            case ("module", named, _, _):  # the class, its file and its source
                return named
            case ("storage", Record(name=name), str(key), _, _, *view) if name in _TYPES:
                start = checked(view[0][1], _Count, "a storage") if view and view[0] else 0
                return _Storage(key, self._types.setdefault(key, _TYPES[name]), start)
        return None

    def _numbers(self, storage: _Storage) -> Tensor:
        key = storage.key
        if key not in self._read:
            content = self._member(f"data/{key}") if self._archive else self._data[self._spans[key]]
            self._read[key] = torch.frombuffer(bytearray(content), dtype=storage.dtype)
        return self._read[key]


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except KeyError:
        raise DataError("it is damaged (a tensor's storage is missing, or of an unknown type)") from None
    except (ValueError, zipfile.BadZipFile, RuntimeError, EOFError, OSError, OverflowError) as error:
        raise DataError(f"it is cut off or damaged ({str(error)[:200]})") from None

import io
import os
import pickle
import tarfile
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgecap.errors import DataError
from edgecap.export.importers import pickles, read_foreign
from edgecap.export.importers.pickles import read_pickle
from edgecap.export.importers.torch_files import MOST_BYTES, TorchFile, mapped
from support import checkpoints
from support.checkpoints import saved, write_ruotianluo, write_sgrvinod

FORMATS = pytest.mark.parametrize("old", [True, False], ids=["old torch", "new torch"])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
)


class MakesFolder:
    """Python's unpickler would make the folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def tensor_in(content, tmp_path):
    (path := tmp_path / "tensor.pt").write_bytes(content)
    with mapped(path, MOST_BYTES) as opened:
        file = TorchFile(*opened)
        return file.tensor(file.content, "it")


@given(PLAIN, st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_plain_data_is_read_as_python_reads_it(value, protocol):
    assert read_pickle(io.BytesIO(pickle.dumps([value, value], protocol))) == [value, value]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_an_object_is_read_as_its_name_and_attributes(protocol):
    infos = checkpoints.ruotianluo_infos() | {"ordered": OrderedDict(a=1), "others": [{1}, frozenset(), bytearray(2)]}
    read = read_pickle(io.BytesIO(pickle.dumps(infos, protocol)))
    assert (read["opt"].name, read["opt"].state) == ("argparse.Namespace", vars(infos["opt"]))
    assert read["ordered"] == {"a": 1}


def test_python_2s_strings_and_ordered_dicts_are_read():
    content = b"ccollections\nOrderedDict\n((l(lS'caf\\xe9'\naU\x02\xff\x00aatR."
    assert read_pickle(io.BytesIO(content)) == {"café": "\xff\x00"}


@FORMATS
def test_no_code_runs_from_a_checkpoint_or_an_infos_file(old, tmp_path):
    code = MakesFolder(tmp_path / "ran")
    assert read_foreign(write_sgrvinod(tmp_path, checkpoints.sgrvinod_checkpoint() | {"epoch": code}, old)).encoder
    path, model = write_ruotianluo(tmp_path, old, id=code)
    assert read_foreign(path).decoder
    for content in saved(model.state_dict() | {"logit.bias": code}, old), pickle.dumps(code, 2):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"not a plain tensor|`torch\.save`"):
            read_foreign(path)
    assert not code.path.exists()
    pickle.loads(pickle.dumps(code))
    assert code.path.exists()


def test_the_tar_format_of_the_earliest_torch_is_refused_unread(tmp_path):
    (member := tmp_path / "pickle").write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with tarfile.open(tmp_path / "model.pth.tar", "w") as archive:
        archive.add(member, "pickle")
    with pytest.raises(DataError, match="tar archive"):
        read_foreign(tmp_path / "model.pth.tar")
    assert not (tmp_path / "ran").exists()


@FORMATS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_view_into_a_storage_is_read(dtype, old, tmp_path):
    view = torch.arange(60, dtype=dtype).view(6, 10)[2:, 1::3].T
    assert torch.equal(tensor_in(saved(torch.nn.Parameter(view), old), tmp_path), view)


@FORMATS
def test_a_tensor_cannot_be_larger_than_its_file(old, tmp_path):
    with pytest.raises(DataError, match="more numbers than the file"):
        tensor_in(saved(torch.zeros(1).expand(1 << 20, 1 << 20), old), tmp_path)


def test_a_compressed_member_is_not_inflated(tmp_path):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 20))
    with pytest.raises(DataError, match="compressed"):
        tensor_in(file.getvalue(), tmp_path)


@FORMATS
@pytest.mark.parametrize("share", [0, 0.001, 0.05, 0.5, 0.999])
def test_a_download_that_was_cut_off_is_named(share, old, tmp_path):
    path, _ = write_ruotianluo(tmp_path, old)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=r"model-best\.pth.*(cut off|empty)"):
        read_foreign(path)


@pytest.mark.parametrize(
    "content",
    [
        b"Nr\xff\xff\xff\x7f0",  # a memo of two billion places
        b"\x96" + (1 << 40).to_bytes(8, "little"),  # a terabyte of bytes
        b"})" + b"2\x86" * 200 + b"Ns0",  # a key that has 2 ** 200 parts to hash
        b"})" + b"\x85" * 20_000 + b"Ns0",  # a key that nests too deep for the C stack
    ],
    ids=["memo", "bytes", "wide key", "deep key"],
)
def test_a_small_pickle_costs_little(content):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            read_pickle(io.BytesIO(content + b"."))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_a_pickle_past_the_limit_of_steps_is_refused(monkeypatch):
    monkeypatch.setattr(pickles, "MOST_STEPS", 100)
    with pytest.raises(ValueError, match="limit of 100 steps"):
        read_pickle(io.BytesIO(pickle.dumps(list(range(101)))))

"""`auto` moves on from a back end whose library is missing or broken. By name, that is an error with the remedy."""

import sys
from importlib import metadata
from unittest import mock

import pytest

from edgecap import Captioner, EdgecapError
from edgecap.backends import BACKENDS
from support.cuda_shim import emulated_gpu
from support.engines import random_frame, tiny_engine
from support.tensorrt_host import installed


def test_without_triton_and_with_tensorrt_for_another_python_auto_takes_the_cpu(tmp_path, monkeypatch):
    engine, remedies = tiny_engine(), {"triton": ".[triton]", "tensorrt": "its build for this Python"}
    (tmp_path / "tensorrt.py").write_text("import tensorrt_for_another_python")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt", raising=False)
    monkeypatch.setattr(metadata, "version", mock.Mock(side_effect=metadata.PackageNotFoundError("triton")))
    but_cuda = {name: opener for name, opener in BACKENDS.items() if name != "cuda"}
    with emulated_gpu(2), installed(), mock.patch.dict(BACKENDS, but_cuda, clear=True):
        captioner = Captioner(engine)
        for name, remedy in remedies.items():
            with pytest.raises(EdgecapError) as raised:
                Captioner(engine, backend=name)
            assert remedy in str(raised.value) and remedy in captioner.passed_over[name]
    assert captioner.backend == "cpu" and captioner.caption(random_frame(0))

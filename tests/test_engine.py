import dataclasses
import gc
import json
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import edgecap
from edgecap.engine import load_engine
from edgecap.engine_file import digest
from edgecap.errors import BackendError, EngineError
from edgecap.export import export
from support.models import random_features, sharp_model


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """An engine with most kinds of op."""
    path = tmp_path_factory.mktemp("engine") / "model.edgecap"
    export(sharp_model("vass"), path, "int8")
    return path


def refusal(path):
    with pytest.raises(EngineError) as raised:
        edgecap.Captioner(path)
    assert "\n" not in str(raised.value) and repr(str(path)) in str(raised.value)
    return str(raised.value)


def rewrite(source, target, edit, version="1"):
    """Change an engine's content and give it the right checksum, as a faulty writer would."""
    tensors = {name: array.copy() for name, array in safetensors.numpy.load_file(source).items()}
    del tensors["checksum"]
    header = json.loads(tensors["header"].tobytes())
    edit(header, tensors)
    tensors["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    tensors["checksum"] = np.frombuffer(digest(tensors), np.uint8)
    safetensors.numpy.save_file(tensors, target, {"edgecap": version})
    return target


def test_saving_a_loaded_engine_gives_the_same_bytes(stored, tmp_path):
    load_engine(stored).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == stored.read_bytes()


def test_the_checksum_is_the_files_however_its_header_is_written(stored, tmp_path):
    for path in stored, rewrite(stored, tmp_path / "spaced", lambda *_: None):
        assert load_engine(path).checksum == safetensors.numpy.load_file(path)["checksum"].tobytes().hex()
    assert dataclasses.replace(load_engine(stored)).checksum == load_engine(stored).checksum


def test_saving_replaces_only_a_regular_file(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    for path, cause in ("pipe", "Not a regular file"), (".", "Is a directory"):
        with pytest.raises(EngineError, match=cause):
            load_engine(stored).save(path)
    assert (tmp_path / "pipe").is_fifo()


def test_a_dropped_captioner_frees_its_weights_without_a_collection(stored):
    gc.disable()
    try:
        captioner = edgecap.Captioner(stored, backend="cpu")
        weights = [weakref.ref(weight.values) for weight in captioner.engine.program.weights.values()]
        del captioner
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def test_a_missing_engine_names_the_embedded_ones(tmp_path):
    assert "no such file (the embedded engines are: base, nano" in refusal(tmp_path / "nope.edgecap")


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\xd8\xff\xe0 a photo", safetensors.numpy.save({"w": np.zeros(3)})],
    ids=["empty", "jpeg", "other"],
)
def test_a_foreign_file_is_not_an_engine(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert "not an edgecap engine" in refusal(tmp_path / "file")


def test_a_folder_or_a_pipe_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a file" in refusal(tmp_path) and "not a file" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize("kept", [0.001, 0.1, 0.999])
def test_a_cut_off_engine_is_refused(stored, kept, tmp_path):
    content = stored.read_bytes()
    (tmp_path / "cut").write_bytes(content[: int(len(content) * kept)])
    assert "cut off" in refusal(tmp_path / "cut")


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 << 30)
    assert "limit of 2 GiB" in refusal(tmp_path / "huge")


def test_a_later_format_asks_for_an_upgrade(stored, tmp_path):
    assert "upgrade edgecap" in refusal(rewrite(stored, tmp_path / "later", lambda *_: None, version="3"))


@settings(max_examples=200)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(stored, place, bit):
    content = bytearray(stored.read_bytes())
    content[int(place**3 * len(content))] ^= 1 << bit  # mostly near the start, where the structure is
    stored.with_name("flipped").write_bytes(content)
    refusal(stored.with_name("flipped"))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda header, _: header["vocabulary"]["words"].pop(), "vocabulary and the output layer"),
        (lambda header, _: header["vocabulary"].update(end=999), "special token"),
        (lambda header, _: header["program"]["ops"][0].update(op="system"), "system"),
        (lambda _, tensors: tensors.pop("weight/output.weight"), "'output.weight' is missing"),
        (lambda _, tensors: tensors.pop("check/words"), "lacks 'check/words'"),
        (lambda _, tensors: tensors["check/words"].fill(10**6), "check does not fit"),
        (lambda _, tensors: tensors["weight/output.bias"].fill(np.nan), "NaN"),
        (lambda _, tensors: tensors["weight/words_of_topic"].fill(-1), "outside the table"),
    ],
)
def test_wrong_content_under_a_right_checksum_is_refused(stored, edit, cause, tmp_path):
    assert cause in refusal(rewrite(stored, tmp_path / "wrong", edit))


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@settings(max_examples=300)
@given(st.randoms(use_true_random=True))
def test_a_garbled_program_gives_a_caption_or_a_clear_error(stored, random):
    def garble(header, tensors):
        (node, key), (other, its_key) = random.sample(list(places(header["program"])), 2)
        name = random.choice(sorted(tensors.keys() - {"header"}))
        match random.randrange(6):
            case 0:
                node.pop(key)
            case 1:
                node[key] = random.choice([0, -1, 2**40, "", None, [], True])
            case 2:
                tensors[name] = random.choice(
                    [tensors[name][:-1], tensors[name].T.copy(), tensors[name].astype(np.float64)]
                )
            case _:
                node[key] = json.loads(json.dumps(other[its_key]))

    try:
        with edgecap.Captioner(rewrite(stored, stored.with_name("garbled"), garble), backend="cpu") as captioner:
            assert captioner.decode(random_features(3, 24))
    except edgecap.EdgecapError as error:
        assert str(error) and "\n" not in str(error)


def test_a_back_end_that_misses_the_check_is_refused(stored):
    engine = load_engine(stored)
    wrong = dataclasses.replace(engine, check=dataclasses.replace(engine.check, scores=engine.check.scores + 1))
    with pytest.raises(BackendError, match="fails the engine's check"):
        edgecap.Captioner(wrong, backend="cpu")


@pytest.mark.parametrize(
    "source", ["nano", Path(__file__).parent / "stored/format-1/updown.edgecap"], ids=["nano", "old"]
)
def test_a_saved_copy_keeps_the_checksum(source, tmp_path):
    engine = load_engine(source)
    engine.save(tmp_path / "copy")
    assert load_engine(tmp_path / "copy").checksum == engine.checksum

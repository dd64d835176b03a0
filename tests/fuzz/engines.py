"""Engines whose structure is changed and whose checksum is right again. What loads is made to caption."""

import json
import os
from contextlib import closing, suppress
from typing import get_args
from unittest import mock

import numpy as np

from edgecap import Captioner
from edgecap.backends.cpu import CpuDecoder, native
from edgecap.engine import Engine, load_any_engine
from edgecap.engine_file import read_tensors, write_tensors
from edgecap.errors import BackendError
from edgecap.program import ops
from edgecap.search import Search
from fuzz.mutations import mutate_array, mutate_bytes, mutate_json


def read_seeds(folder):
    return [read_tensors(path) for path in sorted(folder.glob("*.edgecap"))]


def mutated(seed, folder, chance):
    tensors = {name: array for name, array in seed.items() if name not in ("checksum", "header")}
    header, path = json.loads(seed["header"].tobytes()), folder / "case.edgecap"
    if "program" in header:  # first, while the program is still whole
        for _ in range(chance.choice([0, 0, 1, 1, 3])):
            chance.choice([_insert_op, _insert_op, _rewire, _resize])(header["program"], tensors, chance)
    with np.errstate(all="ignore"):
        for _ in range(chance.choice([0, 1, 1, 1, 2, 4])):
            _mutate(header, tensors, chance)
    text = json.dumps(header).encode()
    tensors["header"] = np.frombuffer(mutate_bytes(text, chance) if chance.random() < 0.03 else text, np.uint8)
    write_tensors({name: np.array(array, order="C") for name, array in tensors.items()}, path)
    if chance.random() < 0.03:
        path.write_bytes(mutate_bytes(path.read_bytes(), chance))
    return path


def _mutate(header, tensors, chance):
    name = chance.choice(sorted(tensors))
    match chance.randrange(12):
        case 0 | 1 | 2:
            tensors[name] = mutate_array(tensors[name], chance)
        case 3 if chance.random() < 0.5 and len(tensors) > 1:
            del tensors[name]
        case 3:
            tensors[name] = tensors[chance.choice(sorted(tensors))]
        case 4 if "encoder/onnx" in tensors:
            tensors["encoder/onnx"] = np.frombuffer(mutate_bytes(tensors["encoder/onnx"].tobytes(), chance), np.uint8)
        case _:
            mutate_json(header, chance)


def _earlier(program, tensors, place):
    """The names that the op at `place` may read."""
    vectors = [name[7:] for name, array in sorted(tensors.items()) if name.startswith("weight/") and array.ndim == 1]
    written = [name for op in program["ops"][:place] for name in op["outputs"]]
    return [ops.FEATURES, *vectors, *written, *written, *(state["name"] for state in program["states"])]


def _rewire(program, tensors, chance):
    place = chance.randrange(len(program["ops"]))
    inputs = program["ops"][place]["inputs"]
    inputs[chance.randrange(len(inputs))] = chance.choice(_earlier(program, tensors, place))


def _insert_op(program, tensors, chance):
    """Pass an op's input through one more op, which gives programs that no architecture has."""
    place = chance.randrange(len(program["ops"]))
    inputs, fresh = program["ops"][place]["inputs"], f"new{len(program['ops'])}"
    which, other = chance.randrange(len(inputs)), chance.choice(_earlier(program, tensors, place))
    pair = chance.sample([inputs[which], other], 2)
    op = chance.choice(
        [
            {"op": "map", "inputs": [inputs[which]], "function": chance.choice(get_args(ops.Function))},
            {"op": "arithmetic", "inputs": pair, "operator": chance.choice(get_args(ops.Operator))},
            {"op": chance.choice(["mean", "concat"]), "inputs": [inputs[which]]},
        ]
    )
    program["ops"].insert(place, op | {"outputs": [fresh]})
    inputs[which] = fresh


def _resize(program, tensors, chance):
    """Change one size wherever it stands, so that the shapes may still agree."""
    old = chance.choice(sorted({size for array in tensors.values() for size in array.shape if size < 200}))
    new = chance.choice([1, 2, 3, 15, 16, 17, 31, 33, 63, 64, 65, 129])
    for name, array in tensors.items():
        tensors[name] = np.resize(array, [{old: new, 4 * old: 4 * new}.get(size, size) for size in array.shape])
    program["features"] = new if program["features"] == old else program["features"]


def use(path, chance):
    engine = load_any_engine(path)
    yield "loaded"
    yield from caption_with(engine, chance)


def caption_with(engine, chance):
    random = np.random.default_rng(chance.getrandbits(32))
    features = random.random((chance.choice([1, 2, 7, 17, 256]), engine.width), np.float32)
    beam, threads = chance.randint(1, 8), chance.choice([1, 1, 1, 2])
    with mock.patch.dict(os.environ, EDGECAP_ISA=chance.choice(native.instruction_sets())):
        if isinstance(engine, Engine):  # directly too, since a failed check would keep most changes from the search
            search = Search.of(engine.vocabulary, beam, max_words=chance.choice([1, 6, None]))
            with closing(CpuDecoder(engine.program, search, threads, len(features))) as decoder:
                yield "ran in C++"
                with suppress(BackendError):  # NaN
                    decoder.decode(features)
        with Captioner(engine, backend="cpu", beam=beam, threads=1) as captioner:
            captions = [captioner.decode(features)]
            if engine.encoder is not None:
                captions.append(captioner.caption(frame := random.integers(0, 256, (9, 11, 3), np.uint8)))
                if isinstance(engine, Engine) and chance.random() < 0.2:
                    captioner.explain(frame)
    assert all(caption.isprintable() and 0 <= caption.confidence <= 1 for caption in captions)
    yield "captioned"

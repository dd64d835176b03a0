"""Other projects' checkpoints, changed opcode by opcode. What is imported is exported and made to caption."""

import io
import json
import zipfile
from typing import NamedTuple

import torch

from edgecap.export import build_engine
from edgecap.export.importers import read_foreign
from fuzz.engines import caption_with
from fuzz.mutations import mutate_bytes, mutate_json, mutate_pickle, opcodes_of


class Seed(NamedTuple):
    name: str
    parts: dict  # of the checkpoint: each is bytes, or a pickle's opcodes
    zipped: bool
    words_name: str
    words: bytes


def read_seeds(folder):
    import timm  # noqa: F401 (export would import it in the first case, and be taken for a hang)

    return [_seed(next(each.glob("*.pth*"))) for each in sorted(folder.iterdir())]


def _seed(path):
    file, words = io.BytesIO(path.read_bytes()), next(each for each in path.parent.iterdir() if each != path)
    if zipped := zipfile.is_zipfile(path):
        with zipfile.ZipFile(file) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
        parts |= {name: opcodes_of(io.BytesIO(part)) for name, part in parts.items() if name.endswith(".pkl")}
    else:
        parts = {name: opcodes_of(file) for name in ("magic", "version", "machine", "data.pkl", "keys")}
        parts["storages"] = file.read()
    return Seed(path.name, parts, zipped, words.name, words.read_bytes())


def mutated(seed, folder, chance):
    parts = {name: part[:] for name, part in seed.parts.items()}
    words, raw = seed.words, False
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        name, kind = chance.choice(list(parts)), chance.randrange(10)
        if kind < 6:
            mutate_pickle(next(part for name, part in parts.items() if name.endswith("data.pkl")), chance)
        elif kind == 6 and isinstance(parts[name], list):
            mutate_pickle(parts[name], chance)
        elif kind == 6:
            parts[name] = mutate_bytes(parts[name], chance)
        elif kind == 7:
            raw = True
        else:
            words = _mutated_words(seed, chance)
    content = _joined(parts, seed.zipped)
    (folder / seed.words_name).write_bytes(words)
    (folder / seed.name).write_bytes(mutate_bytes(content, chance) if raw else content)
    return folder / seed.name


def _mutated_words(seed, chance):
    if chance.random() < 0.2:
        return mutate_bytes(seed.words, chance)
    if seed.words_name.endswith(".json"):
        mutate_json(tree := json.loads(seed.words), chance)
        return json.dumps(tree).encode()
    mutate_pickle(opcodes := opcodes_of(io.BytesIO(seed.words)), chance)
    return b"".join(opcodes)


def _joined(parts, zipped):
    parts = {name: b"".join(part) if isinstance(part, list) else part for name, part in parts.items()}
    if not zipped:
        return b"".join(parts.values())
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, part in parts.items():
            archive.writestr(zipfile.ZipInfo(name), part)
    return file.getvalue()


def use(path, chance):
    decoder, encoder, _ = read_foreign(path)
    yield "imported"
    with torch.no_grad():
        if encoder is not None:
            regions = encoder(torch.zeros(1, 256, 256, 3, dtype=torch.uint8))
            assert regions.shape == (1, encoder.spec.regions, decoder.settings.features)
    if chance.random() < 0.1:  # an export takes as long as some twenty imports
        yield from caption_with(build_engine(path, chance.choice(["fp32", "fp16", "int8"])), chance)

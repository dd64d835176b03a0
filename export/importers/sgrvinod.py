"""sgrvinod/a-PyTorch-Tutorial-to-Image-Captioning: a pickled encoder and decoder, with a word map in JSON."""

import json
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from edgecap.errors import DataError, SettingError
from edgecap.export.importers.modules import Modules
from edgecap.export.importers.parts import Imported, Named, Weights, beside, only, require_same_size
from edgecap.export.importers.resnet import PooledResNet
from edgecap.export.importers.torch_files import TorchFile, checked, mapped
from edgecap.training.models import create_model
from edgecap.training.models.imported import SgrvinodSat
from edgecap.vocabulary import SPECIAL_WORDS, Vocabulary

PROJECT = "sgrvinod/a-PyTorch-Tutorial-to-Image-Captioning"

_MOST_WORD_MAP_BYTES = 64 << 20
_SIDE = 256
_STEPS = 51  # where that project's search gives up


class _Dropout(Struct):
    p: Annotated[float, Meta(ge=0, lt=1)]


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and "encoder" in content and "decoder" in content


def convert(file: TorchFile, path: Path, words: Path | None) -> Imported:
    modules = Modules(file, file.content["decoder"], "decoder")
    modules.require("decoder.attention.relu", "ReLU")
    modules.require("decoder.sigmoid", "Sigmoid")
    modules.require("decoder.decode_step", "LSTMCell")
    named = _rename(modules.weights)
    modules.weights.require_all_taken()
    hidden, features = named["first_hidden.weight"].shape

    words = words or _find_word_map(path)
    vocabulary = _vocabulary(words, len(named["embed.weight"]))
    encoder = PooledResNet(Modules(file, file.content["encoder"], "encoder"), _SIDE)
    if encoder.width != features:
        raise DataError(f"its encoder gives regions {encoder.width} wide, but its decoder takes {features}")
    decoder = create_model(
        SgrvinodSat,
        vocabulary,
        features=features,
        hidden=hidden,
        embedding=named["embed.weight"].shape[1],
        dropout=modules.settings("decoder.dropout", _Dropout).p,
        attention=len(named["attention.score"]),
    )
    decoder.load_state_dict(named)
    return Imported(decoder.eval(), encoder.eval(), PROJECT)


def _rename(weights: Weights) -> Named:
    """Their weights under our names."""
    named = {"embed.weight": weights.take("decoder.embedding.weight", None, None)}
    words, embedding = named["embed.weight"].shape
    named |= weights.linear("decoder.init_h", "first_hidden", None, None)
    hidden, features = named["first_hidden.weight"].shape
    named |= weights.linear("decoder.init_c", "first_cell", hidden, features)
    key, query, score = (f"decoder.attention.{name}_att" for name in ("encoder", "decoder", "full"))
    named |= weights.attention(key, query, score, features, hidden)
    named |= weights.linear("decoder.f_beta", "gate", features, hidden)
    named |= weights.lstm("decoder.decode_step", "lstm", embedding + features, hidden)
    return named | weights.linear("decoder.fc", "output", words, hidden)


def _find_word_map(path: Path) -> Path:
    """`BEST_checkpoint_DATA.pth.tar` goes with `WORDMAP_DATA.json`."""
    data = path.name.removesuffix(".tar").removesuffix(".pth").partition("checkpoint_")[2] or "*"
    usual = path.with_name(f"WORDMAP_{data}.json")
    found = beside(path, "wordmap", ".json") + beside(path, "word_map", ".json")
    return only([each for each in found if each.name.lower() == usual.name.lower()] or found, "word map", usual)


def _vocabulary(path: Path, rows: int) -> Vocabulary:
    source = f"the word map {str(path)!r}"
    with mapped(path, _MOST_WORD_MAP_BYTES) as (file, _):
        try:
            numbers = checked(json.load(file), dict[str, int], source, strict=False)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{source} is not JSON: {error}") from None
    require_same_size(len(numbers), rows, source)
    if sorted(numbers.values()) != list(range(rows)):
        raise DataError(f"{source} must use each number from 0 to {rows - 1} once")
    if missing := [word for word in SPECIAL_WORDS if word not in numbers]:
        raise DataError(f"{source} lacks {missing[0]}")
    pad, start, end, unknown = (numbers[word] for word in SPECIAL_WORDS)
    words = tuple(sorted(numbers, key=numbers.__getitem__))
    try:
        return Vocabulary(words, pad, start, end, unknown, repeats=True, max_words=_STEPS)
    except SettingError as error:
        raise DataError(f"{source}: {error}") from None

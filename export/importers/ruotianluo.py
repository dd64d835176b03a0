"""`updown` of ruotianluo/ImageCaptioning.pytorch: a state dict, with its options and words in an infos pickle."""

import io
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta, Struct
from torch.nn import functional

from edgecap.errors import DataError, SettingError
from edgecap.export.importers.parts import Imported, Named, Weights, beside, only, require_same_size
from edgecap.export.importers.pickles import Record, read_pickle
from edgecap.export.importers.torch_files import TorchFile, checked, mapped
from edgecap.limits import MAX_WORDS
from edgecap.training.models import create_model
from edgecap.training.models.imported import MOST_OUTPUT_LAYERS, RuotianluoUpDown
from edgecap.vocabulary import Vocabulary

PROJECT = "ruotianluo/ImageCaptioning.pytorch"

_MOST_INFOS_BYTES = 256 << 20
_BOX_COLUMNS = 5
_LABEL = re.compile(r"-(best|\d+)$")  # what a checkpoint and its infos file both end in, unless they are the latest


class _Options(Struct, frozen=True):
    """The part of `opt` that the weights do not show. The defaults are that project's, for an `opt` that is older."""

    caption_model: Annotated[str, Meta(max_length=100)]
    drop_prob_lm: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    use_bn: Literal[0, 1, 2] = 0
    logit_layers: Annotated[int, Meta(ge=1, le=MOST_OUTPUT_LAYERS)] = 1
    use_box: int | bool = 0
    norm_att_feat: int | bool = 0
    norm_box_feat: int | bool = 0
    bos_idx: Literal[0] = 0
    eos_idx: Literal[0] = 0
    pad_idx: Literal[0] = 0
    unk_idx: int | None = None
    max_length: Annotated[int, Meta(ge=0)] | None = 20
    seq_length: Annotated[int, Meta(ge=1)] = 16


def recognises(content: Any) -> bool:
    """Any model of that project, so that one which is not `updown` can be refused by name."""
    names = _state_dict(content)
    return any(name.startswith(("core.", "_core.", "att_embed.", "module.core.")) for name in names)


def convert(file: TorchFile, path: Path, words: Path | None) -> Imported:
    records = {name.removeprefix("module."): record for name, record in _state_dict(file.content).items()}
    inside = {name.removeprefix("_"): records.pop(name) for name in ("_opt", "_vocab") if name in records}
    if inside and words is None:  # a Lightning checkpoint holds both, pickled into tensors of bytes
        source = "its own vocabulary"
        infos = {name: _unpickle(_as_file(file, record, name), source) for name, record in inside.items()}
    else:
        words = words or _find_infos(path)
        with mapped(words, _MOST_INFOS_BYTES) as (_, content):
            infos = _unpickle(content, source := f"the infos file {str(words)!r}")
    if not (isinstance(infos, dict) and isinstance(infos.get("opt"), Record) and "vocab" in infos):
        raise DataError(f"{source} lacks `opt` or `vocab`")
    options = checked(infos["opt"].state, _Options, f"an option in {source} is not supported")
    _require_supported(options)

    weights = Weights(file, records)
    named = _rename(weights, options)
    weights.require_all_taken()
    vocabulary = _vocabulary(checked(infos["vocab"], dict[str, str], source), options, source)
    require_same_size(len(vocabulary), len(named["embed.weight"]), source)
    hidden, features = named["project.weight"].shape
    decoder = create_model(
        RuotianluoUpDown,
        vocabulary,
        features=features,
        hidden=hidden,
        embedding=named["embed.weight"].shape[1],
        dropout=options.drop_prob_lm,
        attention=len(named["attention.score"]),
        norms=options.use_bn,
        output_layers=options.logit_layers,
    )
    decoder.load_state_dict(named)
    return Imported(decoder.eval(), None, PROJECT)


def _state_dict(content: Any) -> dict[str, Any]:
    content = content.get("state_dict", content) if isinstance(content, dict) else None
    return content if isinstance(content, dict) else {}


def _find_infos(path: Path) -> Path:
    """`model-best.pth` goes with `infos_ID-best.pkl`, and `model.pth` with `infos_ID.pkl`."""
    found, label = beside(path, "infos", ".pkl"), _label(path)
    matching = [each for each in found if _label(each) == label]
    return only(matching or found, "infos file", path.with_name(f"infos_*{label}.pkl"))


def _label(path: Path) -> str:
    return found[0] if (found := _LABEL.search(path.stem.lower())) else ""


def _as_file(file: TorchFile, record: Any, name: str) -> io.BytesIO:
    return io.BytesIO(file.tensor(record, name).to(torch.uint8).numpy().tobytes())


def _unpickle(content: Any, source: str) -> Any:
    try:
        return read_pickle(content)
    except ValueError as error:
        raise DataError(f"{source} is cut off, or is no pickle ({str(error)[:200]})") from None


def _require_supported(options: _Options) -> None:
    if options.caption_model not in ("updown", "topdown"):
        raise DataError(f"its caption_model is {options.caption_model!r}, and only 'updown' can be imported")
    # Such a model reads each region scaled to length 1, but the mean of the regions as they were.
    if options.norm_att_feat or (options.use_box and options.norm_box_feat):
        name = "norm_att_feat" if options.norm_att_feat else "norm_box_feat"
        raise DataError(f"it was trained with {name}, which is not supported: a step program has no square root")


def _rename(weights: Weights, options: _Options) -> Named:
    """Their weights under our names."""
    named = {"embed.weight": weights.take("embed.0.weight", None, None)}
    words, embedding = named["embed.weight"].shape
    named |= weights.linear(f"att_embed.{1 if options.use_bn else 0}", "project", None, None)
    hidden, features = named["project.weight"].shape
    for theirs, ours, width in [("att_embed.0", "before", features), ("att_embed.4", "after", hidden)][
        : options.use_bn
    ]:
        named[f"{ours}.scale"], named[f"{ours}.shift"] = weights.batch_norm(theirs, width)

    boxes = _BOX_COLUMNS if options.use_box else 0  # they end each region, and are no part of the mean
    named |= weights.linear("fc_embed.0", "project_mean", hidden, features - boxes)
    named["project_mean.weight"] = functional.pad(named["project_mean.weight"], (0, boxes))

    named |= weights.lstm("core.att_lstm", "visual", 2 * hidden + embedding, hidden)
    named["visual.weight_ih"] = named["visual.weight_ih"].roll(-hidden, 1)  # [language, mean, word]: ours has it last
    named |= weights.attention("ctx2att", "core.attention.h2att", "core.attention.alpha_net", hidden, hidden)
    named |= weights.lstm("core.lang_lstm", "language", 2 * hidden, hidden)

    deep = options.logit_layers - 1
    for number in range(deep):  # each is followed by a ReLU and a dropout
        named |= weights.linear(f"logit.{3 * number}", f"deep.{number}", hidden, hidden)
    return named | weights.linear(f"logit.{3 * deep}" if deep else "logit", "output", words, hidden)


def _vocabulary(numbered: dict[str, str], options: _Options, source: str) -> Vocabulary:
    """Their words are "1" to "N". 0 is the start, the end and the padding, and stands in for a missing UNK."""
    keys = [str(number) for number in range(1, len(numbered) + 1)]
    if missing := [key for key in keys if key not in numbered]:
        raise DataError(f"{source} has no word {missing[0]}")
    words = ("<end>", *(numbered[key] for key in keys))
    if any(word.endswith("@@") for word in words):
        raise DataError(f"{source} holds BPE pieces, which are not supported")
    unknown = len(words) - 1 if words[-1] == "UNK" else options.unk_idx or 0
    longest = min(options.max_length or options.seq_length, MAX_WORDS)
    try:
        return Vocabulary(words, pad=0, start=0, end=0, unknown=unknown, repeats=True, max_words=longest)
    except SettingError as error:
        raise DataError(f"{source}: {error}") from None

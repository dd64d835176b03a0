"""Image encoders: any timm model, and the kinds of model in `_HUB_ENCODERS` from the Hugging Face hub."""

import json
import re
from importlib import import_module
from pathlib import Path

import msgspec

from edgecap.errors import SettingError
from edgecap.hub import HubWeights, download, is_commit
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders.base import Encoder

__all__ = ["Encoder", "create_encoder", "hub_weights", "pinned"]

_HUB_ENCODERS = {"siglip": "SiglipEncoder", "detr": "DetrEncoder"}  # by `model_type`, which names the module too
_HUB_NAME = re.compile(r"([^:/@]+/[^:/@]+)(?:@(.+))?")
_TESTED_REVISIONS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "facebook/detr-resnet-50": "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
}


def create_encoder(config: EncoderConfig, download: bool = True, described_in: Path | None = None) -> Encoder:
    """The encoder that `config.name` names. The other arguments are those of `TimmEncoder`."""
    if (hub := hub_weights(config.name)) is None:
        from edgecap.training.encoders.timm_models import TimmEncoder

        return TimmEncoder(config, download, described_in)
    kind = json.loads(hub.file("config.json").read_bytes()).get("model_type")
    if kind not in _HUB_ENCODERS:
        kinds = " or ".join(_HUB_ENCODERS)
        raise SettingError(f"{hub.repository} is no {kinds} model; a timm model's name is hf-hub:{hub.repository}")
    if hub.repository in _TESTED_REVISIONS and kind not in hub.repository:
        raise SettingError(f"the folder of EDGECAP_WEIGHTS holds a {kind} model, and not {hub.repository}")
    if config.tuned_blocks or not config.pretrained:
        raise SettingError(f"{hub.repository} stays as published, so it takes neither tuned_blocks nor pretrained")
    encoder: Encoder = getattr(import_module(f"{__name__}.{kind}"), _HUB_ENCODERS[kind])(config, hub)
    return encoder


def hub_weights(name: str) -> HubWeights | None:
    """For `OWNER/NAME` or `OWNER/NAME@REVISION`, that model at one commit. None for a timm model's name."""
    if (match := _HUB_NAME.fullmatch(name)) is None:
        return None
    if Path(name).is_dir():
        raise SettingError(f"to take an encoder from the folder {name!r}, write local-dir:{name}")
    repository, revision = match[1], match[2] or _TESTED_REVISIONS.get(match[1])
    if not is_commit(revision):
        revision = download(repository, revision, "config.json").parent.name
    try:
        return msgspec.convert({"repository": repository, "revision": revision}, HubWeights)
    except msgspec.ValidationError:
        raise SettingError(f"{name!r} is not the name of a model on the hub") from None


def pinned(name: str) -> str:
    """A name that means the same weights for ever."""
    return name if (hub := hub_weights(name)) is None else f"{hub.repository}@{hub.revision}"

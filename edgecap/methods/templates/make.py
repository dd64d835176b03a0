"""An engine from a file of templates. It needs no torch, since the embedded engine has the detector's graph."""

import os

from edgecap.engine import UNCLEAR, Card, EncoderGraph, MethodEngine, load_any_engine
from edgecap.errors import SettingError
from edgecap.methods.templates.file import read_templates
from edgecap.methods.templates.method import Templates

_CARD = Card(
    data="Sentences from templates. The detector was trained by its authors on COCO 2017's boxes (Lin et al. 2014).",
    terms="The detector is facebook/detr-resnet-50, unchanged, from the Hugging Face hub (licence: Apache-2.0).",
)


def make_templates(source: str | os.PathLike[str], detector: EncoderGraph | None = None) -> MethodEngine:
    """`source` is a TOML file or a shipped set's name. `detector` is from `edgecap.export.templates`."""
    detector = detector or load_any_engine("templates").encoder
    assert detector is not None
    try:
        return MethodEngine(Templates(read_templates(source), {}, detector.check.size), detector, _CARD, UNCLEAR)
    except SettingError as error:
        raise SettingError(f"cannot use the templates {os.fspath(source)!r}: {error}") from None

"""What a `Captioner` says of a view that shows nothing."""

import pickle
from dataclasses import replace

import pytest

from edgecap import Captioner
from edgecap.errors import SettingError
from edgecap.view import LEAST_SIDE
from support.engines import tiny_engine, views


@pytest.mark.parametrize(
    ("stored", "asked", "said"),
    [
        ("nichts zu sehen", None, "nichts zu sehen"),
        ("nichts zu sehen", True, "nichts zu sehen"),
        ("nichts zu sehen", "check the lens", "check the lens"),
        ("nichts zu sehen", False, None),
        ("", None, None),
        ("", True, "the view is unclear"),
    ],
)
def test_the_argument_wins_over_the_engines_sentence(tmp_path, stored, asked, said):
    replace(tiny_engine(side=LEAST_SIDE), unclear=stored).save(tmp_path / "tiny.edgecap")
    captioner = pickle.loads(pickle.dumps(Captioner(tmp_path / "tiny.edgecap", backend="cpu", unclear=asked)))
    for flaw, caption in zip(views(), captioner.caption_batch(list(views().values())), strict=True):
        if flaw and said:
            assert (caption, caption.unclear, caption.confidence, caption.alternatives) == (said, flaw, 0, ())
        else:
            assert caption.unclear is None
            assert caption.words
            assert caption.confidence > 0


@pytest.mark.parametrize("unclear", ["", "  ", 1, ["dark"]])
def test_what_is_no_sentence_is_refused(unclear):
    with pytest.raises(SettingError, match="unclear must be"):
        Captioner(tiny_engine(), unclear=unclear)

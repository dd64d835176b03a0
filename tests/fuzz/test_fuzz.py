"""The first cases of each target, without the sanitizer."""

from collections import Counter

import pytest

from fuzz import checkpoints, engines
from fuzz.seeds import write_checkpoints, write_engines
from fuzz.worker import attempt


@pytest.mark.parametrize(
    ("target", "write", "cases"),
    [(engines, write_engines, 300), (checkpoints, write_checkpoints, 150)],
    ids=["engines", "checkpoints"],
)
def test_a_changed_file_captions_or_is_refused_in_one_line(target, write, cases, tmp_path, monkeypatch):
    (folder := tmp_path / "seeds").mkdir()
    monkeypatch.setenv("EDGECAP_WEIGHTS", str(folder))
    write(folder)
    seeds = target.read_seeds(folder)
    outcomes = Counter(attempt(target, seeds, tmp_path / "case", number) for number in range(cases))
    assert outcomes["refused"] and outcomes["captioned"]

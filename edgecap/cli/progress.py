"""The progress of `edgecap caption`."""

import sys
import threading
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from edgecap.sources.folders import photos_in
from edgecap.sources.names import Kind, expanded
from edgecap.stream import Result

_DELAY = 1.0  # seconds. A short job gets no bar, and does not wait for tqdm to load


class Progress:
    """A bar on a terminal: in photos, or in the seconds of a single video. What has no end gets none.

    Attributes:
        skipped: How many photos needed no caption.
    """

    def __init__(self, sources: list[str], kinds: list[Kind]) -> None:
        self.skipped = 0
        self._sources, self._kinds = sources, kinds
        self._wanted = sys.stderr.isatty() and not {Kind.CAMERA, Kind.URL, Kind.PIPELINE} & set(kinds)
        self._start, self._captioned = time.monotonic(), 0
        self._bar: Any = None

    def skip(self) -> bool:
        self.skipped += 1
        return True

    def advance(self, result: Result) -> None:
        self._captioned += 1
        if not self._wanted or time.monotonic() - self._start < _DELAY:
            return
        timed = self._kinds == [Kind.VIDEO] and result.duration
        done = int(result.time or 0) if timed else self._captioned + self.skipped
        if self._bar is None:
            from tqdm import tqdm

            total, unit = (round(result.duration or 0), "s") if timed else (None, "frame")
            self._bar = tqdm(desc="captioning", initial=done, total=total, unit=unit, leave=False, dynamic_ncols=True)
            if set(self._kinds) <= {Kind.PHOTO, Kind.FOLDER}:  # counting an archive must not hold up its captions
                threading.Thread(target=self._count, daemon=True).start()
        self._bar.update(done - self._bar.n)

    def hidden(self) -> AbstractContextManager[None]:
        """While a line is printed."""
        return nullcontext() if self._bar is None else self._bar.external_write_mode()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _count(self) -> None:
        folders = [source for source, kind in zip(self._sources, self._kinds, strict=True) if kind is Kind.FOLDER]
        photos = sum(1 for folder in folders for _ in photos_in(expanded(folder), Counter()))
        self._bar.total = self._kinds.count(Kind.PHOTO) + photos

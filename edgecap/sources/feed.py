"""A thread for each video, which decodes while the last frame is captioned, and keeps a live one fresh."""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import count

from edgecap.errors import FrameError
from edgecap.sources.shot import Shot
from edgecap.sources.video import Video, explained

Connect = Callable[[threading.Event], AbstractContextManager[Video]]  # given the event that is set on closing

_AHEAD = 4  # frames of a recording
_PAUSES = 0.25, 5.0  # seconds between attempts to reconnect: the first, which doubles, and the longest
_SETTLE, _CATCH_UP = 0.003, 0.5  # seconds; see `_catch_up`
_log = logging.getLogger("edgecap")
_series = count(1)


class Feed:
    """A recording gives every frame, through `recorded`. A live source gives its newest, through `newest`.

    A source that has never given a frame is an error, most often of its name or password. Once a live
    one has, it is tried again for as long as the feed is open.
    """

    def __init__(self, name: str, connect: Connect, changed: threading.Condition) -> None:
        """`changed` guards the frames in hand. Feeds that take turns share it."""
        self.live = False
        self._name, self._connect, self._changed = name, connect, changed
        self._ready: deque[Shot] = deque()
        self._video: Video | None = None
        self._series, self._frames, self._start = next(_series), 0, 0.0
        self._ended, self._stop = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="edgecap-feed", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a stream that is left open must still free its camera

    def recorded(self) -> Iterator[Shot]:
        """Every frame; or none, as soon as the source proves to be live."""
        while True:
            with self._changed:
                self._changed.wait_for(self._has_news)
                if self.live or not self._ready:
                    return
                shot = self._ready.popleft()
                self._changed.notify_all()
            yield shot

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._changed:
            self._stop.set()
            self._changed.notify_all()
        self._thread.join(1)  # one that waits for a silent network ends by itself, when that times out

    def _has_news(self) -> bool:
        return bool(self._ready) or self._ended

    def _take_newest(self) -> Shot | None:
        self._catch_up()
        with self._changed:
            return self._ready.pop() if self._ready else None

    def _catch_up(self) -> None:
        """Wait until the reader has to wait for data, which shows that no newer frame is queued behind the one in hand.

        Frames queue up while a connection opens, after a hiccup in the network, and while the consumer holds the GIL.
        """
        start = time.monotonic()
        while self._video and not self._ended and (now := time.monotonic()) - start < _CATCH_UP:
            if (since := self._video.waiting_since) is not None and now - max(since, start) >= _SETTLE:
                return
            time.sleep(_SETTLE / 2)

    def _run(self) -> None:
        try:
            self._read_and_reconnect()
        except FrameError as error:
            self._put(Shot(self._name, FrameError(f"cannot read {self._name!r}: {error}")))
        except Exception as error:  # raised again in the consumer's thread
            self._put(Shot(self._name, error))
        finally:
            with self._changed:
                self._ended = True
                self._changed.notify_all()

    def _read_and_reconnect(self) -> None:
        pause = 0.0
        while not self._stop.wait(pause):
            before, cause = self._frames, "it ended"
            try:
                if self._read(again=bool(pause)):
                    return
            except FrameError as error:
                if not self.live:
                    raise
                cause = str(error)
            if self._frames > before and not self._stop.is_set():  # once for each loss, and not for each attempt
                _log.warning("lost %r: %s; reconnecting", self._name, cause)
            pause = _PAUSES[0] if self._frames > before else min(2 * pause, _PAUSES[1])

    def _read(self, again: bool) -> bool:
        """One connection's frames. Returns whether there are no more to come."""
        with explained(), self._connect(self._stop) as video:
            self._video = video
            for frame, seconds in video.frames():
                if self._stop.is_set():
                    return True
                if again:
                    _log.info("reconnected to %r", self._name)
                    again = False
                if not self._frames:
                    self.live, self._start = video.live, time.monotonic()
                if self.live:  # by our clock, since the source's starts again with each connection
                    seconds = time.monotonic() - self._start
                known = not self.live and (seconds or 0) < (video.duration or 0)  # FFmpeg's estimate may prove short
                duration = video.duration if known else None
                self._put(Shot(self._name, frame, self._frames, seconds, duration, self.live, self._series))
                self._frames += 1
        return video.finished or not self.live

    def _put(self, shot: Shot) -> None:
        with self._changed:
            if self.live:
                self._ready.clear()
            self._changed.wait_for(lambda: len(self._ready) < _AHEAD or self._stop.is_set())
            self._ready.append(shot)
            self._changed.notify_all()


def newest(feeds: Iterable[Feed], changed: threading.Condition) -> Iterator[Shot]:
    """The newest frame of each live feed in turn, never one twice. One with nothing new holds up no other."""
    turns = deque(feeds)
    while turns:
        with changed:
            changed.wait_for(lambda: any(feed._has_news() for feed in turns))
            feed = next(feed for feed in turns if feed._has_news())
        turns.remove(feed)
        if shot := feed._take_newest():
            turns.append(feed)
            yield shot

"""CIDEr against latency, on the same photos, for edgecap's engines and a small vision-language model.

python benchmarks/captioners.py DATASET nano base gallery.edgecap smolvlm --plot docs/captioners.png

A captioner is an engine's name or path, `smolvlm`, or `smolvlm-tiled` (its default, slower setting). Captions and times
are kept in the results folder, and a run makes only those that it lacks. So `--steps caption` can run on a busy
machine, and `--steps time report` later on an idle one. To time again, delete the folder's `*.times.json`.
"""

import argparse
import hashlib
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import smolvlm
from tqdm import tqdm

from edgecap import Captioner, EdgecapError
from edgecap.benchmark.machine import System
from edgecap.benchmark.table import figure
from edgecap.benchmark.timing import timer, wait_until_idle
from edgecap.benchmark.workload import HEIGHT, WIDTH, sample_frames
from edgecap.engine import engine_path
from edgecap.files import replacing
from edgecap.frames import Frame
from edgecap.training.datasets import Photo, load_dataset
from edgecap.training.metrics import Scores
from edgecap.training.metrics.scores import Interval

STEPS = ("caption", "time", "report")
PEERS = {"smolvlm": "SmolVLM-256M", "smolvlm-tiled": "SmolVLM-256M, tiled"}
LEAST_SECONDS = 1  # of timed calls, so a fast captioner goes through the frames many times
SAVE_EVERY = 10  # photos


class Times(msgspec.Struct):
    cpu: str
    seconds: list[float]


class Row(NamedTuple):
    name: str
    peer: bool
    cider: float | None  # None until every photo has its caption
    interval: Interval | None
    words: float | None
    milliseconds: float | None


class Contender:
    """A captioner and its results. Their files are named by its content, so an engine that changes starts afresh."""

    def __init__(self, source: str, results: Path, threads: int) -> None:
        self.source, self.threads = source, threads
        if source in PEERS:
            content = repr((smolvlm.MODEL, smolvlm.CHOSEN, smolvlm.MOST_TOKENS)).encode()
        else:
            content = engine_path(source).read_bytes()
        self._stem = results / f"{Path(source).stem}-{digest(content)}"
        self._captions_file = Path(f"{self._stem}.captions.json")

    def caption(self, photos: Sequence[Photo]) -> None:
        captions = self._captions()
        if missing := [photo for photo in photos if key(photo) not in captions]:
            with self._opened() as caption:
                for done, photo in enumerate(tqdm(missing, self.source, leave=False, disable=None), 1):
                    captions[key(photo)] = str(caption(photo.path))
                    if done % SAVE_EVERY == 0 or done == len(missing):
                        save(self._captions_file, captions)

    def time(self, photos: Sequence[Photo]) -> None:
        if self.times(photos):
            return
        frames = [sample_frames(photo.path)[0] for photo in photos]
        seconds: list[float] = []
        with self._opened() as caption:
            wait_until_idle()
            caption(frames[0])
            while sum(seconds) < LEAST_SECONDS:
                seconds += [timer(partial(caption, frame))() for frame in frames]
        save(self._times_file(photos), Times(System(None).describe().cpu, seconds))

    def times(self, photos: Sequence[Photo]) -> Times | None:
        file = self._times_file(photos)
        return msgspec.json.decode(file.read_bytes(), type=Times) if file.exists() else None

    def row(self, photos: Sequence[Photo], timed: Sequence[Photo]) -> Row:
        name, times, known = PEERS.get(self.source, Path(self.source).stem), self.times(timed), self._captions()
        milliseconds = 1000 * statistics.median(times.seconds) if times else None
        if any(key(photo) not in known for photo in photos):
            return Row(name, self.source in PEERS, None, None, None, milliseconds)
        captions = [known[key(photo)] for photo in photos]
        scores = Scores(captions, [photo.captions for photo in photos])
        words = statistics.mean(len(caption.split()) for caption in captions)
        return Row(name, self.source in PEERS, scores.values["CIDEr"], scores.intervals()["CIDEr"], words, milliseconds)

    def _captions(self) -> dict[str, str]:
        file = self._captions_file
        return msgspec.json.decode(file.read_bytes(), type=dict[str, str]) if file.exists() else {}

    def _times_file(self, photos: Sequence[Photo]) -> Path:
        return Path(f"{self._stem}.{digest(repr((self.threads, *map(key, photos))).encode())}.times.json")

    @contextmanager
    def _opened(self) -> Iterator[Callable[[Frame], str]]:
        if self.source in PEERS:
            yield smolvlm.SmolVlm(self.threads, splitting=self.source == "smolvlm-tiled").caption
        else:
            with Captioner(self.source, backend="cpu", threads=self.threads) as captioner:
                yield captioner.caption


def key(photo: Photo) -> str:
    return str(photo.path.resolve())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:8]


def save(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_bytes(msgspec.json.format(msgspec.json.encode(value)))


def table(rows: Sequence[Row]) -> Iterator[str]:
    yield "| Captioner | CIDEr | 95% interval | Words | Median ms |\n|---|---:|---:|---:|---:|"
    for row in rows:
        quality = ["not scored", "", ""]
        if row.interval:
            quality = [f"{row.cider:.1f}", f"{row.interval.low:.0f} to {row.interval.high:.0f}", f"{row.words:.1f}"]
        yield f"| {' | '.join([row.name, *quality, figure(row.milliseconds) if row.milliseconds else 'not timed'])} |"


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    points = [row for row in rows if row.interval and row.milliseconds]
    if not points:
        sys.exit("nothing to plot: no captioner has both its captions and its times")
    picture = Figure((7, 4.2), dpi=130, layout="constrained")
    axes = picture.subplots()
    for name, peer, cider, (low, high), _, milliseconds in points:
        color = "#59636e" if peer else "#0969da"
        axes.errorbar(milliseconds, cider, [[cider - low], [high - cider]], fmt="o", color=color, capsize=3)
        axes.annotate(name, (milliseconds, cider), (8, 0), textcoords="offset points", va="center", color=color)
    powers = np.log10([row.milliseconds for row in points])
    axes.set(xscale="log", xlim=(10 ** (powers.min() - 0.3), 10 ** (powers.max() + 0.7)), ylim=(0, None))
    axes.set(xlabel=f"Milliseconds from a {WIDTH}x{HEIGHT} frame to text", ylabel="CIDEr, with its 95% interval")
    axes.set_title(title, loc="left", fontsize=9)
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#d8dee4")
    picture.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("dataset", help="a file of captions, or its folder")
    add("captioners", nargs="*", default=["nano", "base", "smolvlm"], help="(default: nano base smolvlm)")
    add("--split", default="val", help="(default: val)")
    add("--results", type=Path, default=Path("build/captioners"), metavar="DIR", help="(default: build/captioners)")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="(default: all)")
    add("--threads", type=int, default=2, help="(default: 2)")
    add("--timed", type=int, default=8, metavar="N", help="how many of the photos are timed (default: 8)")
    add("--plot", type=Path, metavar="FILE", help="where to draw the plot, which needs matplotlib")
    arguments = parser.parse_args()
    if arguments.timed < 1:
        parser.error("--timed must be at least 1")
    photos = load_dataset(arguments.dataset).split(arguments.split)
    timed = photos[: arguments.timed]
    contenders = [Contender(source, arguments.results, arguments.threads) for source in arguments.captioners]
    for contender in sorted(contenders, key=lambda each: each.source in PEERS):  # they load torch and retune malloc
        if "caption" in arguments.steps:
            contender.caption(photos)
        if "time" in arguments.steps:
            contender.time(timed)
    if "report" in arguments.steps:
        rows = [contender.row(photos, timed) for contender in contenders]
        cpus = sorted({times.cpu for contender in contenders if (times := contender.times(timed))})
        title = "; ".join([f"{len(photos):,} photos, {len(timed)} timed", *cpus, f"threads: {arguments.threads}"])
        print(title, "", *table(rows), sep="\n")
        if arguments.plot:
            plot(rows, title, arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except (EdgecapError, OSError) as error:
        sys.exit(str(error))

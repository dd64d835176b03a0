"""The process that tries cases, until its time is up or one of them kills it."""

import faulthandler
import importlib.util
import itertools
import json
import random
import resource
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from edgecap.errors import EdgecapError

MOST_MEMORY_MB = 2048
LARGEST_ALLOCATION_MB = 256
MOST_CPU_SECONDS = 10  # of one case. Waiting may take ten times as long


def attempt(target, seeds, case, number):
    """Make and try one case. Returns how far it came before any refusal."""
    case.mkdir(exist_ok=True)
    for earlier in case.iterdir():
        earlier.unlink()
    chance, reached = random.Random(number), "refused"
    path = target.mutated(chance.choice(seeds), case, chance)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # NumPy's, of the infinities that the cases are full of
            for stage in target.use(path, chance):
                reached = stage
    except EdgecapError as error:
        assert len(str(error).splitlines()) == 1, "the message is not one line"
        assert "memory" not in str(error) and "bad_alloc" not in str(error)
    return reached


def use_native(path):
    """Put another build of the compiled module in the place of the installed one."""
    from edgecap.kernels import cpu

    spec = importlib.util.spec_from_file_location(f"{cpu.__name__}.native", path)
    sys.modules[spec.name] = cpu.native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cpu.native)
    assert Path(importlib.import_module("edgecap.backends.cpu").native.__file__) == path


def work(name, folder, first, seconds):
    target = importlib.import_module(f"fuzz.{name}")
    seeds, outcomes, started = target.read_seeds(folder / "seeds"), Counter(), time.monotonic()

    def report(number):
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        progress = {"case": number, "outcomes": outcomes, "memory": memory, "started": started}
        (folder / "progress.json").write_text(json.dumps(progress))

    faulthandler.register(signal.SIGPROF, chain=True)  # say where, and then die of it
    for number in itertools.count(first):
        report(number)
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        faulthandler.dump_traceback_later(10 * MOST_CPU_SECONDS, exit=True)
        try:
            outcomes[attempt(target, seeds, folder / "case", number)] += 1
        except Exception:
            outcomes["finding"] += 1
            saved = shutil.copytree(folder / "case", folder / "findings" / str(number), dirs_exist_ok=True)
            (saved / "report.txt").write_text(traceback.format_exc(), errors="replace")
        if time.monotonic() - started > seconds:
            return report(number)
    return None


if __name__ == "__main__":
    use_native(Path(sys.argv[3]))
    work(sys.argv[1], Path(sys.argv[2]), int(sys.argv[4]), float(sys.argv[5]))

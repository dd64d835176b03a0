"""Fuzz on one core, with the C++ under AddressSanitizer. A finding is saved, and the run goes on with the next case.

A finding is a crash, any error but an `EdgecapError` of one line, or a case that passes a limit of `worker.py`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path

from fuzz.worker import LARGEST_ALLOCATION_MB, MOST_MEMORY_MB

ROOT = Path(__file__).parents[2]


def build_sanitized(folder):
    import pybind11

    flags = "-fsanitize=address -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS -O1 -g1"
    settings = {"SKBUILD": 1, "CMAKE_CXX_COMPILER": "g++", "CMAKE_CXX_FLAGS": flags}
    settings |= {"pybind11_DIR": pybind11.get_cmake_dir(), "Python_EXECUTABLE": sys.executable}
    for arguments in ["-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())], ["--build", folder]:
        subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    return next(folder.glob("native*.so"))


def sanitizing():
    """The sanitizer must be loaded first, and must find the C++ library then, or no exception can be thrown."""
    names = "libasan.so", "libstdc++.so"
    paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    limits = f"hard_rss_limit_mb={MOST_MEMORY_MB}:max_allocation_size_mb={LARGEST_ALLOCATION_MB}"
    return {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": f"detect_leaks=0:quarantine_size_mb=64:malloc_context_size=4:{limits}",
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=["engines", "checkpoints"])
    parser.add_argument("--seconds", type=float, default=600, help="spent on cases, without starting up")
    parser.add_argument("--first", type=int, default=0, help="a case follows from its number: repeat one with this")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "fuzz")
    arguments = parser.parse_args()
    module, folder = build_sanitized(arguments.out / "native"), (arguments.out / arguments.target).absolute()
    environment = os.environ | sanitizing() | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    environment |= {"EDGECAP_WEIGHTS": str(folder / "seeds")}
    shutil.rmtree(folder / "seeds", ignore_errors=True)
    (folder / "seeds").mkdir(parents=True)
    import_module("fuzz.seeds").WRITERS[arguments.target](folder / "seeds")

    number, left, outcomes, memory = arguments.first, arguments.seconds, Counter(), 0
    while left > 0:
        command = [sys.executable, "-m", "fuzz.worker", arguments.target, folder, module, str(number), str(left)]
        (folder / "progress.json").unlink(missing_ok=True)
        worker = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        if not (folder / "progress.json").exists():
            sys.exit(f"the worker did not start:\n{worker.stderr}")
        progress = json.loads((folder / "progress.json").read_text())
        outcomes.update(progress["outcomes"])
        number, memory = progress["case"] + 1, max(memory, progress["memory"])
        left -= time.monotonic() - progress["started"]
        if worker.returncode:
            outcomes["finding"] += 1
            saved = shutil.copytree(folder / "case", folder / "findings" / str(progress["case"]), dirs_exist_ok=True)
            (saved / "report.txt").write_text(f"{worker.stderr}\nexit status {worker.returncode}\n")
    print(f"{outcomes.total():,} cases: {dict(outcomes)}; at most {memory} MB in use")
    if outcomes["finding"]:
        sys.exit(f"the findings are in {folder / 'findings'}")


main()

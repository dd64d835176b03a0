"""`edgecap build`."""

import argparse
from contextlib import closing

from edgecap.backends import BACKENDS, opener_of
from edgecap.backends.gpu.cache import policy
from edgecap.cli import report
from edgecap.cores import default_threads
from edgecap.engine import DEFAULT_ENGINE, load_any_engine
from edgecap.files import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", nargs="?", metavar="ENGINE", help="the same as --engine")
    add("--engine", default=DEFAULT_ENGINE, help="an engine file or name (default: %(default)s)")
    add("--backend", default="auto", choices=["auto", *BACKENDS], help="(default: the fastest that works here)")
    add("--device", type=int, default=0, metavar="N", help="which GPU to build for (default: 0)")
    add("--beam", type=int, nargs="+", default=[3], metavar="K", help="each beam that will be used (default: 3)")
    parser.epilog = "Set EDGECAP_CACHE to choose the folder. It then works read-only, and on identical boards."


def run(arguments: argparse.Namespace) -> int:
    """Fails if there is a GPU and nothing could be built for it. Having none is a failure only for a named back end."""
    engine = load_any_engine(arguments.name or arguments.engine)
    rules, threads = {"min_words": 1, "max_words": None, "banned": ()}, default_threads()
    openers = {beam: opener_of(engine, {"beam": beam, **rules}, arguments.device, threads) for beam in arguments.beam}
    for beam, opener in openers.items():
        with policy("fill"):
            choice = opener(arguments.backend)
            with closing(choice.pipeline) as pipeline:
                pipeline.prepare_batches()
        if choice.backend == "cpu":
            reasons = dict.fromkeys(choice.passed_over.values())
            report("; ".join(["the cpu back end is in use, and needs no build", *reasons]))
            return 0 if all(reason.startswith("no NVIDIA") for reason in reasons) else 1
        if pipeline.encoder is not None and "TensorRT encoder" in choice.passed_over:
            report(f"the encoder stays on the CPU: {choice.passed_over['TensorRT encoder']}")
        encoder = f"; encoder: {pipeline.encoder.description}" if pipeline.encoder else ""
        print(f"beam {beam}: {choice.backend} ({pipeline.decoder.description}){encoder}")
    print(f"cache: {cache_folder('')}")
    return 0

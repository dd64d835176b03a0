"""Teach the embedded engine your own photos, and compare the two on photos that neither has seen.

    pip install ".[train]"
    python examples/fine_tune.py captions.csv --out runs/shop

`captions.csv` has the columns `image` and `caption`, and lies beside the photos. Fifty of them will do.
"""

import argparse
from pathlib import Path

import edgecap
from edgecap.export import export
from edgecap.training import train
from edgecap.training.datasets import load_dataset
from edgecap.training.metrics import score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for the run and its engine")
    parser.add_argument("--engine", default="nano", help="the engine to start from")
    parser.add_argument("--epochs", type=int, help="(default: more for fewer photos)")
    arguments = parser.parse_args()

    dataset = load_dataset(arguments.captions)  # a file without splits has a tenth of its photos set aside for the test
    unseen = dataset.split("test")
    settings = {"cross_entropy": {"epochs": arguments.epochs}} if arguments.epochs else {}
    train(dataset, arguments.out, settings, start=arguments.engine)
    tuned = arguments.out / "tuned.edgecap"
    export(arguments.out, tuned)

    for engine in (arguments.engine, tuned):
        with edgecap.Captioner(engine) as captioner:
            captions = captioner.caption_batch([photo.path for photo in unseen])
        cider = score(captions, [photo.captions for photo in unseen])["CIDEr"]
        print(f"{engine}: CIDEr {cider:.0f} on {len(unseen)} photos; {unseen[0].path.name}: {captions[0]}")


if __name__ == "__main__":
    main()

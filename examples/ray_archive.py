"""Caption an archive of photos with Ray Data, on one machine or a cluster, into Parquet files.

    pip install "ray[data]"
    python examples/ray_archive.py photos/ captions/ --workers 8
    python examples/ray_archive.py s3://bucket/photos s3://bucket/captions --workers 4 --gpu

Each row has `path`, `caption`, `confidence` and `error`. A photo that cannot be read gets an error, and the rest go on.
On a cluster, every machine needs edgecap, and must reach both folders and the engine.
"""

import argparse
from typing import Any

import edgecap
from edgecap.errors import FrameError

ENDINGS = ["jpg", "jpeg", "png", "webp", "avif", "heic", "heif", "tif", "tiff", "bmp", "gif"]


class CaptionPhoto:
    """Ray makes one of these in each worker, so the engine is loaded there once."""

    def __init__(self, engine: str, backend: str) -> None:
        self.captioner = edgecap.Captioner(engine, backend=backend, threads=1)  # Ray gives each worker one core

    def __call__(self, photo: dict[str, Any]) -> dict[str, Any]:
        try:
            caption = self.captioner.caption(photo["bytes"])
        except FrameError as error:
            return {"path": photo["path"], "caption": "", "confidence": 0.0, "error": str(error)}
        return {"path": photo["path"], "caption": str(caption), "confidence": caption.confidence, "error": ""}


def main() -> None:
    import ray

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("out")
    parser.add_argument("--engine", default="nano")
    parser.add_argument("--workers", type=int, default=1, help="fewer than the cores, since writing needs one")
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    arguments = parser.parse_args()

    photos = ray.data.read_binary_files(arguments.photos, include_paths=True, file_extensions=ENDINGS)
    captions = photos.map(
        CaptionPhoto,
        fn_constructor_args=(arguments.engine, "cuda" if arguments.gpu else "cpu"),
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        num_cpus=1,
        num_gpus=int(arguments.gpu),
    )
    captions.write_parquet(arguments.out, mode=ray.data.SaveMode.ERROR)  # a second run must not add each row again


if __name__ == "__main__":
    main()

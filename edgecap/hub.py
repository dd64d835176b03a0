"""Other people's unchanged weights, which an engine names and does not hold."""

import json
import logging
import math
import os
import re
from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from safetensors import SafetensorError, safe_open

from edgecap.errors import EngineError

WEIGHTS_FILE = "model.safetensors"

_COMMIT = r"^[0-9a-f]{40}\Z"
_log = logging.getLogger("edgecap")


class HubWeights(Struct, frozen=True, forbid_unknown_fields=True):
    """A model on the Hugging Face hub, and those of its tensors that an encoder's graph leaves out."""

    repository: Annotated[str, Meta(pattern=r"^\w[\w.-]{0,95}/\w[\w.-]{0,95}\Z")]
    revision: Annotated[str, Meta(pattern=_COMMIT)]
    tensors: tuple[str, ...] = ()

    def file(self, name: str, folder: Path | None = None) -> Path:
        """One of the model's files: from `folder` or `EDGECAP_WEIGHTS` if there is one, or else downloaded once."""
        if folder is None and not os.environ.get("EDGECAP_WEIGHTS"):
            return download(self.repository, self.revision, name)
        folder = (folder or Path(os.environ["EDGECAP_WEIGHTS"])).expanduser()
        places = [folder / self.repository.partition("/")[2] / name, folder / name, folder]
        if found := next((path for path in places if path.name == name and path.is_file()), None):
            return found
        raise EngineError(f"{str(folder)!r} has no {name} of {self.repository}; to get it, run {self._command(folder)}")

    def is_here(self) -> bool:
        """Whether reading the weights would download nothing."""
        return bool(os.environ.get("EDGECAP_WEIGHTS") or _cached(self.repository, self.revision, WEIGHTS_FILE))

    def read(self, folder: Path | None = None) -> dict[str, np.ndarray]:
        """The tensors, mapped from the file. Unlike safetensors' copies, they take memory only while they are read."""
        path = self.file(WEIGHTS_FILE, folder)
        try:
            with safe_open(path, "np"):  # which checks every offset
                content = np.memmap(path, np.uint8, "c")
        except (SafetensorError, OSError) as error:
            raise EngineError(f"{str(path)!r} is cut off or damaged ({error}); delete it, and get it again") from None
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        listing = json.loads(content[8:start].tobytes())
        tensors = {}
        for name in self.tensors:
            if (entry := listing.get(name, {})).get("dtype") != "F32":
                raise EngineError(f"{str(path)!r} is not {self.repository}: it has no float32 tensor {name!r}")
            values = np.frombuffer(content.data, "<f4", math.prod(entry["shape"]), start + entry["data_offsets"][0])
            tensors[name] = values.reshape(entry["shape"])
        return tensors

    def _command(self, folder: Path) -> str:
        return f"`hf download {self.repository} --revision {self.revision} --local-dir {folder}`"


def is_commit(revision: str | None) -> bool:
    return re.match(_COMMIT, revision or "") is not None


def download(repository: str, revision: str | None, name: str) -> Path:
    """The file in the hub client's cache. For a commit that is already there, nothing touches the network."""
    if is_commit(revision) and (cached := _cached(repository, revision, name)):
        return cached  # `hf_hub_download` would call the hub even so, for its telemetry
    from huggingface_hub import hf_hub_download

    if name == WEIGHTS_FILE:
        _log.info("downloading %s from the Hugging Face hub, once", repository)
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client, its transports and the disk raise many kinds
        cause = " ".join(str(error).split()).partition(". ")[0].rstrip(".")
        remedy = f"or copy its {name} into a folder, and name that with EDGECAP_WEIGHTS"
        raise EngineError(f"cannot download {repository} ({cause}); try again with a network, {remedy}") from error


def _cached(repository: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, name, revision=revision)
    return Path(found) if isinstance(found, str) else None

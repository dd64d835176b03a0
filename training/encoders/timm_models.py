"""Any timm model as an image encoder: pixels in, regions out."""

from pathlib import Path, PurePath
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.models import group_parameters, parse_model_name
from timm.models.vgg import VGG
from torch import Tensor

from edgecap.engine import EncoderSpec
from edgecap.errors import SettingError
from edgecap.frames import Preprocessing
from edgecap.limits import MAX_REGIONS
from edgecap.training.config import EncoderConfig
from edgecap.training.encoders.base import Encoder, pooling


class TimmEncoder(Encoder):
    """Only its last `tuned_blocks` blocks take gradients."""

    mean: Tensor
    deviation: Tensor
    pooling: Tensor | None

    def __init__(self, config: EncoderConfig, download: bool = True, described_in: Path | None = None) -> None:
        """Without `download` the weights are random, for the caller to replace.

        `described_in` is a folder whose `config.json` is this encoder's `description`, to use in place of its source.
        """
        super().__init__(config)
        self.model = _create(config, config.pretrained and download, described_in)
        for name, key in ("mean", "mean"), ("deviation", "std"):
            self.register_buffer(name, 255 * torch.tensor(self.model.pretrained_cfg[key]).view(1, 3, 1, 1))
        self.eval().requires_grad_(False)
        blank = torch.zeros(1, config.side, config.side, 3, dtype=torch.uint8)
        try:
            cells = self._cells(self._trunk(blank)).shape[1]
            self.register_buffer("pooling", pooling(cells, config), persistent=False)
            _, regions, self.width = self(blank).shape
        except (RuntimeError, AssertionError) as error:
            raise SettingError(f"{config.name} cannot read {config.side}-pixel photos: {error}") from error
        if regions > MAX_REGIONS:
            raise SettingError(f"{config.name} gives {regions} regions, over {MAX_REGIONS}; set encoder.grid")
        name = PurePath(config.name).name if config.name.startswith("local-dir:") else config.name
        self.spec = EncoderSpec(name, Preprocessing(config.side), regions)
        if config.pretrained:
            licence = self.model.pretrained_cfg.get("license") or "not stated"
            self.terms = f"The encoder derives from timm's {name} (licence: {licence})."
        if config.tuned_blocks:
            self._unfreeze(config.tuned_blocks, blank)

    def forward(self, pixels: Tensor) -> Tensor:
        whole = self._trunk(pixels)
        if self.config.head and self.config.grid == 1:
            return self.model.forward_head(whole, pre_logits=True)[:, None]
        regions = self._cells(whole)  # [batch, cells, channels]
        if self.pooling is not None:
            regions = self.pooling @ regions
        # A transformer's head only picks or pools tokens, and VGG's needs the whole map.
        if not self.config.head or whole.ndim == 3 or isinstance(self.model, VGG):
            return regions
        _, count, channels = map(int, regions.shape)
        alone = regions.reshape((-1, 1, 1, channels) if self._channels_last else (-1, channels, 1, 1))
        headed = self.model.forward_head(alone, pre_logits=True)  # [batch * regions, width]
        return headed.reshape(-1, count, int(headed.shape[1]))

    def description(self) -> bytes | None:
        """The `config.json` that gives the architecture of a model from a folder or the hub. timm's own need none."""
        source, place = parse_model_name(self.config.name)
        if source == "hf-hub":
            repository, _, revision = place.partition("@")
            return Path(hf_hub_download(repository, "config.json", revision=revision or None)).read_bytes()
        return Path(place, "config.json").read_bytes() if source == "local-dir" else None

    @property
    def _channels_last(self) -> bool:
        return getattr(self.model, "output_fmt", "NCHW") == "NHWC"

    def _trunk(self, pixels: Tensor) -> Tensor:
        return self.model.forward_features((pixels.float().permute(0, 3, 1, 2) - self.mean) / self.deviation)

    def _cells(self, whole: Tensor) -> Tensor:
        """A map or a sequence of tokens as [batch, cells, channels]."""
        if whole.ndim == 3:
            return whole[:, getattr(self.model, "num_prefix_tokens", 0) :]
        return (whole if self._channels_last else whole.permute(0, 2, 3, 1)).flatten(1, 2)

    def _unfreeze(self, count: int, blank: Tensor) -> None:
        """Blocks are timm's layer groups, without those that the regions never pass through."""
        parameters = dict(self.model.requires_grad_(True).named_parameters())
        with torch.enable_grad():
            gradients = torch.autograd.grad(self(blank).sum(), list(parameters.values()), allow_unused=True)
        used = {name for name, gradient in zip(parameters, gradients, strict=True) if gradient is not None}
        groups = group_parameters(self.model, self.model.group_matcher(coarse=False))
        blocks = [block for _, names in sorted(groups.items()) if (block := used.intersection(names))]
        tuned = set().union(*blocks[-count:])
        for name, parameter in parameters.items():
            parameter.requires_grad_(name in tuned)


def _create(config: EncoderConfig, pretrained: bool, described_in: Path | None) -> Any:
    name = config.name if described_in is None else f"local-dir:{described_in}"
    try:
        published = timm.models.get_pretrained_cfg(config.name) if timm.is_model(config.name) else None
        sized: dict[str, Any] = {"img_size": config.side} if published and published.fixed_input_size else {}
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **sized)
    except Exception as error:  # timm and the hub's client raise many kinds
        remedy = "name another with --encoder, or a downloaded copy with --encoder local-dir:FOLDER"
        cause = " ".join(str(error).split()).rstrip(".")
        raise SettingError(f"cannot load the encoder {config.name!r} from timm ({cause}); {remedy}") from error

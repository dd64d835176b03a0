"""The decoders of other projects, as `edgecap.export.importers` fills them. Each says how it differs from ours."""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from edgecap.training.layers import Attention, Regions, mean_over_regions
from edgecap.training.models import sat, updown
from edgecap.training.models.base import Settings, Width
from edgecap.vocabulary import Vocabulary

MOST_OUTPUT_LAYERS = 8


class _Rescale(nn.Module):
    """A batch norm whose statistics stay fixed.

    Folded into the next matrix, the huge scale of a channel that never fires would leave int8 no steps for the others.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.shift = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale + self.shift


class RuotianluoSettings(Settings, frozen=True, kw_only=True):
    attention: Width = 512
    norms: Literal[0, 1, 2] = 0  # `use_bn`: the regions are normalised before their projection, and with 2 after it too
    output_layers: Annotated[int, Meta(ge=1, le=MOST_OUTPUT_LAYERS)] = 1  # `logit_layers`


class RuotianluoUpDown(updown.UpDown):
    """`updown`, with a ReLU after the embedding, and a mean that is taken first and has its own projection."""

    architecture = "ruotianluo-updown"
    settings_type = RuotianluoSettings

    def __init__(self, vocabulary: Vocabulary, settings: RuotianluoSettings) -> None:
        super().__init__(vocabulary, settings)
        width, hidden = settings.features, settings.hidden
        self.attention = Attention(hidden, hidden, settings.attention)
        self.project_mean = nn.Linear(width, hidden)
        self.before = _Rescale(width) if settings.norms >= 1 else nn.Identity()
        self.after = _Rescale(hidden) if settings.norms == 2 else nn.Identity()
        self.deep = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(settings.output_layers - 1))

    def prepare(self, features: Tensor, mask: Tensor | None = None) -> tuple[updown.State, updown.Memory]:
        regions = self.after(self.dropout(self.project(self.before(features)).relu()))  # [batch, regions, hidden]
        mean = self.dropout(self.project_mean(mean_over_regions(features, mask)).relu())  # [batch, hidden]
        state = updown.State(self.visual.zeros(features), self.language.zeros(features))
        return state, updown.Memory(self.attention.read(regions, mask), mean)

    def step(self, word: Tensor, state: updown.State, memory: updown.Memory) -> tuple[Tensor, updown.State]:
        visual, seen = self.see(self.dropout(self.embed(word).relu()), state, memory)
        language = self.language(seen, state.language)
        return language[0], updown.State(visual, language)

    def finish(self, vector: Tensor) -> Tensor:
        for layer in self.deep:
            vector = layer(self.dropout(vector)).relu()
        return self.dropout(vector)


class SgrvinodSettings(sat.SatSettings, frozen=True, kw_only=True):
    attention: Width = 512


class SgrvinodSat(sat.Sat):
    """`sat`, with ReLU in its attention, and a first state that is linear in the mean region."""

    architecture = "sgrvinod-sat"
    settings_type = SgrvinodSettings

    def __init__(self, vocabulary: Vocabulary, settings: SgrvinodSettings) -> None:
        super().__init__(vocabulary, settings)
        self.attention = Attention(settings.features, settings.hidden, settings.attention, "relu", settings.hard)

    def prepare(self, features: Tensor, mask: Tensor | None = None) -> tuple[sat.State, Regions]:
        mean = mean_over_regions(features, mask)
        first = self.first_hidden(mean), self.first_cell(mean)
        state = sat.State(first, features.new_zeros(features.shape[:2]), features.new_zeros(len(features)))
        return state, self.attention.read(features, mask)

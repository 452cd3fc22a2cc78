"""A small denoiser for vector data, with the call of `UNet2DModel`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from ..formats import FORMAT_VERSION, check_format_version

TIME_FEATURES = 64
FIRST_GAIN = 3.0


class VectorDenoiser(ModelMixin, ConfigMixin):
    """A residual perceptron. It works on standardized vectors: `data = data_mean + data_std * sample`.

    Args:
        data_range: The least and the greatest value of each coordinate, which samples are kept between.
        float64: Whether the data needs that precision.
        columns: Those of a table. The mean and the deviation are then of their normal scores.
    """

    @register_to_config
    def __init__(
        self,
        data_mean: Sequence[float],
        data_std: Sequence[float],
        width: int = 128,
        depth: int = 3,
        num_class_embeds: int | None = None,
        format_version: int = FORMAT_VERSION,
        data_range: Sequence[Sequence[float]] | None = None,
        float64: bool = False,
        columns: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.time_embedding = TimestepEmbedding(TIME_FEATURES, width)
        self.class_embedding = nn.Embedding(num_class_embeds, width) if num_class_embeds else None
        self.first = nn.Linear(len(data_mean), width)
        self.conditions = nn.ModuleList(nn.Linear(width, 2 * width) for _ in range(depth))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)) for _ in range(depth)
        )
        self.last = nn.Linear(width, len(data_mean))
        # The best denoiser of a symmetric coordinate is odd, and about zero, SiLU's odd part is a straight line. From
        # the usual small start, the net fits that line, which draws a Gaussian, and has almost no gradient to leave it.
        with torch.no_grad():
            self.first.weight.mul_(FIRST_GAIN)
            self.first.bias.normal_()

    @property
    def units(self) -> tuple[Sequence[float], Sequence[float]]:
        return self.config.data_mean, self.config.data_std

    def forward(self, sample: Tensor, timestep: Tensor | float, class_labels: Tensor | None = None) -> UNet2DOutput:
        timesteps = torch.as_tensor(timestep, device=sample.device).expand(len(sample))
        embedding = self.time_embedding(get_timestep_embedding(timesteps, TIME_FEATURES).to(sample.dtype))
        if self.class_embedding is not None:
            embedding = embedding + self.class_embedding(class_labels)
        hidden = self.first(sample)
        for condition, block in zip(self.conditions, self.blocks, strict=True):
            scale, shift = condition(nn.functional.silu(embedding)).chunk(2, dim=1)
            hidden = hidden + block(torch.addcmul(shift, hidden, 1 + scale))
        return UNet2DOutput(self.last(hidden))

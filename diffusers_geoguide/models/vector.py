"""A small denoiser for vector data, with the call of `UNet2DModel`."""

from collections.abc import Sequence

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding, get_timestep_embedding
from diffusers.models.unets.unet_2d import UNet2DOutput
from torch import Tensor, nn

from ..formats import FORMAT_VERSION, check_format_version

TIME_FEATURES = 64


class VectorDenoiser(ModelMixin, ConfigMixin):
    """A residual perceptron. It works on standardized vectors: `data = data_mean + data_std * sample`."""

    @register_to_config
    def __init__(
        self,
        data_mean: Sequence[float],
        data_std: Sequence[float],
        width: int = 128,
        depth: int = 3,
        num_class_embeds: int | None = None,
        format_version: int = FORMAT_VERSION,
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

"""The manifold-defining nets. Each gives one output for every class, from a noisy sample and its level."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from ..formats import FORMAT_VERSION, check_format_version
from ..process import per_sample

# Of the soft maximum over a class's kinds. Lower, each sample follows its own kind further, and is less often right.
KIND_TEMPERATURE = 2.0
LEAST_SPREAD = 0.02


class NoiseModulation(nn.Module):
    """Scale and shift the channels of `[batch, channels, ...]` by a function of `log sigma`, then activate."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 2 * channels))

    def forward(self, hidden: Tensor, log_sigma: Tensor) -> Tensor:
        embedding = self.embed(log_sigma[:, None].to(hidden.dtype))
        scale, shift = embedding.view(*embedding.shape, *[1] * (hidden.ndim - 2)).chunk(2, dim=1)
        return nn.functional.silu(torch.addcmul(shift, hidden, 1 + scale))


class NumberReader(nn.Module):
    """Reads standardized numbers, and says how far off it is at each noise level: `[batch, 2 * numbers]`."""

    def __init__(self, size: int, count: int, hidden_size: int = 96) -> None:
        super().__init__()
        self.hidden, self.modulate = nn.Linear(size, hidden_size), NoiseModulation(hidden_size)
        self.out = nn.Linear(hidden_size, count)
        self.log_spread = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, count))

    def forward(self, inputs: Tensor, log_sigma: Tensor) -> Tensor:
        # These factors suit a wide layer, and a logarithm, to the rate that the classes are learned at.
        hidden = self.modulate(self.hidden(inputs) * min(64 / inputs.shape[1], 1) ** 0.5, log_sigma)
        spreads = (4 * self.log_spread(log_sigma[:, None].to(hidden.dtype)).float()).exp() + LEAST_SPREAD
        return torch.cat([self.out(hidden).float(), spreads], 1)


class ManifoldNet(ModelMixin, ConfigMixin):
    """What the two forms share. `config.objective` says whether the outputs are logits or equation 17's `F`."""

    def split(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Those for the classes, then the readings of the numbers, and then their spreads."""
        count = self.config.num_numbers
        return outputs.split([outputs.shape[1] - 2 * count, count, count], 1)

    def _with_numbers(self, logits: Tensor, inputs: Tensor, log_sigma: Tensor) -> Tensor:
        return torch.cat([logits, self.reader(inputs, log_sigma)], 1) if self.config.num_numbers else logits


class FeatureManifoldNet(ManifoldNet):
    """A small head on the frozen denoiser's own activations. `noise_scale` is the unit in which it reads `sigma`.

    It has `num_kinds` outputs for each class, and the class's logit is their soft maximum.
    """

    feature_mean: Tensor
    feature_std: Tensor

    @register_to_config
    def __init__(
        self,
        taps: Sequence[str],
        num_features: int,
        num_classes: int,
        noise_scale: float,
        grid: int = 1,
        hidden_size: int = 256,
        dropout: float = 0.6,
        objective: str = "margin",
        format_version: int = FORMAT_VERSION,
        num_kinds: int = 1,
        input_dropout: float | None = None,
        num_numbers: int = 0,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_buffer("feature_mean", torch.zeros(num_features))
        self.register_buffer("feature_std", torch.ones(num_features))
        self.drop, self.thin = nn.Dropout(dropout), nn.Dropout(dropout if input_dropout is None else input_dropout)
        self.hidden = nn.Linear(num_features, hidden_size)
        self.modulate = NoiseModulation(hidden_size)
        self.out = nn.Linear(hidden_size, num_classes * num_kinds)
        if num_numbers:
            self.reader = NumberReader(num_features, num_numbers)

    def forward(self, features: Tensor, sigma: Tensor, temperature: float | None = KIND_TEMPERATURE) -> Tensor:
        """A logit for each class, or with no `temperature` for each kind."""
        standardized = ((features - self.feature_mean) / self.feature_std).to(self.feature_mean.dtype)
        log_sigma = (sigma / self.config.noise_scale).log()
        logits = self.out(self.drop(self.modulate(self.hidden(self.thin(standardized)), log_sigma))).float()
        if temperature is not None and self.config.num_kinds > 1:
            logits = (logits / temperature).unflatten(1, (-1, self.config.num_kinds)).logsumexp(2) * temperature
        return self._with_numbers(logits, standardized, log_sigma)


class StandaloneManifoldNet(ManifoldNet):
    """A net on the noisy sample itself: convolutional for images, and a perceptron for vectors and tiny images."""

    @register_to_config
    def __init__(
        self,
        sample_shape: Sequence[int],
        num_classes: int,
        noise_scale: float,
        data_std: float,
        width: int = 24,
        objective: str = "margin",
        format_version: int = FORMAT_VERSION,
        num_numbers: int = 0,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        self.convolutional = len(sample_shape) == 3 and min(sample_shape[1:]) >= 8
        layers: list[nn.Module] = []
        if self.convolutional:
            halvings = int(math.log2(min(sample_shape[1:]) / 4))
            sizes = [sample_shape[0], *(width * min(2**stage, 8) for stage in range(halvings))]
            channels = []
            for before, after in pairwise(sizes):
                for convolution in nn.Conv2d(before, after, 4, 2, 1), nn.Conv2d(after, after, 3, 1, 1):
                    layers.append(nn.Sequential(convolution, nn.GroupNorm(4, after)))
                    channels.append(after)
            flat_size = sizes[-1] * math.prod(side >> halvings for side in sample_shape[1:])
        else:
            flat_size = 4 * width
            channels = [flat_size] * 2
            layers = [nn.Linear(math.prod(sample_shape), flat_size), nn.Linear(flat_size, flat_size)]
        self.layers = nn.ModuleList(layers)
        self.modulations = nn.ModuleList(map(NoiseModulation, channels))
        self.out = nn.Linear(flat_size, num_classes)
        if num_numbers:
            self.reader = NumberReader(flat_size, num_numbers)

    def forward(self, x: Tensor, sigma: Tensor) -> Tensor:
        hidden = (x * per_sample(sigma**2 + self.config.data_std**2, x).rsqrt()).to(self.dtype)
        hidden = hidden.contiguous(memory_format=torch.channels_last) if self.convolutional else hidden.flatten(1)
        log_sigma = (sigma / self.config.noise_scale).log()
        for layer, modulate in zip(self.layers, self.modulations, strict=True):
            hidden = modulate(layer(hidden), log_sigma)
        return self._with_numbers(self.out(hidden.flatten(1)).float(), hidden.flatten(1), log_sigma)

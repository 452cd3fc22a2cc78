"""One interface to a base's network, whatever it predicts: `denoiser(x, level)` is the denoised estimate."""

import hashlib
from typing import Any

import torch
from diffusers import ModelMixin, SchedulerMixin
from torch import Tensor

from ..process import (
    PURE_NOISE,
    Level,
    NoiseSchedule,
    denoised_to_output,
    output_to_denoised,
    shrink_score,
    signal_scale,
    unshrink_score,
)
from .vector import VectorDenoiser


def sample_shape(unet: ModelMixin) -> tuple[int, ...]:
    """`(channels, height, width)` of the samples that `unet` denoises, or `(size,)` for vectors."""
    if isinstance(unet, VectorDenoiser):
        return (len(unet.config.data_mean),)
    size = unet.config.sample_size
    if size is None:
        raise ValueError("The base's `sample_size` is not set. Set it with `unet.register_to_config(sample_size=...)`.")
    return (unet.config.in_channels, *((size, size) if isinstance(size, int) else size))


def data_units(unet: ModelMixin) -> tuple[Tensor, Tensor]:
    """The `offset` and `scale` in `data = offset + scale * sample`. As data, images run from 0 to 1."""
    config = unet.config
    offset, scale = (config.data_mean, config.data_std) if isinstance(unet, VectorDenoiser) else (0.5, 0.5)
    return torch.tensor(offset), torch.tensor(scale)


def weights_digest(unet: ModelMixin) -> str:
    """Tells one set of weights from another."""
    digest = hashlib.sha256()
    for _, weight in sorted(unet.state_dict().items()):
        digest.update(weight.float().contiguous().numpy(force=True))
    return digest.hexdigest()


class NetworkDenoiser:
    """The estimate of the true score, with any shrink that `unet` was trained with taken out.

    It calls `unet` in its own precision and answers in that of `x`. `conditions` are the call's default keywords.
    """

    def __init__(self, unet: ModelMixin, scheduler: SchedulerMixin, **conditions: Any) -> None:
        self.unet, self.scheduler, self.conditions, self.dtype = unet, scheduler, conditions, unet.dtype
        self.prediction_type = scheduler.config["prediction_type"]
        self.trained_lambda = scheduler.config.get("trained_lambda", 0.0)

    def __call__(self, x: Tensor, level: Level, **conditions: Any) -> Tensor:
        if self.trained_lambda and level.sigma > PURE_NOISE:
            # Taking the shrink out multiplies the network's error by `sigma`, and the state is the same noise anyway.
            timestep = float(NoiseSchedule(self.scheduler.alphas_cumprod).sigma_to_timestep(PURE_NOISE))
            x = x * (signal_scale(level.sigma) / signal_scale(PURE_NOISE))
            level = Level(PURE_NOISE, level.sigma_next, x.new_full((), timestep))
        state = (x * signal_scale(level.sigma)).to(self.dtype)
        output = self.unet(state, level.timestep, **(self.conditions | conditions)).sample.to(x.dtype)
        channels = x.shape[1]
        self._learned_variance = output[:, channels:].detach()
        denoised = output_to_denoised(output[:, :channels], x, level.sigma, self.prediction_type)
        return unshrink_score(denoised, x, self.trained_lambda)

    def to_output(self, denoised: Tensor, x: Tensor, level: Level, shrunk: bool) -> Tensor:
        """What the network would have returned in its last call, had its estimate been `denoised`.

        Unless `shrunk`, it is what a network trained with no lambda would have, as stock schedulers expect.
        """
        denoised = shrink_score(denoised, x, self.trained_lambda if shrunk else 0.0)
        prediction = denoised_to_output(denoised, x, level.sigma, self.prediction_type)
        return torch.cat([prediction, self._learned_variance], dim=1)

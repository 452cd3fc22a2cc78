"""One interface to a base's network, whatever it predicts: `denoiser(x, level)` is the denoised estimate."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import ModelMixin
from torch import Tensor

from ..process import Level, denoised_to_output, output_to_denoised, shrink_score, signal_scale, unshrink_score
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

    def __init__(self, unet: ModelMixin, scheduler_config: Mapping[str, Any], **conditions: Any) -> None:
        self.unet, self.conditions, self.dtype = unet, conditions, unet.dtype
        self.prediction_type = scheduler_config["prediction_type"]
        self.trained_lambda = scheduler_config.get("trained_lambda", 0.0)

    def __call__(self, x: Tensor, level: Level, **conditions: Any) -> Tensor:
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

"""Guidance to a measured value: to the level set on which the net's reading of it is the value that was asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.special import ndtr

from ..process import Level
from .base import Denoiser, Guidance
from .gradient import Potential, bounded, differentiate

# A sample is right within this many standard deviations of the value, or this many of the net's own errors if more.
TOLERANCE, ERRORS = 0.4, 3.0


def misfit(readings: Tensor, spreads: Tensor, values: Tensor) -> Tensor:
    """`-log p(values | x)` under a Gaussian, less its least: `[batch, numbers]` to `[batch]`. NaN asks for none."""
    return ((readings - values.nan_to_num()) * ~values.isnan() / spreads).square().sum(1) / 2


def nearness(readings: Tensor, errors: Tensor, values: Tensor) -> Tensor:
    """The probability that all true values are right, given `readings` with Gaussian `errors`, `[numbers]`."""
    off, tolerance = readings - values, (ERRORS * errors).clamp(min=TOLERANCE)
    return torch.where(values.isnan(), 1, ndtr((tolerance - off) / errors) - ndtr((-tolerance - off) / errors)).prod(1)


@dataclass
class ToValue(Guidance):
    """Add `scale * grad log p(values | x)` to the score, as far as a Newton step to the level set would go."""

    potential: Potential  # the `misfit`
    scale: float
    reach: float = 1.0  # the share of that step

    def denoise(self, denoiser: Denoiser, x: Tensor, level: Level) -> Tensor:
        denoised, values, gradient = differentiate(self.potential, denoiser, x, level)
        return denoised - bounded(self.scale * level.sigma**2 * gradient, gradient, 2 * self.reach * values, level)

"""The few numbers about a data set from which every default noise level and strength follows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..process import photograph_spectrum
from .subspaces import ClassSubspaces

# The share of the label's information that has surfaced when the class starts to be decided.
CLASS_ONSET = 0.2


def _crossing(is_below: Callable[[float], bool], low: float, high: float) -> float:
    """The level in `[low, high]` at which `is_below` turns false, by bisection in `log sigma`."""
    for _ in range(30):
        sigma = math.sqrt(low * high)
        low, high = (sigma, high) if is_below(sigma) else (low, sigma)
    return sigma


@dataclass(frozen=True)
class DataScales:
    noise: float  # the level below which a sample takes its shape
    detail: float  # the level that leaves half of the variance unresolved; `noise` is at least this
    std: float  # of one value, such as a pixel's channel
    variance: float  # of all the values together

    @property
    def directions(self) -> float:
        """How many directions of equal variance the spectrum amounts to, between those two levels."""
        return self.variance / (self.noise * self.detail)

    @classmethod
    def from_spectrum(cls, variances: Tensor) -> DataScales:
        """From the variance along each principal direction, `[size]`."""
        total = variances.sum().item()
        std, radius = math.sqrt(total / len(variances)), math.sqrt(total)
        noise = _crossing(lambda s: bool(torch.sum(variances * s**2 / (variances + s**2)) < total / 2), std, radius)
        return cls(noise, noise, std, total)

    @classmethod
    def from_subspaces(cls, subspaces: ClassSubspaces) -> DataScales:
        """Classes that differ in their outline are decided early, so `noise` is raised to where that begins."""
        size, rank = subspaces.basis.shape
        scales = cls.from_spectrum(subspaces.spectrum())
        if len(subspaces.config.class_names) < 2:
            return scales
        fitted = torch.tensor([*subspaces.config.class_counts, 1]) > 0
        variances = torch.cat([subspaces.spreads, subspaces.remainder_spreads], dim=1).cpu().double()[fitted].square()
        repeats = torch.tensor([1] * rank + [size - rank])

        def class_shows(sigma: float) -> bool:
            """By the mutual information of label and noisy sample, with each distribution taken as its Gaussian."""
            entropies = ((variances + sigma**2).log() * repeats).sum(1) / 2
            return bool(entropies[-1] - entropies[:-1].mean() > CLASS_ONSET * math.log(len(variances) - 1))

        return replace(scales, noise=_crossing(class_shows, scales.noise, 3 * scales.std * math.sqrt(size)))

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> DataScales:
        """For want of data, those of photographs."""
        return cls.from_spectrum(torch.from_numpy(photograph_spectrum(math.prod(shape))))

"""Each class as an affine subspace with a spectrum, inside one basis that all classes share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor

from ..formats import FORMAT_VERSION, check_format_version

# The mean of one picture is that picture, and the mean and the one direction of two give both.
MIN_CLASS_IMAGES = 3


@dataclass(frozen=True)
class Gaussians:
    """A Gaussian for each row of a batch, or one for all rows, with `size` values and `rank` shared directions."""

    basis: Tensor  # [size, rank], orthonormal
    mean: Tensor  # [batch, size]
    axes: Tensor  # [batch, rank, rank]; the columns are principal directions in the basis, widest first
    variances: Tensor  # [batch, rank], along the axes
    remainder: Tensor  # [batch, 1], the variance of every direction outside the basis

    def filter(self, vectors: Tensor, gains: Tensor, remainder_gain: Tensor | float) -> Tensor:
        """Scale `vectors`, `[batch, size]`, by `gains` along the axes and by `remainder_gain` outside the basis."""
        along = (vectors @ self.basis).unsqueeze(1) @ self.axes
        inside = (along * (gains - remainder_gain).unsqueeze(1)) @ self.axes.mT
        return inside.squeeze(1) @ self.basis.T + remainder_gain * vectors

    def shrink(self, vectors: Tensor, sigma: float) -> Tensor:
        """Keep of `vectors` the directions whose spread is well above `sigma`: in pictures, the outline and colours."""
        gains = (variance / (variance + sigma**2) for variance in (self.variances, self.remainder))
        return self.filter(vectors.flatten(1), *gains).view_as(vectors)

    def denoise(self, x: Tensor, sigma: float) -> Tensor:
        """The exact denoised estimate: a projection on the subspace, with soft edges."""
        return (self.mean + self.shrink(x.flatten(1) - self.mean, sigma)).view_as(x)

    def doubt(self, directions: Tensor, sigma: float) -> Tensor:
        """The variance, `[batch]`, of the clean sample along unit `directions`, given a noisy one."""
        flat = directions.flatten(1)
        left = (variance * sigma**2 / (variance + sigma**2) for variance in (self.variances, self.remainder))
        return (flat * self.filter(flat, *left)).sum(1)

    def draw(self, noise: Tensor, sigma: float, spread: float = 1.0) -> Tensor:
        """Turn standard normal `noise` into a noisy sample from `N(mean, covariance + sigma^2 I)`.

        It is `spread` times as wide along the axes.
        """
        inside, outside = ((variance + sigma**2).sqrt() for variance in (self.variances, self.remainder))
        return (self.mean + self.filter(noise.flatten(1), spread * inside, outside)).view_as(noise)


@dataclass(frozen=True)
class Mixture:
    """Noisy samples `x` as each of several `gaussians` sees them, at the level `sigma`."""

    gaussians: Gaussians
    present: Tensor  # [gaussians]; a class with no images is not
    x: Tensor
    sigma: float

    @cached_property
    def _along(self) -> Tensor:
        """Each sample's offset from each mean along that Gaussian's axes: `[gaussians, batch, rank]`."""
        parts = self.gaussians
        return (self.x.flatten(1) @ parts.basis - (parts.mean @ parts.basis)[:, None]) @ parts.axes

    def log_densities(self) -> Tensor:
        """`[batch, gaussians]`, up to a constant."""
        parts, squares = self.gaussians, self._along.square()
        (size, rank), flat = parts.basis.shape, self.x.flatten(1)
        variances, remainder = parts.variances + self.sigma**2, parts.remainder + self.sigma**2
        energies = (squares / variances[:, None]).sum(2) + variances.log().sum(1, keepdim=True)
        if size > rank:
            distances = parts.mean.square().sum(1, keepdim=True) - 2 * parts.mean @ flat.T + flat.square().sum(1)
            energies = energies + (distances - squares.sum(2)) / remainder + (size - rank) * remainder.log()
        return (-energies.T / 2).masked_fill(~self.present, -torch.inf)

    def denoise(self, weights: Tensor) -> Tensor:
        """The sum of the Gaussians' estimates with `weights`, `[batch, gaussians]`."""
        parts = self.gaussians
        gains, rest = (variance / (variance + self.sigma**2) for variance in (parts.variances, parts.remainder))
        inside = (self._along * (gains - rest)[:, None] * weights.T[..., None] @ parts.axes.mT).sum(0)
        flat = weights * (1 - rest.T) @ parts.mean + weights @ rest * self.x.flatten(1) + inside @ parts.basis.T
        return flat.view_as(self.x)


class ClassSubspaces(ModelMixin, ConfigMixin):
    """A Gaussian for each class, and in the last row one for the data as a whole. There may be no classes.

    Spectra are held as standard deviations, since variances of large images overflow float16. With several
    `attributes`, each class is named `attribute=value`. `fitted_on` records the base, the data and the fit's figures.
    `numbers` describes the attributes that are measurements, in order.
    """

    basis: Tensor
    means: Tensor
    axes: Tensor
    spreads: Tensor
    remainder_spreads: Tensor

    @register_to_config
    def __init__(
        self,
        sample_shape: Sequence[int],
        class_names: Sequence[str],
        class_counts: Sequence[int],
        rank: int,
        format_version: int = FORMAT_VERSION,
        attributes: Sequence[str] | None = None,
        fitted_on: dict[str, Any] | None = None,
        numbers: Sequence[tuple[str, dict[str, Any]]] | None = None,
    ) -> None:
        super().__init__()
        check_format_version(format_version)
        rows, size = len(class_names) + 1, math.prod(sample_shape)
        self.register_buffer("basis", torch.zeros(size, rank))
        self.register_buffer("means", torch.zeros(rows, size))
        self.register_buffer("axes", torch.zeros(rows, rank, rank))
        self.register_buffer("spreads", torch.zeros(rows, rank))
        self.register_buffer("remainder_spreads", torch.zeros(rows, 1))

    def spectrum(self) -> Tensor:
        """The variance of all the data along each principal direction: `[size]`, in float64 on the host."""
        size, rank = self.basis.shape
        return torch.cat([self.spreads[-1], self.remainder_spreads[-1].expand(size - rank)]).cpu().double().square()

    def variances(self) -> Tensor:
        """Of all the values together, for each row, on the host."""
        size, rank = self.basis.shape
        return (self.spreads.float().square().sum(1) + (size - rank) * self.remainder_spreads.float()[:, 0] ** 2).cpu()

    def mixture(self, device: torch.device) -> Callable[[Tensor, float], Mixture]:
        """Of every row. Call it with noisy samples and their level."""
        present = torch.tensor([*self.config.class_counts, 1], device=device) > 0
        return partial(Mixture, self.select(slice(None), device), present)

    def without_classes(self) -> ClassSubspaces:
        """Only the Gaussian of all the data."""
        kept = ClassSubspaces(self.config.sample_shape, [], [], self.config.rank).to(self.basis.device)
        kept.load_state_dict({name: part if name == "basis" else part[-1:] for name, part in self.state_dict().items()})
        return kept.eval()

    def select(self, class_ids: Tensor | slice | None, device: torch.device) -> Gaussians:
        """The float32 Gaussians of `class_ids`, `[batch]`, or with `None` that of all the data."""
        rows = class_ids.to(self.means.device) if isinstance(class_ids, Tensor) else class_ids or slice(-1, None)
        parts = self.basis, self.means[rows], self.axes[rows], self.spreads[rows], self.remainder_spreads[rows]
        basis, mean, axes, spreads, remainder = (part.to(device, torch.float32) for part in parts)
        return Gaussians(basis, mean, axes, spreads.square(), remainder.square())

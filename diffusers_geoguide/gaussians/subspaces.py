"""The closed-form fit of class subspaces."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..data.samples import Samples
from ..labels.numbers import to_config
from ..models.subspaces import ClassSubspaces
from .moments import class_covariances, class_means, equal_shares, principal_axes, shared_basis
from .privacy import with_copies_joined

# Of the basis, and each class's mean and axes, together: 1 GiB in float32. A fit holds about five copies.
MAX_VALUES = 2**28


def class_limit(shape: Sequence[int], rank: int) -> int:
    """How many classes of samples of `shape` can be fitted. Raises if not even two can."""
    size = math.prod(shape)
    rank = min(rank, size)
    limit = (MAX_VALUES - size * rank) // (size + rank**2)
    if limit < 2:
        raise ValueError(
            f"Samples of shape {tuple(shape)} are too large for a `rank` of {rank}: the two may multiply to just under "
            f"{MAX_VALUES:,}. Lower `rank`, or use a latent base."
        )
    return limit


def _error_share(covariance: Tensor, other: Tensor, count: int) -> Tensor:
    """How much of a sample covariance's difference from `other` is sampling error."""
    if count < 3:
        return covariance.new_ones(())
    # The expected squared error of the sample covariance of Gaussian data, and its unbiased estimate.
    freedom, trace, squares = count - 1, covariance.trace(), covariance.square().sum()
    error = (freedom * trace**2 + (freedom - 2) * squares) / ((freedom + 2) * (freedom - 1))
    return (error / (covariance - other).square().sum().clamp(min=1e-30)).clamp(max=1)


def shrink(covariance: Tensor, pooled: Tensor, count: int) -> Tensor:
    """Move a sample covariance towards `pooled` by the share of their difference that is sampling error."""
    return covariance.lerp(pooled, _error_share(covariance, pooled, count))


def _overall(shares: Tensor, basis: Tensor, means: Tensor, covariances: Tensor, outside: Tensor) -> list[Tensor]:
    """The mean of a mixture, its covariance inside the basis, and its variance outside."""
    centre = shares @ means
    offsets = means - centre
    inner = offsets @ basis
    covariance = torch.tensordot(shares, covariances, dims=1) + inner.T @ (shares[:, None] * inner)
    return [centre, covariance, shares @ (outside + offsets.square().sum(1) - inner.square().sum(1))]


def _with_background(labelled: list[Tensor], background: list[Tensor], count: int) -> list[Tensor]:
    """The moments of `count` of the base's own samples, as far as they differ from the labelled ones beyond chance."""
    mean, covariance, outside = background
    by_mean = (covariance.trace() + outside) / count / (mean - labelled[0]).square().sum().clamp(min=1e-30)
    share = _error_share(covariance, labelled[1], count).minimum(by_mean)
    return [own.lerp(other, share) for own, other in zip(background, labelled, strict=True)]


def _assemble(images: LabelledImages, counts: Tensor, basis: Tensor, *moments: Tensor) -> ClassSubspaces:
    """From each class's moments. `counts` may hold classes that are not among `images`, and are shrunk already."""
    (size, rank), classes = basis.shape, len(counts) - images.has_background
    means, covariances, outside = (part[:classes] for part in moments)
    shares = equal_shares(counts[:classes]).to(basis.device)
    everything = _overall(shares, basis, means, covariances, outside)
    if everything[1].trace() + everything[2] < 1e-8:
        raise ValueError("All the images are the same, so there is nothing to learn.")
    if images.has_background:
        everything = _with_background(everything, [part[-1] for part in moments], int(counts[-1]))
    centre, overall, rest = everything

    names = images.class_names[:classes]
    subspaces = ClassSubspaces(list(images.shape), names, counts[:classes].tolist(), rank).to(basis.device)
    subspaces.basis.copy_(basis)
    subspaces.means.copy_(torch.cat([torch.where(shares[:, None] > 0, means, centre), centre[None]]))
    outside = torch.cat([outside, rest[None]])
    subspaces.remainder_spreads.copy_((outside.clamp(min=0) / max(size - rank, 1)).sqrt()[:, None])
    fresh, pooled = images.class_counts.tolist(), torch.tensordot(shares, covariances, dims=1)
    for row, covariance in enumerate([*covariances, overall]):
        if row < classes and fresh[row] == counts[row]:
            covariance = shrink(covariance, pooled, fresh[row])
        variances, subspaces.axes[row] = principal_axes(covariance)
        subspaces.spreads[row] = variances.sqrt()
    subspaces.register_to_config(attributes=list(images.attributes) or None, numbers=to_config(images.numbers))
    return subspaces.eval()


def fit_subspaces(
    images: LabelledImages, rank: int, device: torch.device, generator: torch.Generator
) -> ClassSubspaces:
    """Every class weighs the same in the basis and in the Gaussian of all the data, however few its images.

    If `images` have a background, the Gaussian of all the data follows that where it differs.
    """
    means = class_means(images, device)
    basis = shared_basis(images, means, rank, generator)
    return _assemble(images, images.class_counts, basis, means, *class_covariances(images, means, basis))


def extend_subspaces(old: ClassSubspaces, images: LabelledImages, device: torch.device) -> ClassSubspaces:
    """`old`, with the classes of `images` fitted in its basis. A background stays as it is."""
    counts, means = images.class_counts, class_means(images, device)
    kept = torch.tensor(old.config.class_counts).nonzero()[:, 0]
    before = old.select(kept, device)
    (size, rank), counts[kept] = before.basis.shape, torch.tensor(old.config.class_counts)[kept]
    earlier = before.axes * before.variances[:, None] @ before.axes.mT
    known = counts[kept].to(earlier) @ earlier.diagonal(dim1=1, dim2=2)
    covariances, outside = class_covariances(images, means, before.basis, known)
    means[kept], covariances[kept], outside[kept] = before.mean, earlier, (size - rank) * before.remainder[:, 0]
    subspaces = _assemble(images, counts, before.basis, means, covariances, outside)
    if old.config.fitted_on["num_background"]:
        for name in "means", "axes", "spreads", "remainder_spreads":
            subspaces.get_buffer(name)[-1] = old.get_buffer(name)[-1]
    return subspaces


def fit_gaussian(data: Samples, rank: int, device: torch.device, generator: torch.Generator) -> ClassSubspaces:
    """The Gaussian of all of `data`, whatever its labels."""
    one_class: dict[str, Any] = {"labels": torch.zeros(len(data), dtype=torch.long), "class_names": [""]}
    images = LabelledImages(**vars(with_copies_joined(data)) | one_class)
    return fit_subspaces(images, rank, device, generator).without_classes()

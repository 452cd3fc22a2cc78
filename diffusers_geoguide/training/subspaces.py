"""The closed-form fit of class subspaces. It reads the images in batches and forms no matrix of pixels by pixels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..data.samples import Samples
from ..models.subspaces import ClassSubspaces

VALUES_AT_ONCE = 2**22
POWER_ITERATIONS = 3
OVERSAMPLING = 32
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


def _batches(images: LabelledImages, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Flattened samples and their labels."""
    for indices in torch.arange(len(images)).split(max(32, VALUES_AT_ONCE // math.prod(images.shape))):
        yield images.samples(indices, device).flatten(1), images.labels[indices].to(device)


def _principal_basis(
    images: LabelledImages, centre: Tensor, weights: Tensor, rank: int, generator: torch.Generator
) -> Tensor:
    """The top `rank` directions of the covariance with `weights` by class, by randomized subspace iteration."""
    product = torch.randn(len(centre), min(rank + OVERSAMPLING, len(centre)), generator=generator).to(centre.device)
    for _ in range(POWER_ITERATIONS + 1):
        basis = torch.linalg.qr(product).Q
        product = torch.zeros_like(basis)
        for samples, labels in _batches(images, centre.device):
            samples -= centre
            product.addmm_(samples.T, (samples @ basis) * weights[labels, None])
    return basis @ torch.linalg.eigh(basis.T @ product).eigenvectors.flip(1)[:, :rank]


def shrink(covariance: Tensor, pooled: Tensor, count: int) -> Tensor:
    """Move a sample covariance towards `pooled` by the share of their difference that is sampling error."""
    if count < 3:
        return pooled
    # The expected squared error of the sample covariance of Gaussian data, and its unbiased estimate.
    freedom, trace, squares = count - 1, covariance.trace(), covariance.square().sum()
    error = (freedom * trace**2 + (freedom - 2) * squares) / ((freedom + 2) * (freedom - 1))
    share = error / (covariance - pooled).square().sum().clamp(min=1e-30)
    return covariance.lerp(pooled, share.clamp(max=1))


def _class_means(images: LabelledImages, device: torch.device) -> Tensor:
    classes = len(images.class_names)
    means = torch.zeros(classes, math.prod(images.shape), device=device)
    for samples, labels in _batches(images, device):
        # Unlike `index_add_`, a product adds up in the same order each time on a GPU.
        means += torch.nn.functional.one_hot(labels, classes).T.float() @ samples
    return means / images.class_counts.to(device).clamp(min=1)[:, None]


def _class_covariances(images: LabelledImages, means: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Each class's covariance inside the basis, and its total variance."""
    covariances, totals = basis.new_zeros(len(means), basis.shape[1], basis.shape[1]), basis.new_zeros(len(means))
    for label, count in enumerate(images.class_counts.tolist()):
        for samples, _ in _batches(images.subset(images.labels == label), basis.device):
            samples -= means[label]
            inside = samples @ basis
            covariances[label].addmm_(inside.T, inside, alpha=1 / max(count - 1, 1))
            totals[label] += samples.square().sum() / max(count - 1, 1)
    return covariances, totals


def _equal_shares(counts: Tensor) -> Tensor:
    return (counts > 0) / (counts > 0).sum()


def _assemble(
    images: LabelledImages, counts: Tensor, basis: Tensor, means: Tensor, covariances: Tensor, totals: Tensor
) -> ClassSubspaces:
    """From each class's moments. `counts` may hold classes that are not among `images`, and are shrunk already."""
    (size, rank), shares = basis.shape, _equal_shares(counts).to(basis.device)
    centre = shares @ means
    means = torch.where(shares[:, None] > 0, means, centre)
    pooled, offsets = torch.tensordot(shares, covariances, dims=1), means - centre
    total = shares @ (totals + offsets.square().sum(1))
    if total < 1e-8:
        raise ValueError("All the images are the same, so there is nothing to learn.")
    overall = pooled + (offsets @ basis).T @ (shares[:, None] * offsets @ basis)
    outside = torch.cat([totals - covariances.diagonal(dim1=1, dim2=2).sum(1), (total - overall.trace())[None]])

    subspaces = ClassSubspaces(list(images.shape), images.class_names, counts.tolist(), rank).to(basis.device)
    subspaces.basis.copy_(basis)
    subspaces.means.copy_(torch.cat([means, centre[None]]))
    subspaces.remainder_spreads.copy_((outside.clamp(min=0) / max(size - rank, 1)).sqrt()[:, None])
    fresh = images.class_counts.tolist()
    for row, covariance in enumerate([*covariances, overall]):
        if row < len(fresh) and fresh[row] == counts[row]:
            covariance = shrink(covariance, pooled, fresh[row])
        variances, axes = torch.linalg.eigh(covariance)
        subspaces.spreads[row], subspaces.axes[row] = variances.flip(0).clamp(min=0).sqrt(), axes.flip(1)
    if images.has_background:
        subspaces = subspaces.keeping(range(len(fresh) - 1), everything=len(fresh) - 1)
    subspaces.register_to_config(attributes=list(images.attributes) or None)
    return subspaces.eval()


def fit_subspaces(
    images: LabelledImages, rank: int, device: torch.device, generator: torch.Generator
) -> ClassSubspaces:
    """Every class weighs the same in the basis and in the Gaussian of all the data, however few its images.

    If `images` have a background, that is the Gaussian of all the data instead.
    """
    rank = min(rank, math.prod(images.shape), len(images) - 1)
    counts, means = images.class_counts, _class_means(images, device)
    shares = _equal_shares(counts).to(device)
    basis = _principal_basis(images, shares @ means, shares / counts.to(device).clamp(min=1), rank, generator)
    return _assemble(images, counts, basis, means, *_class_covariances(images, means, basis))


def extend_subspaces(old: ClassSubspaces, images: LabelledImages, device: torch.device) -> ClassSubspaces:
    """`old`, with the classes of `images` fitted in its basis. A background stays as it is."""
    counts, means = images.class_counts, _class_means(images, device)
    kept = torch.tensor(old.config.class_counts).nonzero()[:, 0]
    before = old.select(kept, device)
    covariances, totals = _class_covariances(images, means, before.basis)
    (size, rank), counts[kept] = before.basis.shape, torch.tensor(old.config.class_counts)[kept]
    means[kept], covariances[kept] = before.mean, before.axes * before.variances[:, None] @ before.axes.mT
    totals[kept] = before.variances.sum(1) + (size - rank) * before.remainder[:, 0]
    subspaces = _assemble(images, counts, before.basis, means, covariances, totals)
    if old.config.fitted_on["num_background"]:
        for name in "means", "axes", "spreads", "remainder_spreads":
            subspaces.get_buffer(name)[-1] = old.get_buffer(name)[-1]
    return subspaces


def fit_gaussian(data: Samples, rank: int, device: torch.device, generator: torch.Generator) -> ClassSubspaces:
    """The Gaussian of all of `data`, whatever its labels."""
    one_class: dict[str, Any] = {"labels": torch.zeros(len(data), dtype=torch.long), "class_names": [""]}
    return fit_subspaces(LabelledImages(**vars(data) | one_class), rank, device, generator).keeping([], everything=-1)

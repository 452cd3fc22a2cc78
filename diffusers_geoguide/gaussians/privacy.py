"""Keep any one picture from being rebuilt out of the saved means and directions."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse import coo_array
from torch import Tensor

from ..base.bands import SAMPLE_STD
from ..data.labelled import LabelledImages
from ..data.samples import Samples
from ..models.subspaces import MIN_CLASS_IMAGES, ClassSubspaces

PICTURES_PER_DIRECTION = 4
# A picture's exposure is its leverage: 1 if the saved vectors hold it exactly, and 0 if it played no part in them.
MAX_EXPOSURE = 0.499
# A picture above the limit is given less weight, so as to bring it to this, in at most so many rounds.
AIMED_EXPOSURE, ROUNDS = 0.35, 6
ROWS_AT_ONCE = 2048
# A class of at most `SMALL_CLASS` pictures is searched for near copies. Beyond `FEW_PICTURES`, they must be very near.
SMALL_CLASS, FEW_PICTURES = 64, 8
GREY_LEVEL = 1 / 127.5
# Shares of the strongest picture's contrast: that of a blank picture, and how far a very near copy is from the mean.
BLANK, VERY_NEAR = 0.1, 0.025
# Cosines with the class's mean.
SAME_PICTURE, NEAR_COPY = 0.995, 0.985
HOST = torch.device("cpu")


def with_copies_joined[Data: Samples](data: Data) -> Data:
    """Rows of equal pictures all point to the first, so that `rows` tells different pictures apart."""
    digests = (hashlib.blake2b(row, digest_size=8).digest() for batch in data.store.batches() for row in batch)
    _, first, inverse = np.unique(np.fromiter(digests, "S8"), return_index=True, return_inverse=True)
    return replace(data, rows=torch.from_numpy(first[inverse])[data.rows])


def _first_copies(images: LabelledImages) -> Tensor:
    """Marks the first row of each picture in each class."""
    pairs = images.rows * len(images.class_names) + images.labels
    marks = torch.zeros(len(images), dtype=torch.bool)
    marks[torch.from_numpy(np.unique(pairs.numpy(), return_index=True)[1])] = True
    return marks


def exposure_in_means(images: LabelledImages) -> Tensor:
    """For each row, the share of its picture in the sum of class means that shows it best.

    That is `1 / n` in a class of `n`. With several attributes, classes overlap, and their differences can be smaller.
    """
    members = coo_array((np.ones(len(images)), (images.rows.numpy(), images.labels.numpy()))).tocsr()
    inverse = np.linalg.pinv((members.T @ members).toarray(), rcond=1e-10, hermitian=True)
    parts = (members[start : start + ROWS_AT_ONCE] for start in range(0, members.shape[0], ROWS_AT_ONCE))
    return torch.from_numpy(np.concatenate([part.multiply(part @ inverse).sum(1) for part in parts]))[images.rows]


def _is_one_picture(pictures: Tensor) -> bool:
    """Whether their mean is one of them but for brightness and contrast, as the rest are blank or near copies."""
    patterns = (pictures - pictures.mean((2, 3), keepdim=True)).flatten(1)
    contrasts = patterns.std(1, correction=0)
    if contrasts.max() < GREY_LEVEL:  # Plain colours show nothing.
        return False
    shown = patterns[contrasts > BLANK * contrasts.max()]
    if len(shown) > FEW_PICTURES:
        return bool((shown - shown.mean(0)).std(1).max() < VERY_NEAR * contrasts.max())
    likeness = torch.cosine_similarity(shown, patterns.mean(0, keepdim=True))
    return bool(likeness.max() > SAME_PICTURE and likeness.min() > NEAR_COPY)


def _refuse_near_copies(images: LabelledImages) -> None:
    if len(images.shape) != 3:
        return
    different = images.subset(_first_copies(images))
    if bands := images.shape.bands:  # The limits are for values of about a picture's spread.
        mean, std = torch.tensor([bands.mean, bands.std], dtype=torch.float64)[..., None, None]
        different = different.in_units(mean, std / SAMPLE_STD)
    small = [label for label, count in enumerate(different.class_counts.tolist()) if 0 < count <= SMALL_CLASS]
    members = ((label, different.samples((different.labels == label).nonzero()[:, 0], HOST)) for label in small)
    if names := [images.class_names[label] for label, pictures in members if _is_one_picture(pictures)]:
        raise ValueError(
            f"Each class needs at least {MIN_CLASS_IMAGES} different images, and {names[:20]} hold one image with near "
            "copies of it or blank ones, which the saved guidance would give back. Add images or leave them out."
        )


def _moments(images: LabelledImages, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each value over `rows`."""
    parts = (images.samples(part, HOST).flatten(1).double() for part in rows.split(ROWS_AT_ONCE // 8))
    total, squares = sum((torch.stack([part.sum(0), part.square().sum(0)]) for part in parts), torch.zeros(2, 1))
    return total / len(rows), (squares - total.square() / len(rows)).clamp(min=0) / (len(rows) - 1)


def _leaves_pictures(images: LabelledImages, rows: Tensor, old: ClassSubspaces) -> int | None:
    """An old class whose sum differs from that of `rows` by what one or two of its pictures could be, if any."""
    count, (size, rank) = len(rows), old.basis.shape
    near = [
        (label, n) for label, n in enumerate(old.config.class_counts) if n and 0 < abs(n - count) < MIN_CLASS_IMAGES
    ]
    if not near:
        return None
    mean, variances = _moments(images, rows)
    for label, known in near:
        before, left, both = old.select(torch.tensor([label]), HOST), abs(known - count), known + count
        spread = before.variances.sum() + (size - rank) * before.remainder.sum()
        # Means of unrelated pictures lie this far apart or further, and those of the same ones `left / both` as far.
        chance = spread / known + variances.sum() / count
        is_likely = bool((before.mean[0] - mean).square().sum() < min(0.5, 4 * left / both) * chance)
        if images.store.dtype == np.uint8:
            rest = ((known * before.mean[0] - count * mean) / (known - count)).view(images.shape)
            limit = 1 + min(0.25, 0.02 + known * 2**-11)  # The old mean may have been kept in float16.
            # The pixels' range tells only if unrelated pictures would leave it: not for faint or flat ones.
            scatter = (both * variances).sqrt().clamp(min=1e-6) / left
            inside = torch.special.ndtr((limit - mean) / scatter) - torch.special.ndtr((-limit - mean) / scatter)
            is_telling = bool(inside.log().sum() < -12 and rest.flatten(1).std(1).max() > GREY_LEVEL)
            is_likely = bool(rest.abs().max() <= limit) and (is_likely or is_telling)
        if is_likely:
            return label
    return None


def check_added(old: ClassSubspaces, images: LabelledImages) -> None:
    """Refuse new classes that are an old one but for one or two pictures, which the two means would give back."""
    groups = [labels[None] for labels in images.labels.unique()]
    for labels in groups + [images.labels.unique()] * (len(groups) > 1):
        label = _leaves_pictures(images, torch.isin(images.labels, labels).nonzero()[:, 0], old)
        if label is not None:
            raise ValueError(
                f"{[images.class_names[index] for index in labels[:20]]} and {old.config.class_names[label]!r} seem to "
                "have the same images but for one or two, which could be rebuilt from the saved guidance. Let them "
                f"differ by at least {MIN_CLASS_IMAGES} images, or fit anew on all of them."
            )


def without_exposed(images: LabelledImages) -> LabelledImages:
    """Refuse classes that are too small, and leave out the copies and the pictures that the means would give back."""
    images, present = with_copies_joined(images), images.class_counts > 0
    while True:
        counts = distinct_counts(images)
        if small := [images.class_names[index] for index in (present & (counts < MIN_CLASS_IMAGES)).nonzero()[:, 0]]:
            raise ValueError(
                f"Each class needs at least {MIN_CLASS_IMAGES} different images, since fewer could be rebuilt from the "
                f"saved guidance, and {len(small)} would have fewer: {small[:20]}. Add images or leave such classes "
                "out, and let `max_images` allow that many."
            )
        exposed = exposure_in_means(images) > MAX_EXPOSURE
        if not exposed.any():
            _refuse_near_copies(images)
            return images
        copies = exposed & ~_first_copies(images)
        images = images.subset(~(copies if copies.any() else exposed))


def distinct_counts(images: LabelledImages) -> Tensor:
    """The number of different pictures in each class."""
    return images.subset(_first_copies(images)).class_counts


def exposure_in_directions(batches: Callable[[], Iterable[Tensor]], class_sizes: Tensor) -> Tensor:
    """For each row, its share in the sum of directions that shows it best, once its class's mean is known.

    `batches()` gives the rows' weighted offsets from their means, along the directions. The mean of a class of `n`
    exposes `1 / n` already, so the result is scaled to reach the limit where the two together do.
    """
    gram = sum((part.T @ part).cpu().double() for part in batches())
    # A direction that no picture varies along holds only rounding errors.
    inverse = torch.linalg.pinv(gram, rtol=1e-6, hermitian=True).float()
    leverages = torch.cat([(part @ inverse.to(part.device) * part).sum(1).cpu() for part in batches()])
    return leverages * class_sizes / (class_sizes - 2).clamp(min=1)


def safe_directions(
    fit: Callable[[Tensor, int], tuple[Tensor, Tensor]], rows: Tensor, count: int, least: int = 1
) -> Tensor | None:
    """From `least` to `count` principal directions in which no picture stands out, or `None` if there are none.

    `fit(weights, count)` weighs each of `rows`, and returns its result and each row's exposure in it.
    """
    pictures = rows.unique(return_inverse=True)[1]
    while count >= least:
        weights = torch.ones(len(rows))
        for _ in range(ROUNDS):
            result, exposure = fit(weights, count)
            exposure = pictures.bincount(exposure)[pictures].clamp(1e-6, 0.999)
            if exposure.max() <= MAX_EXPOSURE:
                return result
            # The odds of a leverage grow in proportion to the weight.
            weights *= (AIMED_EXPOSURE / (1 - AIMED_EXPOSURE) * (1 - exposure) / exposure).clamp(max=1)
        count //= 2
    return None

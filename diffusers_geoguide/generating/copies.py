"""Find the samples that nearly copy a row of the real data: those that are far nearer to it than to the others."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.store import Store

# A copy is within this share of the distance to its fifth nearest row. The second nearest may be a twin of the first.
NEARNESS, NEIGHBOURS = 1 / 3, 5
REAL_AT_ONCE = 2048


class Copy(NamedTuple):
    row: int
    source_row: int
    distance: float  # a root mean square, of pixels in [0, 1], or in each coordinate's or band's standard deviations


class CopyFinder:
    """It reads `real` anew for each batch of samples, so that it holds little of it in memory."""

    def __init__(self, real: Store, device: torch.device) -> None:
        self.real, self.device = real, device
        hashes = (hashlib.blake2b(row, digest_size=8).digest() for row in chain.from_iterable(real.batches()))
        self.distinct = np.zeros(len(real), bool)
        self.distinct[np.unique(np.fromiter(hashes, "S8", len(real)), return_index=True)[1]] = True
        mean: Any = sum(part.sum(0, np.float64) for part in real.batches()) / len(real)
        scale = np.full_like(mean, 255)
        if real.dtype != np.uint8:  # Each coordinate, or each band, counts in its own deviations.
            variances: Any = sum(np.square(part - mean).sum(0) for part in real.batches()) / len(real)
            scale = np.sqrt(variances.mean(tuple(range(1, mean.ndim)), keepdims=True))
        precision = np.result_type(real.dtype, np.float32)  # Values far from zero are centred in float64.
        self.mean, self.scale = mean.astype(precision), np.where(scale, scale, 1).astype(precision)

    def _points(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy((values - self.mean) / self.scale).float().flatten(1).to(self.device)

    def _nearest(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The distances of each point's nearest distinct rows, in rising order, and those rows."""
        distances, rows = points.new_zeros(len(points), 0), points.new_zeros(len(points), 0, dtype=torch.long)
        start = 0
        for part in self.real.batches():
            for kept in torch.from_numpy(np.flatnonzero(self.distinct[start : start + len(part)])).split(REAL_AT_ONCE):
                distances = torch.cat([distances, torch.cdist(points, self._points(part[kept.numpy()]))], 1)
                rows = torch.cat([rows, (start + kept).to(self.device).expand(len(points), -1)], 1)
                distances, places = distances.topk(min(NEIGHBOURS, rows.shape[1]), largest=False)
                rows = rows.gather(1, places)
            start += len(part)
        return distances, rows

    def find(self, batches: Iterable[np.ndarray]) -> Iterator[Copy]:
        """`batches` are stored as the real rows are, and their rows are numbered through."""
        start = 0
        for batch in batches:
            points = self._points(batch)
            distances, rows = self._nearest(points)
            sources = rows[:, 0].tolist()
            # Measured again, since a matrix product cannot tell a small distance from none.
            nearest = (points - self._points(self.real.read(sources))).norm(dim=1)
            typical = (nearest / points.shape[1] ** 0.5).tolist()
            for row in (nearest <= NEARNESS * distances[:, -1]).nonzero()[:, 0].tolist():
                yield Copy(start + row, sources[row], round(typical[row], 5))
            start += len(batch)

"""What a new denoiser's config records of its data, so that samples come back in the data's own units."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.samples import Samples
from ..data.store import Store
from ..models.columns import rows_to_scores
from ..models.shapes import Bands

# A coordinate that never varies is given this spread, so that samples keep its value.
CONSTANT_STD = 1e-4
# With fewer vectors, their range says too little of where others may lie.
MIN_ROWS_FOR_RANGE = 100


def _summary(batches: Callable[[], Iterable[NDArray]]) -> list[list[float]]:
    """The mean, the deviation, the least and the greatest value along the second axis."""

    def parts() -> Iterator[NDArray]:
        return (np.moveaxis(batch, 1, -1).reshape(-1, batch.shape[1]).astype(np.float64) for batch in batches())

    counts, sums, lows, highs = zip(*((len(p), p.sum(0), p.min(0), p.max(0)) for p in parts()), strict=True)
    low, high = np.min(lows, axis=0), np.max(highs, axis=0)
    mean = (np.sum(sums, axis=0) / sum(counts)).clip(low, high)
    std = np.sqrt(np.sum([np.square(part - mean).sum(0) for part in parts()], axis=0) / sum(counts))
    return np.stack([mean, np.where(std > 0, std, CONSTANT_STD), low, high]).tolist()


def bands_config(store: Store, bands: Bands) -> dict[str, Any]:
    mean, std, low, high = _summary(store.batches)
    return asdict(Bands(bands.dtype, mean, std, low, high))


def vector_config(data: Samples) -> dict[str, Any]:
    """The keywords of `VectorDenoiser` that depend on the data."""
    if not data.shape.columns:
        mean, std, *span = _summary(data.store.batches)
        kept = span if len(data.store) >= MIN_ROWS_FOR_RANGE else None
        return {"data_mean": mean, "data_std": std, "data_range": kept, "float64": data.store.dtype == np.float64}
    rows = np.concatenate([*data.store.batches()])
    columns = [column.fitted(values) for column, values in zip(data.shape.columns, rows.T, strict=True)]
    mean, std, *_ = _summary(lambda: [rows_to_scores(rows, columns).astype(np.float32)])
    return {"data_mean": mean, "data_std": std, "columns": [*map(asdict, columns)]}

"""What a new denoiser's config records of its data, so that samples come back in the data's own units."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from diffusers import ModelMixin
from numpy.typing import NDArray

from ..data.samples import Samples
from ..data.store import Store
from ..models.columns import rows_to_scores
from ..models.shapes import BANDS_KEY, Bands

# A coordinate that never varies is given this spread, so that samples keep its value.
CONSTANT_STD = 1e-4
# With fewer vectors, their range says too little of where others may lie.
MIN_ROWS_FOR_RANGE = 100
MAX_OUTSIDE = 0.1  # the share of a column that may be clipped to its range in further training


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


def widen(denoiser: ModelMixin, data: Samples) -> None:
    """Let a pretrained denoiser's samples reach as far as the `data` that it is now trained on."""
    if data.shape.is_picture:
        return
    low, high = np.array(_summary(data.store.batches)[2:])
    if span := denoiser.config.get("data_range"):
        denoiser.register_to_config(data_range=[np.minimum(span[0], low).tolist(), np.maximum(span[1], high).tolist()])
    if bands := denoiser.config.get(BANDS_KEY):
        ends = {"low": np.minimum(bands["low"], low).tolist(), "high": np.maximum(bands["high"], high).tolist()}
        denoiser.register_to_config(**{BANDS_KEY: {**bands, **ends}})
    rows = np.concatenate([*data.store.batches()]).T if data.shape.columns else ()
    for column, values in zip(data.shape.columns, rows, strict=True):
        least, most = column.values[0], column.values[-1]
        if (share := np.mean((values < least) | (values > most))) > MAX_OUTSIDE:
            raise ValueError(
                f"{share:.0%} of column {column.name!r} lies outside the base's range, {least:g} to {most:g}, which "
                "further training cannot change. Train a new base."
            )

"""Images or vectors, decoded once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np
import PIL.Image
import torch
from datasets import Dataset, Image
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from ..options import DataOptions
from .arrow import read_values
from .columns import find_sample_column, holds_vectors
from .images import MODES, is_grey, to_pixels
from .sources import Source, open_split
from .store import Store

SIZE_PROBES = 64


@dataclass(frozen=True, kw_only=True)
class Samples:
    """A view of some `rows` of `store`: uint8 `[images, channels, height, width]`, or float32 vectors or latents.

    `offset` and `scale` give the data's units, in which images run from 0 to 1: `data = offset + scale * sample`.
    """

    store: Store
    rows: Tensor
    offset: Tensor | float = 0.5
    scale: Tensor | float = 0.5

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape[1:]

    def pixels(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(self.store.read(self.rows[indices].tolist()))

    def samples(self, indices: Tensor, device: torch.device, random_flip: bool = False) -> Tensor:
        """The rows at `indices` as the base sees them, in float32: images in [-1, 1], each perhaps mirrored."""
        if self.store.dtype != np.uint8:
            return ((self.pixels(indices) - self.offset) / self.scale).to(device)
        images = self.pixels(indices).to(device).float().div_(127.5).sub_(1)
        if random_flip:
            return torch.where(torch.rand(len(images), 1, 1, 1, device=device) < 0.5, images.flip(-1), images)
        return images

    def subset(self, chosen: Tensor) -> Self:
        return replace(self, rows=self.rows[chosen])

    def in_units(self, offset: Tensor | float, scale: Tensor | float) -> Self:
        return replace(self, offset=offset, scale=scale)

    def digest(self) -> str:
        return self.store.digest()

    def describe(self) -> str:
        return f"{len(self)} {'vectors' if len(self.shape) == 1 else 'images'} of shape {self.shape}."


class ShuffledEpochs:
    """An endless order of `count` rows, shuffled anew for each epoch. Any stretch can be read without the rest."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self._epoch = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, stretch: slice) -> Tensor:
        epochs, places = np.divmod(np.arange(stretch.start, stretch.stop), self.count)
        parts = [self._epoch(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
        return torch.from_numpy(np.concatenate(parts))


def _encoded(dataset: Dataset, column: str, rows: NDArray[np.int64]) -> Iterator:
    try:
        yield from read_values(dataset, column, rows, Image())
    except TypeError as error:
        raise ValueError(
            f"Cannot read column {column!r} as images. `PIL.Image.fromarray` makes them of uint8 arrays. {error}"
        ) from error


def _pictures(dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Sequence[int] | None = None) -> Iterator:
    """Each row's picture, or with `shape` its pixels."""
    decoder = Image()
    for row, entry in zip(rows, _encoded(dataset, column, rows), strict=True):
        try:
            if entry is None:
                raise ValueError("it is empty")
            picture: PIL.Image.Image = decoder.decode_example(entry)
            result = picture if shape is None else to_pixels(picture, shape)
        except Exception as error:  # Each of Pillow's decoders fails in its own way.
            where = (entry or {}).get("path") or f"in row {row}"
            raise ValueError(f"Cannot read the image {where}: {error}") from error
        yield result


def _vectors(dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Sequence[int]) -> Iterator[NDArray]:
    for row, value in zip(rows, read_values(dataset, column, rows), strict=True):
        vector = np.array(value, dtype=np.float32)
        if vector.shape != tuple(shape) or not np.isfinite(vector).all():
            raise ValueError(f"Row {row} of column {column!r} is not {shape[0]} finite numbers: {vector}.")
        yield vector


def read_rows(dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Sequence[int], progress: bool) -> Store:
    """The store of `rows`, with images brought to `shape`."""
    vectors = holds_vectors(dataset.features[column])
    if len(shape) != (1 if vectors else 3) or not (vectors or shape[0] in MODES):
        held = "vectors" if vectors else "images, which have 1, 3 or 4 channels"
        raise ValueError(f"The base makes samples of shape {tuple(shape)}, and column {column!r} holds {held}.")
    values = (_vectors if vectors else _pictures)(dataset, column, rows, shape)
    shown = tqdm(values, "Reading data", len(rows), unit="row", disable=not progress)
    return Store((len(rows), *shape), np.float32 if vectors else np.uint8, shown)


def open_samples(
    source: Source, options: DataOptions, limit: int | None, labelled: bool = False
) -> tuple[Dataset, str]:
    """The training split of `source`, and its column of images or vectors."""
    dataset = open_split(source, options, ("train",), 2 * labelled, limit, options.seed)
    if len(dataset) < 2:
        raise ValueError(f"The data has {len(dataset)} rows; at least 2 are needed.")
    return dataset, find_sample_column(dataset.features, options.image_column)


def _random_rows(dataset: Dataset, limit: int | None, seed: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(seed).permutation(len(dataset))[:limit])


def native_shape(dataset: Dataset, column: str, limit: int | None, seed: int) -> tuple[int, ...]:
    """Of the rows that `load_samples` takes: the vectors' size, or the images' channels and median height and width."""
    if holds_vectors(dataset.features[column]):
        return (len(dataset[0][column] or ()),)
    rows = _random_rows(dataset, limit, seed)
    sizes = [picture.size for picture in _pictures(dataset, column, rows[:: max(1, len(rows) // SIZE_PROBES)])]
    width, height = np.median(sizes, axis=0).astype(int).tolist()
    return 1 if all(map(is_grey, _pictures(dataset, column, rows))) else 3, height, width


def load_samples(
    dataset: Dataset, column: str, shape: Sequence[int], limit: int | None, options: DataOptions
) -> Samples:
    """Up to `limit` rows at random, whatever their labels."""
    rows = _random_rows(dataset, limit, options.seed)
    return Samples(store=read_rows(dataset, column, rows, shape, options.progress), rows=torch.arange(len(rows)))

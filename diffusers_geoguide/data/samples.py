"""Images or vectors, decoded once."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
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

from ..base.frozen import FrozenBase
from ..models.columns import rows_to_scores
from ..models.shapes import Shape
from ..options import DataOptions
from ..pictures.decoding import decode
from ..pictures.depth import Scale
from ..pictures.notes import Notes, notes_of, some
from ..pictures.reading import read_images, to_picture
from ..pictures.sizing import MODES, is_grey
from .arrow import read_values
from .bands import array_shape, as_array, read_bands, with_four_bands
from .columns import WHOLE_ROWS, array_dtype, find_sample_column, holds_vectors
from .frames import read_columns, table_columns
from .sources import Source, open_split
from .store import Store

SIZE_PROBES, VECTOR_PROBES = 64, 2000
# Values that are this many times their own range would lose that range's detail in float32.
FAR_FROM_ZERO = 1000


@dataclass(frozen=True, kw_only=True)
class Samples:
    """A view of some `rows` of `store`: uint8 `[images, channels, height, width]`, or vectors, bands or latents.

    `offset` and `scale` give the data's units, in which images run from 0 to 1: `data = offset + scale * sample`.
    """

    store: Store
    rows: Tensor
    offset: Tensor | float = 0.5
    scale: Tensor | float = 0.5
    remarks: Sequence[str] = ()  # what was used and left out; these are shown, and never saved

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> Shape:
        return Shape.of(self.store.row_shape)

    def pixels(self, indices: Tensor) -> Tensor:
        return torch.from_numpy(self.store.read(self.rows[indices].tolist()))

    def samples(self, indices: Tensor, device: torch.device, random_flip: bool = False) -> Tensor:
        """The rows at `indices` as the base sees them, in float32: images in [-1, 1], each perhaps mirrored."""
        if self.store.dtype == np.uint8:
            images = self.pixels(indices).to(device).float().div_(127.5).sub_(1)
        else:
            images = ((self.pixels(indices) - self.offset) / self.scale).float().to(device)
        if random_flip:
            return torch.where(torch.rand(len(images), 1, 1, 1, device=device) < 0.5, images.flip(-1), images)
        return images

    def subset(self, chosen: Tensor) -> Self:
        return replace(self, rows=self.rows[chosen])

    def in_units(self, offset: Tensor | float, scale: Tensor | float) -> Self:
        return replace(self, offset=offset, scale=scale)

    def for_base(self, base: FrozenBase) -> Self:
        """From the data's units to those of a base with no autoencoder. A table's values become their scores."""
        store = self.store
        if columns := base.image_shape.columns:
            store = Store(store.shape, np.float32, (rows_to_scores(batch, columns) for batch in store.batches()))
        return replace(self, store=store).in_units(*base.units)

    def digest(self) -> str:
        return self.store.digest()

    def describe(self) -> str:
        kind = "vectors" if len(self.shape) == 1 else "images"
        names = [column.name for column in self.shape.columns]
        held = f"rows of {len(names)} columns ({some(names, 20)})" if names else f"{kind} of shape {self.shape}"
        return " ".join([f"{len(self)} {held}.", *self.remarks])


class ShuffledEpochs:
    """An endless order of `count` rows, shuffled anew for each epoch. Any stretch can be read without the rest."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self._epoch = lru_cache(2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(count))

    def __getitem__(self, stretch: slice) -> Tensor:
        epochs, places = np.divmod(np.arange(stretch.start, stretch.stop), self.count)
        parts = [self._epoch(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
        return torch.from_numpy(np.concatenate(parts))


def _entries(dataset: Dataset, column: str, rows: NDArray[np.int64]) -> Iterator:
    """Each row's array, or its image as `datasets` stores one."""
    if dtype := array_dtype(dataset.features[column]):
        yield from (value and np.array(value, dtype) for value in read_values(dataset, column, rows))
        return
    try:
        yield from read_values(dataset, column, rows, Image())
    except TypeError as error:
        raise ValueError(f"Cannot read column {column!r} as images, paths, bytes or arrays. {error}") from error


def _sound_pictures(dataset: Dataset, column: str, rows: NDArray[np.int64]) -> Iterator[PIL.Image.Image]:
    """Those that can be read. `read_rows` reports the others, all at once."""
    token = notes_of(dataset).token
    for entry in _entries(dataset, column, rows):
        with suppress(Exception):
            decoded = decode(entry, token)
            # Any scale that keeps the bands apart will do to tell grey from colour.
            values = decoded.values
            own = (float(values.min()), float(values.max()) + 1e-9) if isinstance(values, np.ndarray) else None
            yield to_picture(decoded, Scale(own))


def _vectors(dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Shape) -> Iterator[NDArray]:
    for row, value in zip(rows, read_values(dataset, column, rows), strict=True):
        vector = np.array(value, dtype=shape.precision)
        if vector.shape != tuple(shape) or not np.isfinite(vector).all():
            raise ValueError(f"Row {row} of column {column!r} is not {shape[0]} finite numbers: {vector}.")
        yield vector


def _values(
    dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Shape, options: DataOptions, notes: Notes
) -> Iterable[NDArray]:
    vectors = column == WHOLE_ROWS or holds_vectors(dataset.features[column])
    if vectors or shape.bands:
        options.refuse(["pixel_range"], "the data are vectors" if vectors else "the base keeps the bands' own units")
    if column == WHOLE_ROWS:
        return read_columns(dataset, rows, shape, options, notes)
    if len(shape) != (1 if vectors else 3) or (shape.is_picture and shape[0] not in MODES):
        held = "vectors" if vectors else "images, which as pictures have 1, 3 or 4 channels"
        raise ValueError(f"The base makes samples of shape {tuple(shape)}, and column {column!r} holds {held}.")
    if vectors:
        return _vectors(dataset, column, rows, shape)
    entries = zip(rows.tolist(), _entries(dataset, column, rows), strict=True)
    if shape.bands:
        return read_bands(entries, shape, notes)
    pictures = ((row, with_four_bands(entry, shape, notes)) for row, entry in entries)
    return read_images(pictures, shape, options.pixel_range, notes)


def read_rows(
    dataset: Dataset, column: str, rows: NDArray[np.int64], shape: Sequence[int], options: DataOptions, notes: Notes
) -> Store:
    """The store of `rows`, with images brought to `shape`. It completes `notes`, of which a quiet run warns."""
    values = _values(dataset, column, rows, shape := Shape.of(shape), options, notes)
    shown = tqdm(values, "Reading data", len(rows), unit="row", disable=not options.progress)
    store = Store((len(rows), *shape), np.uint8 if shape.is_picture else shape.precision, shown)
    store.row_shape = shape
    if notes.doubts and not options.progress:
        warnings.warn(" ".join(notes.doubts), stacklevel=2)
    return store


def note_surplus(notes: Notes, count: int, options: DataOptions) -> None:
    if surplus := count + notes.num_surplus:
        limit = "num_reference" if hasattr(options, "num_reference") else "max_images"
        notes.say(f"Left out {surplus} beyond `{limit}`.")


def open_samples(source: Source, options: DataOptions, limit: int | None) -> tuple[Dataset, str]:
    """The training split of `source`, and its column of images or vectors."""
    dataset = open_split(source, options, ("train",), 0, limit, options.seed)
    if len(dataset) < 2:
        raise notes_of(dataset).error(f"The data has {len(dataset)} rows; at least 2 are needed.")
    return dataset, find_sample_column(dataset.features, options.image_column)


def _random_rows(dataset: Dataset, limit: int | None, seed: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng(seed).permutation(len(dataset))[:limit])


def _vector_shape(dataset: Dataset, column: str, rows: NDArray[np.int64]) -> Shape:
    shape = Shape([len(dataset[0][column] or ())], float64=True)
    probes = np.stack([*_vectors(dataset, column, rows[:: max(1, len(rows) // VECTOR_PROBES)], shape)])
    ranges = np.ptp(probes, axis=0)
    return Shape(shape, float64=bool(np.any((ranges > 0) & (np.abs(probes).max(0) > FAR_FROM_ZERO * ranges))))


def native_shape(
    dataset: Dataset, column: str, limit: int | None, seed: int, options: DataOptions | None = None
) -> Shape:
    """Of the rows that `load_samples` takes: their size, or the images' channels and median height and width."""
    rows, notes, options = _random_rows(dataset, limit, seed), notes_of(dataset), options or DataOptions()
    if column == WHOLE_ROWS:
        columns = table_columns(dataset, options, notes)
        return Shape([len(columns)], columns)
    if holds_vectors(dataset.features[column]):
        return _vector_shape(dataset, column, rows)
    first = as_array(next(_entries(dataset, column, rows[:1])), notes)
    if first is not None and (shape := array_shape(first, notes, options.pixel_range is not None)):
        return shape
    probes = _sound_pictures(dataset, column, rows[:: max(1, len(rows) // SIZE_PROBES)])
    sizes = [picture.size for picture in probes] or [(8, 8)]
    width, height = np.median(sizes, axis=0).astype(int).tolist()
    return Shape((1 if all(map(is_grey, _sound_pictures(dataset, column, rows))) else 3, height, width))


def load_samples(
    dataset: Dataset, column: str, shape: Sequence[int], limit: int | None, options: DataOptions
) -> Samples:
    """Up to `limit` rows at random, whatever their labels."""
    rows, notes = _random_rows(dataset, limit, options.seed), notes_of(dataset)
    note_surplus(notes, len(dataset) - len(rows), options)
    store = read_rows(dataset, column, rows, shape, options, notes)
    return Samples(store=store, rows=torch.arange(len(rows)), remarks=notes.sentences)

"""The real data that a run is given: its labels, to balance them, and its samples, to look for copies of them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets import Dataset
from numpy.typing import NDArray

from ..data.columns import find_label_columns, find_sample_column, spare_column
from ..data.labels import read_labels
from ..data.samples import load_samples
from ..data.sources import Source, open_split
from ..options import DataOptions
from ..pictures.notes import notes_of
from .copies import Copy, CopyFinder

VALUES_AT_ONCE, ROWS_AT_ONCE = 2**24, 2048


class GivenData:
    def __init__(self, source: Source, shape: Sequence[int], options: DataOptions, labelled: bool) -> None:
        self.dataset = open_split(source, options, ("train",), int(labelled), None, 0)
        self.shape, self.options = shape, options
        if not len(self.dataset):
            raise notes_of(self.dataset).error("The data has no rows.")
        column = find_sample_column(self.dataset.features, options.image_column)
        self.samples = load_samples(self.dataset, column, shape, None, options)

    def labels(self) -> tuple[list[str], NDArray[np.int64], str]:
        """The class names, each row's id, and their column."""
        notes = notes_of(self.dataset)
        features = self.dataset.features
        given = self.options.label_column or notes.label_columns or spare_column(features, self.shape)
        column = find_label_columns(features, given)[0]
        return *read_labels(self.dataset, column, notes, self.options.label_type == ["class"]), column

    def _stored(self, shards: Iterable[Path]) -> Iterator[NDArray]:
        """The generated samples, read as the real ones were."""
        size, options = min(ROWS_AT_ONCE, -(-VALUES_AT_ONCE // int(np.prod(self.shape)))), DataOptions(progress=False)
        for shard in shards:
            with pq.ParquetFile(shard, pre_buffer=False) as file:
                for batch in file.iter_batches(size):
                    part = Dataset(pa.Table.from_batches([batch], file.schema_arrow), fingerprint="generated")
                    samples = load_samples(part, find_sample_column(part.features, None), self.shape, None, options)
                    yield samples.store.read(range(len(part)))

    def copies(self, shards: Iterable[Path], device: torch.device) -> list[Copy]:
        return list(CopyFinder(self.samples.store, device).find(self._stored(shards)))

"""A stream, cut down to a data set on disk. Memory does not grow with the stream's length."""

import heapq
import math
import random
import tempfile
from collections import defaultdict
from itertools import islice
from pathlib import Path

from datasets import ClassLabel, Dataset, Features, Image, IterableDataset, Value
from datasets.arrow_writer import ArrowWriter
from tqdm.auto import tqdm

from ..options import DataOptions
from .columns import find_label_columns, find_sample_column
from .labels import label_text

# The rows that a stream's features are inferred from, and that are held in memory before they are written.
ROWS_AT_ONCE = 64


def spool(stream: IterableDataset, options: DataOptions, labelled: bool, limit: int | None, seed: int) -> Dataset:
    """About `limit` rows at random, shared evenly between the classes, in whatever order the stream has them.

    It is read to its end, unless a `ClassLabel` shows that every class has its share. Unlabelled rows keep no image.
    """
    if stream.features is None:
        found = Dataset.from_list(list(stream.take(ROWS_AT_ONCE))).features
    else:
        found, stream = stream.features, stream.decode(False)
    column, labels = find_sample_column(found, options.image_column), []
    if labelled:
        labels = find_label_columns(found, options.label_column)
    typed = {name: found[name] for name in labels if isinstance(found[name], ClassLabel)}
    features = Features({column: Image() if isinstance(found[column], Image) else found[column]})
    features |= dict.fromkeys(labels, Value("string")) | typed
    kinds = math.prod(label.num_classes for label in typed.values()) if labels and len(typed) == len(labels) else None

    # Each class keeps the rows that drew the highest numbers, which is a uniform sample of it.
    kept: defaultdict[tuple, list[tuple[float, int]]] = defaultdict(list)
    draw, written, unlabelled = random.Random(seed).random, 0, []
    rows = tqdm(islice(stream, options.max_stream_rows), "Streaming", unit="row", disable=not options.progress)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "rows.arrow"))
        with ArrowWriter(features=features, path=path, writer_batch_size=ROWS_AT_ONCE) as writer:
            for row in rows:
                key, sample = tuple(label_text(row[name], name) for name in labels), row[column]
                if labels and not any(key):
                    sample = None
                    unlabelled.append(written)
                else:
                    heap, entry = kept[key], (draw(), written)
                    share = math.ceil(limit / len(kept)) if limit else math.inf
                    heapq.heappush(heap, entry)
                    if entry in [heapq.heappop(heap) for _ in range(int(max(len(heap) - share, 0)))]:
                        continue
                values = {name: row[name] if name in typed else text for name, text in zip(labels, key, strict=True)}
                writer.write(features.encode_example({column: sample, **values}))
                written += 1
                if sample is not None and kinds and len(kept) >= kinds:
                    full = (all(labels) and len(heap) >= share for labels, heap in kept.items())
                    if sum(full) == kinds:
                        break
            writer.finalize()
        return Dataset.from_file(path).select(sorted([*unlabelled, *(i for heap in kept.values() for _, i in heap)]))

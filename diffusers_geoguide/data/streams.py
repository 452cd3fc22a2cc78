"""A stream, cut down to a data set on disk. Memory does not grow with the stream's length."""

import heapq
import math
import random
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Image, IterableDataset, Value
from datasets.arrow_writer import ArrowWriter
from tqdm.auto import tqdm

from ..options import DataOptions
from ..pictures.notes import Notes, with_notes
from .arrow import ROWS_AT_ONCE, FileDataset, take_rows
from .columns import find_label_columns, find_sample_column
from .labels import check_class_count, label_text, minus_one_is_a_class, spelling
from .numbers import is_fraction

MEASURED = "0.5"  # All the values of a number count as this one class.


def _kept_rows(path: str, features: Features, rows: list[int]) -> FileDataset:
    """A copy of `rows`, in a file that lasts as long as the data set."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    copy = str(Path(folder.name, "kept.arrow"))
    with pa.ipc.new_stream(copy, features.arrow_schema) as writer:
        for batch in take_rows([path], list(features), np.sort(rows)):
            writer.write(batch)
    dataset = FileDataset.from_file(copy)
    weakref.finalize(dataset, folder.cleanup)
    return dataset


def spool(
    stream: IterableDataset,
    options: DataOptions,
    labelled: bool,
    limit: int | None,
    seed: int,
    class_names: Sequence[str] | None,
) -> Dataset:
    """About `limit` rows at random, shared evenly between the classes, in whatever order the stream has them.

    It is read to its end, unless a `ClassLabel` shows that every class has its share. Unlabelled rows are only counted.
    A class that is not among `class_names`, if those are given, keeps one row, so that an error can name it.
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
    # Whether a row labelled only -1 has a class is known at the end. Until then, such rows take no part in the draw.
    undecided: defaultdict[tuple, list[tuple[float, int]]] = defaultdict(list)
    seen: Counter[tuple] = Counter()
    texts: dict[str, set[str | None]] = {name: set() for name in labels}
    measured = {name for place, name in enumerate(labels) if options.label_types(place)[0] == "number"}
    wanted = set(map(spelling, class_names or ()))

    def text(row: dict, name: str) -> str | None:
        found = None if name in typed and row[name] == -1 else label_text(row[name], name)
        if is_fraction(found) and not class_names and options.label_types(labels.index(name))[0] != "class":
            measured.add(name)
        if name in measured:
            return found and MEASURED
        texts[name].add(found)
        check_class_count(len(texts[name]) - 2, name)
        return found

    def share(key: tuple) -> float:
        if wanted:
            name = typed[labels[0]].names[int(key[0])] if typed else key[0]
            if wanted.isdisjoint(map(spelling, [name, f"{labels[0]}={name}"])):
                return 1
        return math.ceil(limit / max(len(wanted or kept), 1)) if limit else math.inf

    draw, spare_draw, written = random.Random(seed).random, random.Random(seed + 1).random, 0
    rows = tqdm(islice(stream, options.max_stream_rows), "Streaming", unit="row", disable=not options.progress)
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "rows.arrow"))
        with ArrowWriter(features=features, path=path, writer_batch_size=ROWS_AT_ONCE) as writer:
            for row in rows:
                key = tuple(text(row, name) for name in labels)
                seen[key] += 1
                if labels and not any(key):
                    continue
                is_open = "-1" in key and set(key) <= {"-1", None}
                heap, entry = (undecided[key], (spare_draw(), written)) if is_open else (kept[key], (draw(), written))
                heapq.heappush(heap, entry)
                if entry in [heapq.heappop(heap) for _ in range(int(max(len(heap) - share(key), 0)))]:
                    continue
                values = {name: row[name] if name in typed else label_text(row[name], name) for name in labels}
                writer.write(features.encode_example({column: row[column], **values}))
                written += 1
                if kinds and len(kept) >= kinds and sum(all(k) and len(kept[k]) >= share(k) for k in kept) == kinds:
                    break
            writer.finalize()
        heaps = kept | undecided
        dataset = _kept_rows(path, features, [row for heap in heaps.values() for _, row in heap])
    # A stream that was opened with a token holds it, for the images that it has only the addresses of.
    notes = Notes(token=next(iter(getattr(stream, "_token_per_repo_id", {}).values()), None))
    signed = any(map(minus_one_is_a_class, texts.values()))
    for key, count in seen.items():
        if key in kept or (signed and key in undecided):
            notes.num_surplus += count - len(heaps[key])
        else:
            notes.num_unlabelled += count - len(heaps.get(key, ()))
    return with_notes(dataset, notes)

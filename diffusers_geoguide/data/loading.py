"""Read a data set's samples with their labels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from datasets import Dataset, IterableDataset, IterableDatasetDict
from numpy.typing import NDArray

from ..checks import check_count
from ..labels.names import combination_name
from ..labels.numbers import Number
from ..options import DataOptions
from ..pictures.notes import Notes, notes_of, some
from .columns import TABLE_LABELS, find_label_columns, find_sample_column, named_like, spare_column
from .labelled import LabelledImages
from .labels import UNLABELLED, choose_rows, present_names, read_labels, relabel, respell
from .numbers import into_bands, read_numbers, standardized
from .samples import load_samples, note_surplus, open_samples, read_rows
from .sources import Source, open_split

# With several attributes, each combination of values is fitted as a class too, within these limits.
MIN_COMBINATION_IMAGES, MAX_COMBINATIONS = 10, 100


def _read_column(
    dataset: Dataset, column: str, wanted: Sequence[str] | None, min_classes: int, notes: Notes, are_classes: bool
) -> tuple[list[str], NDArray[np.int64]]:
    names, ids = read_labels(dataset, column, notes, are_classes)
    if wanted is not None:
        if all(name.startswith(f"{column}=") and name not in names for name in wanted):
            names = [f"{column}={name}" for name in names]
        names = respell(names, wanted)
        if missing := [name for name in wanted if name not in names][:5]:
            raise ValueError(f"This split has no class named {missing}, only {names}. Choose another with `split`.")
        names, ids = list(wanted), relabel(names, ids, wanted)
    present = present_names(names, ids)
    if len(present) < min_classes:
        needed = "at least two classes are needed" if min_classes > 1 else "a class is needed"
        advice = " To fit one alone, name it with `concept` (--concept)." * len(present)
        raise notes.error(f"By column {column!r}, the data has images of {present} only; {needed}.{advice}")
    return names, ids


def _after(ids: NDArray[np.int64], names: Sequence[str]) -> NDArray[np.int64]:
    return np.where(ids == UNLABELLED, UNLABELLED, ids + len(names))


def _combinations(table: NDArray[np.int64], names: list[str]) -> tuple[list[str], NDArray[np.int64]]:
    """The names of the combinations of labels that have enough images, and each row's id after those of `names`."""
    found, inverse, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    usable = (found != UNLABELLED).all(1) & (counts >= MIN_COMBINATION_IMAGES)
    added = [combination_name([names[index] for index in ids]) for ids in found[usable]]
    if not 2 <= len(set(added)) == len(added) <= MAX_COMBINATIONS:
        added, usable = [], np.zeros_like(usable)
    return added, np.where(usable, len(names) + usable.cumsum() - 1, UNLABELLED)[inverse.ravel()]


def _read_measured(
    dataset: Dataset, types: Mapping[str, tuple[str | None, str | None]], takes_numbers: bool, notes: Notes
) -> dict[str, NDArray[np.float64]]:
    """The values of those columns that hold a number. `types` has what the user says of each column."""
    if not takes_numbers:
        if any("number" in said for said in types.values()):
            raise ValueError("`label_type` is 'number', and only `fit_gegm` takes numbers, with its usual objective.")
        return {}
    read = {name: read_numbers(dataset, name, notes, *said) for name, said in types.items()}
    return {name: values for name, values in read.items() if values is not None}


def _with_derived(
    table: NDArray[np.int64], names: list[str], attributes: list[str], numbers: Mapping[str, Number]
) -> tuple[NDArray[np.int64], list[str], list[str]]:
    """The ids, names and attributes with those of combinations, and then of the bands in the table's last columns."""
    table, bands = np.hsplit(table, [table.shape[1] - len(numbers)])
    if len(attributes) > 1:
        added, ids = _combinations(table, names)
        table, names = np.column_stack([table, ids]), names + added
        attributes = attributes + ["+".join(attributes)] * bool(added)
    for (name, number), ids in zip(numbers.items(), bands.T, strict=True):
        table, names = np.column_stack([table, _after(ids, names)]), names + number.band_names(name)
    return table, names, [*attributes, *numbers]


def load_labelled_images(
    source: Source,
    shape: Sequence[int] | Callable[[Dataset, str], Sequence[int]],
    options: DataOptions,
    *,
    max_images: int | None,
    seed: int,
    preferred_splits: Sequence[str] = ("train",),
    class_names: Sequence[str] | None = None,
    min_classes: int = 2,
    max_classes: float = math.inf,
    takes_numbers: bool = False,
) -> LabelledImages:
    """Read up to `max_images` in `shape`, or in the one that it gives for the split and its column of samples.

    With `class_names`, use those classes and their ids.
    """
    dataset = open_split(source, options, preferred_splits, min_classes, max_images, seed, class_names)
    max_images = len(dataset) if max_images is None else max_images
    column = find_sample_column(dataset.features, options.image_column)
    notes = notes_of(dataset)
    given = options.label_column or notes.label_columns or spare_column(dataset.features, shape)
    columns = find_label_columns(dataset.features, given)
    if not notes.label_columns:
        notes.sentences.insert(0, f"The labels are from column {', '.join(map(repr, columns))}.")
    types = {name: options.label_types(place) for place, name in enumerate(columns)}
    measured = _read_measured(dataset, types, takes_numbers, notes)
    named = [name for name in columns if name not in measured]
    has_attributes = len(columns) > 1 or bool(measured)
    if has_attributes and any("=" in name for name in columns):
        raise ValueError(f"The attributes are {columns}. Rename those that have '=' in them.")
    names: list[str] = []
    numbers: dict[str, Number] = {}
    table = np.empty((len(dataset), len(columns)), np.int64)
    for place, name in enumerate(named):
        own, ids = _read_column(dataset, name, class_names, min_classes, notes, "class" in types[name])
        table[:, place] = _after(ids, names)
        names += [f"{name}={value}" for value in own] if has_attributes else own
    for place, (name, values) in enumerate(measured.items(), len(named)):
        numbers[name], table[:, place] = into_bands(values, name)
    labelled = (table != UNLABELLED).any(1)
    check_count("max_images", max_images, low=sum(len(np.unique(ids[ids != UNLABELLED])) for ids in table.T))

    combinations = np.unique(table, axis=0, return_inverse=True)[1].ravel()
    rows = choose_rows(np.where(labelled, combinations, UNLABELLED), max_images, seed)
    table = table[rows]
    note_surplus(notes, int(labelled.sum()) - len(rows), options)
    table, names, attributes = _with_derived(table, names, named * has_attributes, numbers)
    exact = [standardized(measured[name][rows], number) for name, number in numbers.items()]
    if len(names) > max_classes:
        raise ValueError(f"There are {len(names)} classes, and at this size the limit is {max_classes}. Lower `rank`.")
    images, places = np.nonzero(table != UNLABELLED)
    return LabelledImages(
        store=read_rows(dataset, column, rows, shape(dataset, column) if callable(shape) else shape, options, notes),
        remarks=notes.sentences,
        rows=torch.from_numpy(images),
        labels=torch.from_numpy(table[images, places]),
        class_names=names,
        num_unlabelled=int(np.sum(~labelled)) + notes.num_unlabelled,
        attributes=attributes,
        numbers=numbers,
        values=torch.from_numpy(np.stack(exact, 1)) if exact else None,
    )


def _classes_in(dataset: Dataset, column: str) -> list[str]:
    try:
        return present_names(*read_labels(dataset, column, Notes(), are_classes=True))
    except ValueError:
        return []


def load_concept(source: Source, shape: Sequence[int], options: DataOptions, name: str, limit: int) -> LabelledImages:
    """All the pictures of `source`, as one class."""
    if options.streaming or isinstance(source, IterableDataset | IterableDatasetDict):  # It would drop any labels.
        raise ValueError("A concept is not read from a stream. Give a folder or a `Dataset` of its pictures alone.")
    dataset, column = open_samples(source, replace(options, label_column=None), limit)
    for label in [
        *named_like(dataset.features, TABLE_LABELS),
        *spare_column(dataset.features, shape),
        *notes_of(dataset).label_columns,
    ]:
        if len(present := _classes_in(dataset, label)) > 1 and respell([name], present)[0] in present:
            raise ValueError(
                f"A concept takes every picture for {name!r}, and these are labelled {some(present)}. Give only its "
                "own pictures, or leave `concept` out to fit all the classes."
            )
    images = load_samples(dataset, column, shape, limit, options)
    return LabelledImages(**vars(images), labels=torch.zeros(len(images), dtype=torch.long), class_names=[name])

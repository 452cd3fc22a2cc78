"""Samples with a class each."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from datasets import Dataset, IterableDataset, IterableDatasetDict
from numpy.typing import NDArray
from torch import Tensor

from ..checks import check_count
from ..labels.classes import Classes
from ..labels.names import combination_name
from ..labels.numbers import Number
from ..options import DataOptions
from ..pictures.notes import Notes, notes_of, some
from .columns import TABLE_LABELS, find_label_columns, find_sample_column, named_like, spare_column
from .labels import UNLABELLED, choose_rows, every_nth_in_class, read_labels, relabel, respell
from .numbers import into_bands, read_numbers, standardized
from .samples import Samples, load_samples, note_surplus, open_samples, read_rows
from .sources import Source, open_split
from .store import Store

# With several attributes, each combination of values is fitted as a class too, within these limits.
MIN_COMBINATION_IMAGES, MAX_COMBINATIONS = 10, 100
HOLD_OUT_ONE_IN, FEWEST = 10, 5
FEWEST_OF_CONCEPT = 50  # With fewer, every picture is needed, and those held out would measure nothing.


@dataclass(frozen=True, kw_only=True)
class LabelledImages(Samples):
    """`labels` has a class id for each of `rows`. With `has_background`, the last class is the base's own samples.

    With several `attributes`, each class is named `attribute=value`, and an image has a row for each of its labels.
    The last attributes may be `numbers`: their classes are bands, and `values` has them standardized, by stored row.
    """

    labels: Tensor
    class_names: list[str]
    num_unlabelled: int = 0
    has_background: bool = False
    attributes: Sequence[str] = ()
    numbers: Mapping[str, Number] = field(default_factory=dict)
    values: Tensor | None = None

    @property
    def classes(self) -> Classes:
        """Without the background."""
        names = self.class_names[: len(self.class_names) - self.has_background]
        return Classes(names, attributes=self.attributes, numbers=self.numbers)

    @property
    def is_concept(self) -> bool:
        return len(self.class_names) - self.has_background == 1

    @property
    def class_counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.class_names))

    def subset(self, chosen: Tensor) -> Self:
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def all_labels(self, indices: Tensor) -> Tensor:
        """Those of the images at `indices`, `[indices, attributes]`, with `UNLABELLED` where one lacks a label."""
        if len(self.attributes) < 2:
            return self.labels[indices, None]
        owners = torch.nn.functional.pad(self.classes.members().int().argmax(0), (0, 1))
        table = torch.full((len(self.store), len(self.attributes)), UNLABELLED)
        table[self.rows, owners[self.labels]] = self.labels
        return table[self.rows[indices]]

    def joined(self, more: Samples, labels: Tensor) -> Self:
        parts = chain(self.store.batches(), more.store.batches())
        store = Store((len(self.store) + len(more.store), *self.shape), self.store.dtype, parts)
        rows = torch.cat([self.rows, len(self.store) + more.rows])
        values = self.values
        if values is not None:
            values = torch.nn.functional.pad(values, (0, 0, 0, len(more.store)), value=torch.nan)
        return replace(self, store=store, rows=rows, labels=torch.cat([self.labels, labels]), values=values)

    def with_background(self, background: Samples) -> Self:
        joined = self.joined(background, torch.full((len(background),), len(self.class_names)))
        return replace(joined, class_names=[*self.class_names, ""], has_background=True)

    def hold_out(self, generator: torch.Generator) -> tuple[LabelledImages, LabelledImages]:
        """Split off one in every `HOLD_OUT_ONE_IN` images of each class, or one of at least `FEWEST`."""
        shuffled = self.subset(torch.randperm(len(self), generator=generator))
        # An image with several labels counts under the first, and takes the others with it.
        once = shuffled.subset(torch.from_numpy(np.sort(np.unique(shuffled.rows.numpy(), return_index=True)[1])))
        ids = once.labels.numpy()
        chosen = every_nth_in_class(ids, HOLD_OUT_ONE_IN)
        chosen |= every_nth_in_class(ids, FEWEST) & (np.bincount(ids)[ids] < HOLD_OUT_ONE_IN)
        chosen &= not (self.is_concept and len(self) < FEWEST_OF_CONCEPT)
        held = torch.isin(shuffled.rows, once.rows[torch.from_numpy(chosen)])
        return shuffled.subset(~held), shuffled.subset(held)

    def balanced_indices(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` indices, shuffled, with the classes in equal shares and no image repeated sooner than it must be."""
        members = [torch.nonzero(self.labels == label)[:, 0] for label in self.labels.unique()]
        if count < len(members):
            members = [members[index] for index in torch.randperm(len(members), generator=generator)[:count]]
        turns = torch.arange(-(-count // len(members)))
        drawn = [rows[torch.randperm(len(rows), generator=generator)][turns % len(rows)] for rows in members]
        return torch.stack(drawn, dim=1).flatten()[torch.randperm(count, generator=generator)]

    def digest(self) -> str:
        labels = self.labels.tolist() + ([] if self.values is None else self.values.tolist())
        return hashlib.sha256(f"{super().digest()} {self.class_names} {labels}".encode()).hexdigest()

    def describe(self) -> str:
        pairs = [*zip(self.class_names, self.class_counts.tolist(), strict=True)][: self.classes.num_classes]
        counts = ", ".join(f"{name!r}: {count}" for name, count in pairs)
        parts = [f" in {len(pairs)} {'class' if len(pairs) == 1 else 'classes'} ({counts})"] * bool(pairs)
        parts += [f" with {name!r} from {low:g} to {high:g}" for name, (low, high) in self.classes.ranges.items()]
        skipped = f" Skipped {self.num_unlabelled} unlabelled." if self.num_unlabelled else ""
        classes = f"{len(self.store)} images{','.join(parts)}.{skipped}"
        return " ".join([classes, *self.remarks])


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
    present = [names[index] for index in np.unique(ids[ids != UNLABELLED])]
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
    measured: dict[str, NDArray[np.float64]] = {}
    types = {name: options.label_types(place) for place, name in enumerate(columns)}
    for name in columns:
        if not takes_numbers and "number" in types[name]:
            raise ValueError("`label_type` is 'number', and only `fit_gegm` takes numbers, with its usual objective.")
        if takes_numbers and (values := read_numbers(dataset, name, notes, *types[name])) is not None:
            measured[name] = values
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
    (table, bands), attributes = np.hsplit(table, [len(named)]), named * has_attributes
    if len(named) > 1:
        added, ids = _combinations(table, names)
        table, names = np.column_stack([table, ids]), names + added
        attributes = attributes + ["+".join(attributes)] * bool(added)
    for (name, number), ids in zip(numbers.items(), bands.T, strict=True):
        table, names = np.column_stack([table, _after(ids, names)]), names + number.band_names(name)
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
        attributes=[*attributes, *numbers],
        numbers=numbers,
        values=torch.from_numpy(np.stack(exact, 1)) if exact else None,
    )


def _classes_in(dataset: Dataset, column: str) -> list[str]:
    try:
        names, ids = read_labels(dataset, column, Notes(), are_classes=True)
    except ValueError:
        return []
    return [names[index] for index in np.unique(ids[ids != UNLABELLED])]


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

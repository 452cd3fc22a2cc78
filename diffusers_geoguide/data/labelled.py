"""Samples with a class each."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..labels.classes import Classes
from ..labels.numbers import Number
from .labels import UNLABELLED, every_nth_in_class
from .samples import Samples
from .store import Store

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
        classes = f"{len(self.store)} {'rows' if len(self.shape) == 1 else 'images'}{','.join(parts)}.{skipped}"
        return " ".join([classes, *self.remarks])

"""Samples with a class each."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from ..checks import check_count
from ..options import DataOptions
from .labels import UNLABELLED, choose_rows, every_nth_in_class, read_labels, relabel
from .samples import Samples, new_store, read_rows
from .sources import Source, find_label_column, find_sample_column, open_split


@dataclass(frozen=True, kw_only=True)
class LabelledImages(Samples):
    """`labels` has a class id for each of `rows`. With `has_background`, the last class is the base's own samples."""

    labels: Tensor
    class_names: list[str]
    num_unlabelled: int = 0
    has_background: bool = False

    @property
    def class_counts(self) -> Tensor:
        return self.labels.bincount(minlength=len(self.class_names))

    def subset(self, chosen: Tensor) -> Self:
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def with_background(self, background: Samples) -> Self:
        store = new_store(len(self.store) + len(background), self.shape, self.store.dtype)
        np.concatenate([self.store, background.store[background.rows.numpy()]], out=store)
        rows = torch.cat([self.rows, torch.arange(len(self.store), len(store))])
        labels = torch.cat([self.labels, torch.full((len(background),), len(self.class_names))])
        return replace(
            self, store=store, rows=rows, labels=labels, class_names=[*self.class_names, ""], has_background=True
        )

    def hold_out(self, one_in: int, generator: torch.Generator) -> tuple["LabelledImages", "LabelledImages"]:
        """Split off one in every `one_in` images of each class. A smaller class gives up none."""
        shuffled = self.subset(torch.randperm(len(self), generator=generator))
        held = torch.from_numpy(every_nth_in_class(shuffled.labels.numpy(), one_in))
        return shuffled.subset(~held), shuffled.subset(held)

    def balanced_indices(self, count: int, generator: torch.Generator) -> Tensor:
        """`count` indices, shuffled, with the classes in equal shares and no image repeated sooner than it must be."""
        members = [torch.nonzero(self.labels == label)[:, 0] for label in self.labels.unique()]
        turns = torch.arange(-(-count // len(members)))
        drawn = [rows[torch.randperm(len(rows), generator=generator)][turns % len(rows)] for rows in members]
        return torch.stack(drawn, dim=1).flatten()[torch.randperm(count, generator=generator)]

    def digest(self) -> str:
        return hashlib.sha256(f"{super().digest()} {self.class_names} {self.labels.tolist()}".encode()).hexdigest()

    def describe(self) -> str:
        pairs = zip(self.class_names, self.class_counts.tolist(), strict=True)
        counts = ", ".join(f"{name!r}: {count}" for name, count in pairs)
        skipped = f" Skipped {self.num_unlabelled} unlabelled." if self.num_unlabelled else ""
        return f"{len(self)} images in {len(self.class_names)} classes ({counts}).{skipped}"


def read_labelled(
    dataset: Dataset,
    shape: Sequence[int],
    options: DataOptions,
    max_images: int,
    seed: int,
    class_names: Sequence[str] | None = None,
) -> LabelledImages:
    """Read up to `max_images` of `dataset` in `shape`. With `class_names`, use those classes and their ids."""
    column = find_sample_column(dataset, options.image_column)
    names, ids = read_labels(dataset, find_label_column(dataset, options.label_column))
    if class_names is not None:
        ids = relabel(names, ids, class_names)
        if missing := [name for name in class_names if name not in names][:5]:
            raise ValueError(f"This split has no class named {missing}, only {names}. Choose another with `split`.")
        names = list(class_names)
    present = np.unique(ids[ids != UNLABELLED])
    if len(present) < 2:
        raise ValueError(f"The data has images of {[names[i] for i in present]} only; at least two classes are needed.")
    check_count("max_images", max_images, low=len(present))

    rows = choose_rows(ids, max_images, seed)
    return LabelledImages(
        store=read_rows(dataset, column, rows, shape, options.progress),
        rows=torch.arange(len(rows)),
        labels=torch.from_numpy(ids[rows]),
        class_names=names,
        num_unlabelled=int(np.sum(ids < 0)),
    )


def load_labelled_images(
    source: Source,
    shape: Sequence[int],
    options: DataOptions,
    *,
    max_images: int,
    seed: int,
    preferred_splits: Sequence[str] = ("train",),
    class_names: Sequence[str] | None = None,
) -> LabelledImages:
    """As `read_labelled`, from any source."""
    dataset = open_split(source, options.dataset_config_name, options.split, preferred_splits, labelled=True)
    return read_labelled(dataset, shape, options, max_images, seed, class_names)

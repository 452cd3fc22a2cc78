"""Which rows a data set has: each row's label and seed follow from its number alone."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checks import MAX_SAMPLES, check_request
from ..data.labels import respell
from ..labels.names import ClassNames

# PyTorch's CPU generator reads 32 bits of a seed, and among 100,000 hashed seeds two would probably be the same. So
# rows count up from their run's start. The stride is odd, so that every run has a start of its own.
SEEDS, STRIDE = 2**32, MAX_SAMPLES + 37


@dataclass(frozen=True)
class Plan:
    """`names` are those of the `label` column, and `counts` has the rows of each."""

    names: list[str]
    counts: list[int]

    def __len__(self) -> int:
        return sum(self.counts)

    def labels(self, rows: range) -> NDArray[np.int64]:
        """The classes take turns, so that any stretch of rows is a mix of them."""
        counts = np.array(self.counts)

        def rows_before(turn: int) -> int:
            return int(np.minimum(counts, turn).sum())

        first = bisect_right(range(counts.max()), rows.start, key=rows_before) - 1
        ids = chain.from_iterable(np.flatnonzero(counts > turn) for turn in range(first, counts.max()))
        skipped = rows.start - rows_before(first)
        return np.fromiter(islice(ids, skipped, skipped + len(rows)), np.int64)


def row_seeds(seed: int, rows: range) -> NDArray[np.int64]:
    """No two rows share one, and nor do runs whose seeds are less than a thousand apart."""
    return (seed * STRIDE % SEEDS + np.arange(rows.start, rows.stop)) % SEEDS


def _chosen(classes: ClassNames, labels: Sequence[Any]) -> list[str]:
    """A number's value, such as `contrast=0.3`, is a label as it is spelt."""
    names = [label if classes.number_in(label) else classes.names[classes.to_id(label)] for label in labels]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"`class_label` has {repeated[0]!r} twice. Name each class once.")
    if classes.attributes and len({name.partition("=")[0] for name in names}) > 1:
        raise ValueError(
            f"`class_label` has {names}, of several attributes, and a row has one label. Name the values of one "
            "attribute, or fitted combinations such as 'kind+colour=car+red'."
        )
    return names


def _usual(classes: ClassNames) -> list[str]:
    """The combinations of several attributes if those were fitted, or else the classes, or else a number's bands."""
    for attribute in filter(classes.is_combination, classes.attributes):
        return [name for name in classes.available if name.startswith(f"{attribute}=")]
    return [name for name in classes.available if not classes.number_in(name)] or classes.available


def plan_counts(classes: ClassNames, labels: Sequence[Any] | None, counts: Sequence[int]) -> Plan:
    """There is one count for all of `labels`, or one for each. The pipeline's classes keep their order."""
    chosen = _chosen(classes, labels) if labels else _usual(classes)
    asked = dict(zip(chosen, cycle(counts)))
    check_request("num_images_per_label", *((counts[0], len(chosen)) if len(counts) == 1 else (sum(counts),)))
    own = (name for index, name in enumerate(classes.names[: classes.num_classes]) if index != classes.null_id)
    names = list(dict.fromkeys([*own, *chosen]))
    return Plan(names, [asked.get(name, 0) for name in names])


def as_classes(classes: ClassNames, names: Sequence[str], column: str | None) -> list[str]:
    """The pipeline's spelling of the `names` in a data set's `column`."""
    return respell([f"{column}={name}" if column in classes.attributes else name for name in names], classes.names)


def plan_balance(
    classes: ClassNames, labels: Sequence[Any] | None, names: list[str], ids: NDArray[np.int64], column: str
) -> Plan:
    """What each class of `ids` lacks of the largest. The data's own names and ids are kept, so that the two join."""
    held, known = np.bincount(ids[ids >= 0], minlength=len(names)), as_classes(classes, names, column)
    lacking = held.max(initial=0) - held
    if labels:
        chosen = _chosen(classes, labels)
        if absent := [name for name in chosen if name not in known]:
            raise ValueError(f"The data has no class {absent[0]!r}, only {names}. Give `num_images_per_label` for it.")
        lacking *= np.isin(known, chosen)
    if unknown := [name for name, count in zip(known, lacking, strict=True) if count and name not in classes.available]:
        raise ValueError(
            f"The data lacks rows of {unknown}, and the pipeline draws only {classes.available}. Fit it on this data, "
            "or name the classes to fill up in `class_label`."
        )
    if not lacking.any():
        raise ValueError(
            f"There is nothing to balance, since no class{' of `class_label`' * bool(labels)} has fewer than the "
            f"largest's {held.max(initial=0)} rows. Give `num_images_per_label`."
        )
    check_request("rows to balance the data", int(lacking.sum()))
    return Plan(names, lacking.tolist())

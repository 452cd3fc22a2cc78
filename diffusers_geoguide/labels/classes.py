"""The labels of a call, read against a pipeline's classes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_number, to_builtin
from .names import ClassNames, combination_name
from .numbers import Value
from .target import Target

Label = int | str | np.integer | Tensor
Labels = Label | Mapping[Any, Any] | np.ndarray | Sequence[Label | Mapping[Any, Any]]

# The share of the reference that the avoided classes take; the data as a whole keeps the rest.
AVOIDED_SHARE = 0.5


def as_list(labels: Any) -> list[Any]:
    labels = to_builtin(labels)
    return list(labels) if isinstance(labels, Sequence) and not isinstance(labels, str | bytes) else [labels]


class Classes(ClassNames):
    """The classes that a pipeline can be asked for, in the order of their ids: `Classes(["cat", "dog"])`."""

    def members(self) -> Tensor:
        """Whether each class belongs to each attribute, `[attributes, classes]`."""
        owners = [self.attribute_of(index) for index in range(len(self.names))]
        return torch.tensor([[owner == attribute for owner in owners] for attribute in self.attributes or [""]])

    def rivals(self, background: bool = False) -> Tensor:
        """Whether two classes compete, `[classes, classes]`: those of one attribute do, and a last `background`."""
        members = torch.nn.functional.pad(self.members().float(), (0, int(background)), value=1)
        return members.T @ members > 0

    def _entries(self, label: Any) -> Iterator[tuple[Any, Any]]:
        """Each class of a label, with its weight."""
        for key, value in label.items() if isinstance(label, Mapping) else [(label, 1.0)]:
            if isinstance(label, Mapping) and isinstance(key, str) and key in self.numbers:
                yield Value(key, self.numbers[key].read(key, value)), 1.0
            elif isinstance(label, Mapping) and isinstance(key, str) and key in self.attributes:
                blend = value if isinstance(value, Mapping) else {to_builtin(value): 1.0}
                yield from ((f"{key}={name}", weight) for name, weight in blend.items())
            else:
                yield key, value

    def _read(self, label: Any) -> tuple[dict[int, float], dict[str, float]]:
        """The weight of each class, and the value of each number. A blend of values is their weighted mean."""
        weights: defaultdict[int, float] = defaultdict(float)
        values: defaultdict[str, float] = defaultdict(float)
        totals: defaultdict[str, float] = defaultdict(float)
        for name, weight in self._entries(label):
            found = name if isinstance(name, Value) else self.number_in(name) or self.to_id(name)
            check_number(f"class_label[{name!r}]", weight)
            if isinstance(found, int):
                weights[found] += float(weight)
            else:
                values[found.name] += float(weight) * found.value
            totals[self.attribute_of(found) if isinstance(found, int) else found.name] += float(weight)
        if not any(totals.values()):
            raise self._error(f"The blend {label!r} gives no class any weight")
        shares = {index: weight / totals[self.attribute_of(index)] for index, weight in weights.items() if weight}
        return shares, {name: value / totals[name] for name, value in values.items() if totals[name]}

    def _bands(self, values: dict[str, float]) -> dict[int, float]:
        first = {name: self.names.index(self.numbers[name].band_names(name)[0]) for name in values}
        return {first[n] + band: share for n in values for band, share in self.numbers[n].shares(values[n]).items()}

    def _as_combination(self, row: dict[int, float]) -> dict[int, float]:
        """A combination that was fitted as a class guides better than the sum of its attributes."""
        if not self.attributes or len(row) < 2 or set(row.values()) != {1.0}:
            return row
        ids = sorted(row, key=lambda index: self.attributes.index(self.attribute_of(index)))
        name = combination_name([self.names[index] for index in ids])
        return {self.names.index(name): 1.0} if name in self.names else row

    def target(
        self, class_label: Labels | None, negative_label: Labels | None, repeats: int, device: torch.device
    ) -> Target:
        """Parse a call's labels. Each one fills `repeats` rows in turn, and every row avoids all negative labels."""
        negatives = [] if negative_label is None else as_list(negative_label)
        if any(map(self.number_in, negatives)):
            raise ValueError(f"`negative_label` is {negative_label!r}, but only a class can be avoided.")
        avoided = set(map(self.to_id, negatives))
        # What is not a lone concept is the background, whose id comes after it.
        has_rest = avoided and len(self.names) == 1
        read = [({1: 1.0}, {}) if label is None and has_rest else self._read(label) for label in as_list(class_label)]
        if not (rows := [row for row, _ in read]):
            raise self._error("`class_label` is empty")
        for row in rows:
            if both := avoided & row.keys():
                raise ValueError(f"Class {self.names[min(both)]!r} is in both `class_label` and `negative_label`.")
            if alone := {*map(self.attribute_of, avoided)} - {*map(self.attribute_of, row)}:
                raise ValueError(f"To avoid a value of {min(alone)!r}, ask for another of its values too.")
            row.update({index: -AVOIDED_SHARE / len(avoided) for index in sorted(avoided)})
        rows = [self._as_combination(row) | self._bands(values) for row, values in read]
        width = max(map(len, rows))
        ids = torch.tensor([[*row, *[min(row)] * (width - len(row))] for row in rows])
        weights = torch.tensor([[*row.values(), *[0.0] * (width - len(row))] for row in rows])
        asked = torch.tensor(
            [[number.standardize(row.get(name, torch.nan)) for name, number in self.numbers.items()] for _, row in read]
        )
        ids, weights, asked = (part.repeat_interleave(repeats, dim=0).to(device) for part in (ids, weights, asked))
        members = self.members().to(device) if self.attributes else None
        return Target(ids, weights, members, asked if self.numbers else None)

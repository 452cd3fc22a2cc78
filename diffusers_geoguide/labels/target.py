"""What each image is to show: a class or a blend of classes, and any classes to steer away from."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..process import per_sample


@dataclass(frozen=True)
class Target:
    """Class ids and signed weights, both `[batch, terms]`. A row's positive weights sum to 1 for each attribute.

    `members`, `[attributes, classes]`, says which classes belong to each attribute, if there are several. The last
    attributes may be numbers, whose standardized `values` are `[batch, numbers]`, and NaN where none is asked for.
    """

    class_ids: Tensor
    weights: Tensor
    members: Tensor | None = None
    values: Tensor | None = None

    def __len__(self) -> int:
        return len(self.class_ids)

    def __getitem__(self, rows: slice | Tensor) -> Target:
        values = None if self.values is None else self.values[rows]
        return Target(self.class_ids[rows], self.weights[rows], self.members, values)

    @property
    def columns(self) -> tuple[Tensor, ...]:
        """The class ids of each term, `[batch]`."""
        return self.class_ids.unbind(1)

    def wanted(self) -> Target:
        """This target without the classes to avoid."""
        return replace(self, weights=self.weights.clamp(min=0))

    def without_numbers(self) -> Target:
        if self.values is None or self.members is None:
            return self
        is_band = self.members[-self.values.shape[1] :].any(0)
        return Target(self.class_ids, self.weights * ~is_band[self.class_ids], self.members)

    def dense(self, outputs: Tensor) -> Tensor:
        """The weight of each column of `outputs`, `[batch, classes]`."""
        return torch.zeros_like(outputs).scatter_add(1, self.class_ids, self.weights)

    def by_attribute(self, outputs: Tensor) -> Iterator[tuple[Target, Tensor]]:
        """Each attribute's part of this target, and the `outputs` that compete there, `[batch, classes]`.

        A background competes too, but not with attributes that are added up: it would hold that very combination.
        """
        if self.members is None:
            yield self, torch.ones_like(outputs, dtype=torch.bool)
            return
        parts = [Target(self.class_ids, self.weights * member[self.class_ids]) for member in self.members]
        is_single = torch.stack([(part.weights > 0).any(1) for part in parts]).sum(0) < 2
        background = is_single[:, None].expand(-1, outputs.shape[1] - self.members.shape[1])
        for part, member in zip(parts, self.members, strict=True):
            yield part, torch.cat([member.expand(len(self), -1), background], 1)

    def contrast(self, values: Iterable[Tensor], reference: Tensor | float) -> Tensor:
        """The weighted sum of `value - reference`, given a value `[batch, ...]` for each of `columns`."""
        pairs = zip(self.weights.unbind(1), values, strict=True)
        return torch.stack([per_sample(weight, value) * (value - reference) for weight, value in pairs]).sum(0)

    def pick(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """The entries of `outputs`, `[batch, classes]`, for each of `columns`."""
        return outputs.gather(1, self.class_ids).unbind(1)


# A function of a net's outputs, `[batch, classes]`, with one value for each image.
Objective = Callable[[Tensor], Tensor]

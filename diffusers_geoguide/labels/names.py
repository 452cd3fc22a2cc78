"""The names and ids of a pipeline's classes. It imports no PyTorch, so that a command can check a name at once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..checks import to_builtin
from .numbers import Number, Value


def combination_name(names: Sequence[str]) -> str:
    """`kind=car` and `colour=red` give `kind+colour=car+red`."""
    attributes, _, values = zip(*(name.partition("=") for name in names), strict=True)
    return f"{'+'.join(attributes)}={'+'.join(values)}"


@dataclass(frozen=True)
class ClassNames:
    """The names of a pipeline's classes by id, and the ids that cannot be asked for.

    With several `attributes`, each class is named `attribute=value`. `null_id` is a place among the ids that
    holds no class. The attributes that are `numbers` come last, and their names are those of their bands.
    """

    names: Sequence[str]
    unfitted: frozenset[int] = frozenset()
    attributes: Sequence[str] = ()
    null_id: int | None = None
    numbers: Mapping[str, Number] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.names, str):
            raise ValueError(f"`names` is {self.names!r}; give a list of names, such as [{self.names!r}].")
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ValueError(f"More than one class is named {repeated[0]!r}. Give each class a name of its own.")

    @classmethod
    def of_subspaces(cls, config: Mapping[str, Any]) -> Self:
        unfitted = frozenset(index for index, count in enumerate(config["class_counts"]) if not count)
        numbers = {name: Number(**number) for name, number in config.get("numbers") or ()}
        return cls(config["class_names"], unfitted, config.get("attributes") or (), numbers=numbers)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest value that each number was fitted on."""
        return {name: (number.low, number.high) for name, number in self.numbers.items()}

    @property
    def num_classes(self) -> int:
        """The ids after these are bands of numbers."""
        return len(self.names) - sum(len(number.centres) for number in self.numbers.values())

    def number_in(self, label: Any) -> Value | None:
        """The number and the value that a label such as `"contrast=0.3"` asks for, if it is one."""
        name, _, value = label.partition("=") if isinstance(label, str) else ("", "", "")
        return Value(name, self.numbers[name].read(name, value)) if name in self.numbers else None

    def is_combination(self, attribute: str) -> bool:
        return attribute == "+".join(name for name in self.attributes if name not in (attribute, *self.numbers))

    @property
    def available(self) -> list[str]:
        return [name for index, name in enumerate(self.names) if index not in self.unfitted]

    def attribute_of(self, index: int) -> str:
        return self.names[index].partition("=")[0] if self.attributes else ""

    def _error(self, problem: str) -> ValueError:
        count, ways = self.num_classes, []
        if count:
            listed = ", ".join(repr(name) for name in self.available if name not in self.names[count:])
            ways.append(f"an id from 0 to {count - 1} or one of these names: {listed}")
        ways += [f"a value of {name!r}, such as {{{name!r}: {n.mean:.3g}}}" for name, n in self.numbers.items()]
        return ValueError(f"{problem}. Give {'; or '.join(ways)}.")

    def to_id(self, label: Any) -> int:
        label = to_builtin(label)
        if isinstance(label, str) and label in self.names:
            index = self.names.index(label)
        elif isinstance(label, int) and not isinstance(label, bool) and 0 <= label < self.num_classes:
            index = label
            if str(index) != self.names[index] and str(index) in self.names:
                raise ValueError(
                    f"Label {index} is ambiguous: it is the id of the class named {self.names[index]!r}, and another "
                    f"class is named '{index}'. Pass the name, as a string."
                )
        else:
            raise self._error(f"Unknown class {label!r}")
        if index == self.null_id:
            raise self._error(f"Id {index} is the null class, which `eta=0` samples")
        if index in self.unfitted:
            raise self._error(f"Class {self.names[index]!r} had no images to learn from")
        return index

"""What a pipeline can be asked for, and the labels that a visitor's choices make."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from ..labels.names import ClassNames

Label = str | dict[str, str | float]
# Each attribute's chosen values. Plain classes go under `CLASSES`.
Chosen = Mapping[str, Sequence[str | float]]
CLASSES = ""


def offered(classes: ClassNames) -> dict[str, list[str]]:
    """The values of each attribute that is neither a number nor a fitted combination of the others."""
    if not classes.attributes:
        return {CLASSES: classes.available}
    return {
        attribute: [name.partition("=")[2] for name in classes.available if name.startswith(f"{attribute}=")]
        for attribute in classes.attributes
        if attribute not in classes.ranges and not classes.is_combination(attribute)
    }


def to_labels(chosen: Chosen, limit: int) -> list[Label]:
    """Each combination of one value for each attribute, in the command line's order. Empty attributes are left free."""
    given: dict[str, Any] = {attribute: values for attribute, values in chosen.items() if values}
    if not given:
        raise ValueError("Nothing is chosen. Choose a class or a value first.")
    check_total(math.prod(map(len, given.values())), limit)
    return (
        list(given[CLASSES])
        if CLASSES in given
        else [dict(zip(given, row, strict=True)) for row in product(*given.values())]
    )


def check_total(images: int, limit: int) -> None:
    if images > limit:
        raise ValueError(f"That makes {images:,} images, and the limit is {limit} at a time. Ask for fewer.")


def describe(label: Label) -> str:
    if isinstance(label, str):
        return label
    return ", ".join(
        f"{name} {value}" if isinstance(value, str) else f"{name} {value:.12g}" for name, value in label.items()
    )

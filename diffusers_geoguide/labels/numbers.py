"""A label that is a measurement."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, NamedTuple

from ..checks import to_builtin

# A value may lie this share of the fitted range beyond either end.
OVERHANG = 0.1
DECIMALS = 4  # of a standardized value, so that a label's units leave no trace in rounding


class Value(NamedTuple):
    name: str
    value: float


@dataclass(frozen=True)
class Number:
    """Its images are also grouped in bands of value, which have a Gaussian each, as classes do."""

    low: float
    high: float
    mean: float
    std: float
    centres: Sequence[float]  # the mean value in each band, rising
    error: float = 1.0  # of the net's reading of held-out images: a root mean square, in standard deviations

    def band_names(self, name: str) -> list[str]:
        digits = 3 + max(0, math.ceil(math.log10(max(abs(self.mean) / self.std, 1))))
        spellings = ([f"{name}={float(f'{c:.{count}g}'):.15g}" for c in self.centres] for count in range(digits, 99))
        return next(names for names in spellings if len(set(names)) == len(names))

    def standardize(self, value: float) -> float:
        return round((value - self.mean) / self.std, DECIMALS)

    def read(self, name: str, given: Any) -> float:
        """The value that a call asks for, as a number or as text."""
        value: Any = to_builtin(given)
        if isinstance(value, str):
            try:
                value = dict(zip(self.band_names(name), self.centres, strict=True)).get(f"{name}={value}") or float(
                    value
                )
            except ValueError:
                value = None
        slack = OVERHANG * (span := self.high - self.low)
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not -slack <= float(value) - self.low <= span + slack
        ):
            raise ValueError(
                f"{name!r} is {given!r}; it must be a number in the range that was fitted, {self.low:.12g} to "
                f"{self.high:.12g}."
            )
        return float(value)

    def shares(self, value: float) -> dict[int, float]:
        """The one or two bands about `value`, with weights that interpolate between them."""
        above = min(max(bisect_right(self.centres, value), 1), len(self.centres) - 1)
        low, high = self.centres[above - 1 : above + 1]
        share = round(min(max((value - low) / (high - low), 0.0), 1.0), DECIMALS)
        return {band: weight for band, weight in ((above - 1, 1 - share), (above, share)) if weight}


def to_config(numbers: Mapping[str, Number]) -> list[Any] | None:
    """As pairs, since a saved config sorts its keys."""
    return [[name, asdict(number)] for name, number in numbers.items()] or None

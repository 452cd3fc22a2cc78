"""A table's columns, and the monotone map between each one's values and the normal scores that a base learns.

In scores, a skewed or bounded column is as easy to learn as a Gaussian one, and every score stands for a valid value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd

KNOTS = 48
# A value that this share of the rows has is drawn exactly, as is each value of a column that has only a few.
TIED_SHARE, FEW_VALUES = 0.02, 32
# In standard deviations: the least gap between clusters of values that the scores keep, and the most that they give it.
MIN_GAP, MAX_GAP = 0.2, 2.0


def fold(values: NDArray, low: NDArray | float, high: NDArray | float) -> NDArray:
    """Reflect what lies outside `[low, high]` back in. Clipping would pile it up at the ends."""
    width = np.asarray(high - low)
    folded = high - np.abs((values - low) % np.where(width > 0, 2 * width, 1) - width)
    return np.where((low <= values) & (values <= high), values, folded.clip(low, high))


@dataclass(frozen=True)
class Column:
    """The map runs straight between knots. A tied value has two, and all the scores between them.

    `gaps` are the stretches of scores that keep clusters of values apart. What is drawn there goes to the nearer one.
    """

    name: str
    dtype: str
    is_whole: bool = False
    values: Sequence[float] = ()
    scores: Sequence[float] = ()
    gaps: Sequence[Sequence[float]] = ()

    def fitted(self, data: NDArray) -> Self:
        from scipy.special import ndtri  # Sampling need not wait for this import.

        levels, counts = np.unique(data, return_counts=True)
        shares = (np.append(0, counts.cumsum()) + 0.5) / (len(data) + 1)
        lower, middle, upper = ndtri(shares[:-1]), ndtri((shares[:-1] + shares[1:]) / 2), ndtri(shares[1:])
        is_discrete = len(levels) <= min(FEW_VALUES, len(data) / 3)
        is_tied = is_discrete | (counts >= max(3, TIED_SHARE * len(data)))
        gaps = np.diff(levels) / (data.std() or 1)
        is_gap = (gaps > MIN_GAP) & (np.abs(shares[1:-1] - 0.5) < 0.5 - TIED_SHARE) & (not is_discrete)
        shifts = np.append(0, np.cumsum(is_gap * gaps.clip(max=MAX_GAP)))
        # A knot on each side of a gap or a tied value keeps the line from crossing it.
        is_break = is_gap | is_tied[1:] | is_tied[:-1]
        is_knot = np.append(is_break, True) | np.append(True, is_break)
        is_knot[middle.searchsorted(np.linspace(middle[0], middle[-1], KNOTS))] = True
        ends = np.where(is_tied, [lower, upper], middle) + shifts
        kept = np.column_stack([is_knot, is_tied])
        return replace(
            self,
            is_whole=bool((levels == levels.round()).all()),
            values=levels.repeat(kept.sum(1)).tolist(),
            scores=ends.T[kept].round(7).tolist(),
            gaps=np.column_stack([ends[1, :-1], ends[0, 1:]])[is_gap].round(7).tolist(),
        )

    def to_scores(self, data: NDArray) -> NDArray:
        """A tied value gets the middle of its scores, and one outside the range that of the nearest end."""
        values, first = np.unique(self.values, return_index=True)
        lower, upper = np.array(self.scores)[[first, np.append(first[1:], 0) - 1]]
        data = data.clip(values[0], values[-1])
        place = values.searchsorted(data)
        return np.where(values[place] == data, (lower + upper)[place] / 2, np.interp(data, self.values, self.scores))

    def to_values(self, scores: NDArray) -> NDArray:
        for low, high in self.gaps:
            edges = np.where(scores < (low + high) / 2, low, high)
            scores = np.where((low < scores) & (scores < high), 2 * edges - scores, scores)
        values = np.interp(fold(scores, self.scores[0], self.scores[-1]), self.scores, self.values)
        return values.round() if self.is_whole else values


def rows_to_scores(rows: NDArray, columns: Sequence[Column]) -> NDArray:
    return np.column_stack([column.to_scores(part) for column, part in zip(columns, rows.T, strict=True)])


def scores_to_rows(scores: NDArray, columns: Sequence[Column]) -> NDArray:
    return np.column_stack([column.to_values(part) for column, part in zip(columns, scores.T, strict=True)])


def to_frame(rows: NDArray, columns: Sequence[Column]) -> pd.DataFrame:
    import pandas as pd  # Images need not wait for this import.

    return pd.DataFrame({column.name: part.astype(column.dtype) for column, part in zip(columns, rows.T, strict=True)})

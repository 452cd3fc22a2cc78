"""From a label column to class names and ids."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from datasets import ClassLabel, Dataset
from numpy.typing import NDArray

UNLABELLED = -1
MAX_CLASSES = 2000


def label_text(value: object, column: str) -> str | None:
    """A label's text, or `None` for the ways in which a missing label is stored."""
    if isinstance(value, float) and (value.is_integer() or np.isnan(value)):  # Integers with gaps are read as floats.
        value = None if np.isnan(value) else int(value)
    if value is None or value in (UNLABELLED, "-1", "-1.0", ""):
        return None
    if not isinstance(value, str | int):
        raise ValueError(f"Column {column!r} holds {value!r}; a label must be one name or whole number.")
    return unicodedata.normalize("NFC", str(value))  # macOS writes an accent apart from its letter.


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def read_labels(dataset: Dataset, column: str) -> tuple[list[str], NDArray[np.int64]]:
    """The class names, and each row's id or `UNLABELLED`. A `ClassLabel` column keeps its own ids."""
    feature, values = dataset.features[column], dataset.select_columns(column)[:][column]
    if isinstance(feature, ClassLabel):
        names = list(feature.names)
        ids = [UNLABELLED if value is None or value < 0 else value for value in values]
    else:
        texts = [label_text(value, column) for value in values]
        names = sorted({text for text in texts if text is not None}, key=_natural)
        index: dict[str | None, int] = {name: position for position, name in enumerate(names)}
        ids = [index.get(text, UNLABELLED) for text in texts]
    if len(names) > MAX_CLASSES:
        raise ValueError(f"Column {column!r} has {len(names)} classes; the limit is {MAX_CLASSES}.")
    return names, np.array(ids, dtype=np.int64)


def relabel(names: Sequence[str], ids: NDArray[np.int64], wanted: Sequence[str]) -> NDArray[np.int64]:
    """Match classes to `wanted` by name. Rows of any other class become unlabelled."""
    index = {name: position for position, name in enumerate(wanted)}
    return np.array([*(index.get(name, UNLABELLED) for name in names), UNLABELLED])[ids]


def rank_in_class(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many earlier rows share each row's class."""
    order = ids.argsort(kind="stable")
    ranks = np.empty_like(ids)
    ranks[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return ranks


def every_nth_in_class(ids: NDArray[np.int64], n: int) -> NDArray[np.bool_]:
    """Marks one row in `n` of each class, and none of a smaller class."""
    return rank_in_class(ids) % n == n - 1


def choose_rows(ids: NDArray[np.int64], limit: int, seed: int) -> NDArray[np.int64]:
    """Up to `limit` labelled rows at random, taken from the classes in turn so that the rare ones are kept whole."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(ids != UNLABELLED))
    return np.sort(rows[rank_in_class(ids[rows]).argsort(kind="stable")[:limit]])

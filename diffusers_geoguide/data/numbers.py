"""From a label column to measured values, if that is what it holds."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
from datasets import ClassLabel, Dataset
from numpy.typing import NDArray
from scipy.stats import rankdata

from ..labels.numbers import DECIMALS, Number
from ..models.subspaces import MIN_CLASS_IMAGES
from ..pictures.notes import Notes, some
from .labels import MAYBE_MISSING, NUMBER, UNLABELLED, WHOLE, is_measurement, label_text
from .words import words

MAX_BANDS, IMAGES_PER_BAND = 7, 15
# More whole numbers than this may be measurements, unless they count from 0 or 1 under a name that says they are ids.
MANY = 20
ID_WORDS = {"label", "labels", "class", "classes", "category", "target", "id", "y", "type", "kind", "group", "cluster"}
ID_WORDS |= {"breed", "species", "genus", "person", "identity", "letter", "character", "style", "artist"}


def texts_of(dataset: Dataset, column: str) -> list[str | None]:
    return [label_text(value, column) for value in dataset.select_columns(column)[:][column]]


def is_fraction(text: str | None) -> bool:
    return bool(text and NUMBER.fullmatch(text) and not WHOLE.fullmatch(text))


def _is_ambiguous(counts: Counter[str], column: str, surplus: int) -> bool:
    ids = sorted(map(int, counts.keys() - {"-1"}))
    if len(ids) <= MANY:
        return is_measurement(counts, surplus)
    return is_measurement(counts, surplus) or not (
        ids[0] in (0, 1) and ids[-1] < 2 * len(ids) and ID_WORDS.intersection(words(column))
    )


def _to_floats(counts: Counter[str], column: str) -> dict[str, float]:
    if others := [text for text in counts if not re.fullmatch(rf"\d+|{NUMBER.pattern}", text, re.IGNORECASE)]:
        raise ValueError(
            f"Column {column!r} is read as a number, and holds {some(others)}. Correct or empty those cells, or set "
            "`label_type` to 'class'."
        )
    commas = [text for text in counts if "," in text]
    if commas and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text) for text in commas):
        raise ValueError(
            f"Column {column!r} holds {some(commas)}, whose comma may mark thousands or decimals. Save it with no "
            "thousands separator, and with decimal points."
        )
    values = {text: float(text.replace(",", ".")) for text in counts}
    if endless := [text for text, value in values.items() if not np.isfinite(value)]:
        raise ValueError(f"Column {column!r} holds {some(endless)}. Give finite numbers, or empty those cells.")
    return values


def read_numbers(
    dataset: Dataset, column: str, notes: Notes, label_type: str | None, if_ambiguous: str | None = None
) -> NDArray[np.float64] | None:
    """Each row's value or NaN; or `None` if the column holds classes. With no `label_type`, fractions are numbers."""
    if isinstance(dataset.features[column], ClassLabel) or (notes.from_folders and label_type is None):
        if label_type == "number":
            raise ValueError(f"Column {column!r} is a `ClassLabel`, not a number. Leave `label_type` out.")
        return None
    if label_type == "class":
        return None
    texts = texts_of(dataset, column)
    counts = Counter(text for text in texts if text and text not in MAYBE_MISSING)
    if label_type is None:
        if all(map(WHOLE.fullmatch, counts)):
            if not _is_ambiguous(counts, column, notes.num_surplus) or if_ambiguous == "class":
                return None
            if if_ambiguous is None:
                raise ValueError(
                    f"Column {column!r} has {len(counts)} different whole numbers, such as {some(counts)}, which "
                    "may be measurements or the ids of classes. Set `label_type` (--label_type) to 'number' or 'class'."
                )
        elif 2 * sum(n for t, n in counts.items() if NUMBER.fullmatch(t)) <= counts.total() or not any(
            map(is_fraction, counts)
        ):
            return None
    values = _to_floats(counts, column)
    return np.array([values.get(text or "", np.nan) for text in texts])


def into_bands(values: NDArray[np.float64], column: str) -> tuple[Number, NDArray[np.int64]]:
    """Bands of about equal size that keep equal values together, and each row's band or `UNLABELLED`."""
    known = values[is_known := ~np.isnan(values)]
    if len(np.unique(known)) < 2:
        held = f"only the value {known[0]:g}" if len(known) else "no values"
        raise ValueError(f"Column {column!r} has {held}, so there is nothing to learn from it. Choose another.")
    number = Number(float(known.min()), float(known.max()), float(known.mean()), float(known.std()), ())
    count = min(max(len(known) // IMAGES_PER_BAND, 2), MAX_BANDS)
    bands = np.unique((rankdata(known) - 0.5) * count // len(known), return_inverse=True)[1]
    is_large = np.bincount(bands) >= MIN_CLASS_IMAGES  # Ties can leave a band too small. It joins the one below.
    bands = (is_large.cumsum() - 1).clip(0)[bands]
    if not bands.any():
        raise ValueError(f"Column {column!r} has too few images with different values to learn from. Add some.")
    ids = np.full(len(values), UNLABELLED)
    ids[is_known] = bands
    return replace(number, centres=(np.bincount(bands, known) / np.bincount(bands)).tolist()), ids


def standardized(values: NDArray[np.float64], number: Number) -> NDArray[np.float32]:
    return ((values - number.mean) / number.std).round(DECIMALS).astype(np.float32)

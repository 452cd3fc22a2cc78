"""From a label column to class names and ids."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
from datasets import ClassLabel, Dataset
from numpy.typing import NDArray

from ..pictures.notes import Notes, some

UNLABELLED = -1
MAX_CLASSES = 2000
MISSING = re.compile(r"nan|n/a|null|<na>|\\n|\?|#(n/a|value!|ref!|div/0!|name\?|num!|null!)|", re.IGNORECASE)
# These are names, unless every other label is a number.
MAYBE_MISSING = {"NA", "None", "-"}
WHOLE = re.compile(r"-?(0|[1-9]\d*)")
NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)|\d*[.,]\d+(e[+-]?\d+)?|\d+e[+-]\d+|\d+\.|inf(inity)?)", re.IGNORECASE)
# Pairs of initials, whose letter case means nothing.
INITIALS = {"m", "f"}, {"y", "n"}, {"t", "f"}


def _tidy(text: str) -> str:
    # macOS writes an accent apart from its letter.
    return " ".join(unicodedata.normalize("NFC", text).replace("\u200b", "").replace("\ufeff", "").split())


def _whole(text: str) -> str:
    """1.0, +1 and 1.00E+00 as 1, and other text as it is. 1,000 may be a thousand."""
    text = re.sub(r"^\u2212(?=\d)", "-", text)
    digits = unicodedata.normalize("NFKC", text) if text.isdecimal() else text
    if WHOLE.fullmatch(digits):
        return digits
    if NUMBER.fullmatch(text) and not re.search(r",\d{3}$", text) and float(text.replace(",", ".")).is_integer():
        return str(int(float(text.replace(",", "."))))
    return text


def spelling(text: str) -> str:
    """What the spellings of one label have in common. A lone letter keeps its case, and 007 its zeros."""
    attribute, equals, value = _tidy(text).rpartition("=")
    value = re.sub(r"(?<=[^\W\d_]{2})([_-](?=[^\W\d_]{2})|\.$)", " ", _whole(value)).strip()  # sea_lion, Dog.
    return attribute + equals + (value if len(value) == 1 else unicodedata.normalize("NFKC", value).casefold())


def label_text(value: object, column: str) -> str | None:
    """A label's text, or `None` for the ways in which a missing label is stored. -1 depends on the other labels."""
    if isinstance(value, float):  # Integers with gaps are read as floats.
        value = int(value) if value.is_integer() else repr(value)
    if value is None:
        return None
    if not isinstance(value, str | int):
        raise ValueError(f"Column {column!r} holds {value!r}; a label must be one name or number.")
    text = _whole(_tidy(str(value)))
    return None if MISSING.fullmatch(text) else text


def minus_one_is_a_class(texts: Collection[str | None]) -> bool:
    """Beside 1 alone, or beside other negative numbers. Elsewhere it marks a row as unlabelled."""
    others = {text for text in texts if text and text != "-1" and text not in MAYBE_MISSING}
    return others == {"1"} or any(text[0] == "-" and WHOLE.fullmatch(text) for text in others)


def is_measurement(counts: Mapping[str, int], surplus: int = 0) -> bool:
    """Whether the labels are fractions or lists, or are many and hardly repeat. `surplus` rows were not counted."""
    numbers = [text for text in counts if NUMBER.fullmatch(text)]
    if len(numbers) > len(counts) / 2 and not all(WHOLE.fullmatch(_whole(text)) for text in numbers):
        return True
    if any(re.fullmatch(r'\[.*,.*\]|\{".*\}', text) for text in counts):
        return True
    return len(counts) > 10 and sum(counts.values()) + surplus < 3 * len(counts)


def check_class_count(count: int, column: str) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"Column {column!r} has {count} classes or more; the limit is {MAX_CLASSES}.")


def _natural(name: str) -> tuple[list[str | int], str]:
    """A sort key under which 2 comes before 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))], name


def _merge_spellings(counts: Counter[str], column: str, notes: Notes) -> dict[str, str]:
    """The name of each text: the commonest of its spellings."""
    are_initials = {text.lower() for text in counts} in INITIALS
    groups, lookalikes = defaultdict(list), defaultdict(list)
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        groups[text.lower() if are_initials else spelling(text)].append(text)
    twins = [texts for texts in groups.values() if len(texts) > 1]
    for texts in twins:
        cases = {unicodedata.normalize("NFKC", _whole(text)) for text in texts}
        is_usual = all(text in (text.lower(), text.upper(), text.title(), text.capitalize()) for text in cases)
        # `Cat` and `cat` are one word, but `Co` and `CO`, or `Aa` and `AA`, may be two symbols.
        if len(cases) > 1 and not are_initials and not (is_usual and any(len(other[0]) > 2 for other in twins)):
            raise ValueError(
                f"Column {column!r} has the labels {texts}, which differ only in letter case. Spell them alike if they "
                "are one class, and give them different names if they are not."
            )
        notes.say(f"Read {some(texts[1:])} as {texts[0]!r}.")
    for first, *_ in groups.values():
        lookalikes[first.lower().lstrip("0")].append(first)
    if apart := [texts for texts in lookalikes.values() if len(texts) > 1]:
        notes.say(f"Kept apart as classes: {some(apart)}.", doubt=True)
    return {text: texts[0] for texts in groups.values() for text in texts}


def _missing(counts: Counter[str], column: str, notes: Notes) -> set[str]:
    """The texts that mark a row as unlabelled in this column, though they may be classes in another."""
    missing = MAYBE_MISSING & counts.keys()
    if missing and not all(map(WHOLE.fullmatch, counts.keys() - missing)):
        notes.say(f"Read {some(sorted(missing))} as a class; empty its cells if it marks a missing label.", doubt=True)
        missing = set()
    if "-1" in counts and not minus_one_is_a_class(counts):
        missing.add("-1")
        if counts.keys() - missing == {"0", "1"}:
            notes.say(f"In column {column!r}, -1 is read as unlabelled; rename it if it is a third class.", doubt=True)
    return missing


def read_labels(
    dataset: Dataset, column: str, notes: Notes, are_classes: bool = False
) -> tuple[list[str], NDArray[np.int64]]:
    """The class names, and each row's id or `UNLABELLED`. A `ClassLabel` column keeps its own names and ids.

    Labels that look like measurements are refused, unless they are known to be classes.
    """
    feature, values = dataset.features[column], dataset.select_columns(column)[:][column]
    if isinstance(feature, ClassLabel):
        check_class_count(feature.num_classes, column)
        ids = [UNLABELLED if value is None or value < 0 else value for value in values]
        return list(feature.names), np.array(ids, dtype=np.int64)
    texts = [value and _tidy(value) if notes.from_folders else label_text(value, column) for value in values]
    counts = Counter(filter(None, texts))
    if not notes.from_folders:
        missing = _missing(counts, column, notes)
        marks = {str(value) for value, text in zip(values, texts, strict=True) if text is None and value} | missing
        if marks:
            notes.say(f"In column {column!r}, {some(sorted(marks))} means unlabelled.")
        counts = Counter({text: count for text, count in counts.items() if text not in missing})
        check_class_count(len(counts), column)
        if not are_classes and is_measurement(counts, notes.num_surplus):
            raise ValueError(
                f"Column {column!r} has {len(counts)} different values, such as {some(counts)}, which look like "
                "measurements or ids. A class is one name or whole number that many pictures share, and only "
                "`fit_gegm` takes measurements. If they are classes, set `label_type` to 'class'; or choose another "
                "`label_column`, which is 'folder' for class folders."
            )
    name_of = _merge_spellings(counts, column, notes)
    names = sorted(set(name_of.values()), key=_natural)
    check_class_count(len(names), column)
    index = {name: position for position, name in enumerate(names)}
    return names, np.array([index[name_of[text]] if text in name_of else UNLABELLED for text in texts], dtype=np.int64)


def present_names(names: Sequence[str], ids: NDArray[np.int64]) -> list[str]:
    """Those that some row has."""
    return [names[index] for index in np.unique(ids[ids != UNLABELLED]).tolist()]


def respell(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """Each name as `known` spells it, where exactly one there can be meant, and no other name means it better."""
    spellings, exact = defaultdict(list), set(names) & set(known)
    for name in set(known) - exact:
        spellings[spelling(name)].append(name)
    matches = ([] if name in exact else spellings[spelling(name)] for name in names)
    return [found[0] if len(found) == 1 else name for name, found in zip(names, matches, strict=True)]


def relabel(names: Sequence[str], ids: NDArray[np.int64], wanted: Sequence[str]) -> NDArray[np.int64]:
    """Match classes to `wanted` by name. Rows of any other class become unlabelled."""
    index = {name: position for position, name in enumerate(wanted)}
    return np.array([*(index.get(name, UNLABELLED) for name in names), UNLABELLED])[ids]


def rank_in_class(ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """How many earlier rows share each row's class."""
    return pd.Series(ids).groupby(ids).cumcount().to_numpy()


def every_nth_in_class(ids: NDArray[np.int64], n: int) -> NDArray[np.bool_]:
    """Marks one row in `n` of each class, and none of a smaller class."""
    return rank_in_class(ids) % n == n - 1


def choose_rows(ids: NDArray[np.int64], limit: int, seed: int) -> NDArray[np.int64]:
    """Up to `limit` labelled rows at random, taken from the classes in turn so that the rare ones are kept whole."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(ids != UNLABELLED))
    return np.sort(rows[rank_in_class(ids[rows]).argsort(kind="stable")[:limit]])

"""Tables of numbers as data: which of their columns a base learns, and reading those."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, Value
from numpy.typing import NDArray

from ..models.columns import Column
from ..models.shapes import Shape
from ..options import DataOptions
from ..pictures.notes import Notes, some
from .columns import TABLE_LABELS, holds_numbers, is_row_number, named_like
from .words import plain, words

ID_WORDS = {"id", "idx", "uid", "key"}
MIN_IDS = 20


def to_arrow(values: pd.Series) -> pa.Array:
    """Categories become their values, and a column of mixed types becomes text."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException:
        return pa.array(values.astype(str), from_pandas=True)


def read_frame(frame: pd.DataFrame) -> Dataset:
    """Its index is not one of its columns."""
    names = [str(name) for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"The table has several columns named {some(repeated)}. Give each a name of its own.")
    return Dataset(pa.table([to_arrow(values) for _, values in frame.items()], names))


def match_columns(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """Each of `names` as `present` spells it, which may differ in letter case and spaces."""
    spare = [name for name in present if name not in names]
    found = [[name] if name in present else [other for other in spare if plain(other) == plain(name)] for name in names]
    if missing := [name for name, matches in zip(names, found, strict=True) if len(matches) != 1]:
        raise ValueError(
            f"The base was trained on the columns {some(missing, 10)}, which this table lacks. It has "
            f"{some(present, 20)}. Add or rename them."
        )
    return [matches[0] for matches in found]


def _label_columns(features: Features, options: DataOptions, notes: Notes) -> list[str]:
    typed = [name for name, feature in features.items() if isinstance(feature, ClassLabel)]
    if found := options.label_column or notes.label_columns or typed:
        return found
    if len(named := named_like(features, TABLE_LABELS)) > 1:
        raise ValueError(f"Cannot tell which of {named} is the label column. Set `label_column` (--label_column).")
    return named


def _value_columns(features: Features, options: DataOptions, notes: Notes) -> list[str]:
    """All but the labels, the index and those that `options` ignore."""
    labels, ignored = _label_columns(features, options, notes), getattr(options, "ignore_columns", None) or []
    if unknown := [name for name in labels + ignored if name not in features]:
        raise ValueError(f"There is no column {some(unknown)}. The table has {some(features, 20)}.")
    names = [name for name in features if name not in labels + ignored + notes.label_columns + notes.index_columns]
    return [name for name in names if not is_row_number(name)]


def _read(dataset: Dataset, names: Sequence[str]) -> pa.Table:
    return dataset.select_columns(list(names)).with_format("arrow")[:]


def _is_id(name: str, values: pa.ChunkedArray) -> bool:
    """Whole numbers that never repeat, and that are named as ids or lie too close together for chance."""
    if not pa.types.is_integer(values.type) or values.null_count or len(values.unique()) < len(values):
        return False
    is_dense = len(values) >= MIN_IDS and np.ptp(values.to_numpy().astype(float)) < 2 * len(values)
    return bool(is_dense or ID_WORDS.intersection(words(name)) or plain(name) in ("index", "row"))


def _fault(feature: Any, values: pa.ChunkedArray, rows: NDArray[np.int64]) -> str | None:
    """Why a column cannot be learned, and what would mend it."""
    if holds_numbers(feature) or values.null_count == len(values):
        gaps = rows[~np.isfinite(values.cast(pa.float64(), safe=False).to_numpy()[rows])]
        return (
            f"has {len(gaps)} empty or infinite cells, the first in row {gaps[0] + 1} of the data: fill them in, or "
            "drop those rows"
            if len(gaps)
            else None
        )
    if not isinstance(feature, Value) or "string" not in feature.dtype:
        return f"holds {feature.dtype if isinstance(feature, Value) else 'categories or lists'}: make numbers of it"
    texts = values.to_pandas().dropna()
    words_first = pd.to_numeric(texts.str.replace(",", "."), errors="coerce").notna().sort_values(kind="stable")
    row = words_first.index[0]
    return (
        f"holds text, such as {texts[row][:40]!r} in row {row + 1} of the data: write plain numbers with no units, or "
        "make a 0/1 column for each category"
    )


def _refuse(faults: dict[str, str | None], way_out: str, notes: Notes) -> None:
    if lines := [f"Column {name!r} {fault}." for name, fault in faults.items() if fault]:
        raise notes.error("\n".join([*lines, way_out]))


def table_columns(dataset: Dataset, options: DataOptions, notes: Notes) -> list[Column]:
    """The columns for a new base to learn. One error names all that it cannot."""
    features, rows = dataset.features, np.arange(len(dataset))
    if not (names := _value_columns(features, options, notes)):
        raise ValueError(f"Of the table's columns, {some(features, 20)}, none is left to learn.")
    table = _read(dataset, names)
    ids = "looks like ids, since no two rows share a value: if it is a measurement, store it as floats"
    _refuse(
        {name: ids if _is_id(name, table[name]) else _fault(features[name], table[name], rows) for name in names},
        "A base learns numbers and booleans. Leave other columns out with `ignore_columns` (--ignore_columns), and "
        "name the labels with `label_column` (--label_column). For a list of pictures, give the folder that holds "
        "them, or set `image_column`.",
        notes,
    )
    types = {name: table[name].type for name in names}
    return [
        Column(name, "float64" if pa.types.is_decimal(kind) else np.dtype(kind.to_pandas_dtype()).name)
        for name, kind in types.items()
    ]


def _names_for(features: Features, shape: Shape, options: DataOptions, notes: Notes) -> list[str]:
    """The table's name for each of the base's values."""
    if shape.columns:
        names = match_columns([column.name for column in shape.columns], list(features))
        if both := [
            name for name in _label_columns(features, options, notes) if name in names and options.label_column
        ]:
            notes.say(
                f"The base draws the label column {some(both)} too. To keep it out, train with `label_column`.", True
            )
        return names
    if len(names := _value_columns(features, options, notes)) != shape[0]:
        raise ValueError(
            f"The base makes vectors of {shape[0]} values, and beside its labels the table has {len(names)} columns: "
            f"{some(names, 20)}. Give it the base's columns, in their order."
        )
    notes.say(f"The base's values have no names, so the columns are taken in their order: {some(names, 20)}.")
    return names


def read_columns(
    dataset: Dataset, rows: NDArray[np.int64], shape: Shape, options: DataOptions, notes: Notes
) -> NDArray[np.float64]:
    """`[rows, size]`, in the order of the base's columns."""
    if len(shape) != 1:
        raise ValueError(
            f"The base makes images, and the data is a table of {some(dataset.features, 10)}. If it lists pictures, "
            "give the folder that holds it and them, or set `image_column` (--image_column)."
        )
    table = _read(dataset, names := _names_for(dataset.features, shape, options, notes))
    faults = {name: _fault(dataset.features[name], table[name], rows) for name in names}
    _refuse(faults, "The base reads a number or a boolean in each of its columns.", notes)
    used = [*names, *_label_columns(dataset.features, options, notes)]
    if others := [name for name in dataset.features if name not in used and not is_row_number(name)]:
        notes.say(f"Not among the base's columns: {some(others, 10)}.")
    values = np.column_stack([table[name].cast(pa.float64(), safe=False).to_numpy()[rows] for name in names])
    for column, part in zip(shape.columns, values.T, strict=False):
        if column.values and np.mean((part < column.values[0]) | (part > column.values[-1])) > 0.5:
            span = f"{column.values[0]:g} to {column.values[-1]:g}"
            notes.say(f"Most of column {column.name!r} lies outside the base's range, {span}. Check its units.", True)
    return values

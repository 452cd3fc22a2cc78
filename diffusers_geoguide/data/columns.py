"""Which columns of a data set hold the samples and the labels."""

import re
from collections.abc import Sequence

from datasets import Array2D, Array3D, ClassLabel, Features, Image, LargeList, List, Value

from ..models.shapes import Shape
from .words import plain

IMAGE_COLUMNS = "image", "img"
LABEL_COLUMNS = "label", "labels", "class"
TABLE_LABELS = *LABEL_COLUMNS, "target"
# In place of the column of samples, where each sample is a whole row.
WHOLE_ROWS = ""


def holds_vectors(feature: object) -> bool:
    inner = feature.feature if isinstance(feature, List | LargeList) else None
    return isinstance(inner, Value) and inner.dtype.startswith(("float", "int", "uint"))


def array_dtype(feature: object) -> str | None:
    """The type of the numbers, in a column of arrays or of nested lists."""
    if isinstance(feature, Array2D | Array3D):
        return feature.dtype
    if not isinstance(feature, List | LargeList):
        return None
    return feature.feature.dtype if _is_number(feature.feature) else array_dtype(feature.feature)


def _columns_of(features: Features, kind: type) -> list[str]:
    return [name for name, feature in features.items() if isinstance(feature, kind)]


def _is_number(feature: object) -> bool:
    return isinstance(feature, Value) and not feature.dtype.endswith(("string", "binary"))


def has_images(features: Features) -> bool:
    named = features.keys() & IMAGE_COLUMNS
    return bool(_columns_of(features, Image)) or not all(_is_number(features[name]) for name in named)


def holds_numbers(feature: object) -> bool:
    return isinstance(feature, Value) and feature.dtype.startswith(
        ("bool", "int", "uint", "float", "double", "decimal")
    )


def is_table(features: Features) -> bool:
    """Whether each cell is one value, and none is an image."""
    return not has_images(features) and all(isinstance(feature, Value | ClassLabel) for feature in features.values())


def is_row_number(name: str) -> bool:
    """Whether a column is named as pandas and R save an index."""
    return bool(re.fullmatch(r"|Unnamed: 0|__index_level_\d+__", name))


def spare_column(features: Features, shape: object) -> list[str]:
    """The one column of a table that the base of `shape` does not draw, if there is just one."""
    own = {plain(column.name) for column in shape.columns} if isinstance(shape, Shape) else set()
    spare = [name for name in features if plain(name) not in own and not is_row_number(name)]
    return spare if own and len(spare) == 1 and is_table(features) else []


def named_like(features: Features, usual: Sequence[str]) -> list[str]:
    return [name for name in usual if name in features] or [name for name in features if plain(name) in usual]


def _find_column(features: Features, option: str, given: str | None, typed: list[str], usual: Sequence[str]) -> str:
    named = named_like(features, usual)
    candidates = [given] if given else [name for name in named if name in typed] or typed or named
    if len(candidates) != 1 or candidates[0] not in features:
        problem = f"There is no column {given!r}" if given else f"Cannot tell which is the {option.replace('_', ' ')}"
        raise ValueError(f"{problem}. Set `{option}` (--{option}) to one of {list(features)}.")
    return candidates[0]


def find_sample_column(features: Features, given: str | None) -> str:
    """The column of images, or in data that has none, of vectors; or for a table, `WHOLE_ROWS`."""
    if not given and is_table(features):
        return WHOLE_ROWS
    typed = _columns_of(features, Image)
    if not has_images(features):
        typed = [name for name, feature in features.items() if holds_vectors(feature)]
    column = _find_column(features, "image_column", given, typed, IMAGE_COLUMNS)
    if _is_number(feature := features[column]):
        raise ValueError(
            f"Column {column!r} holds {feature.dtype}. Give images, or vectors as one column of lists; or for a table "
            "of numbers, leave `image_column` out."
        )
    return column


def find_label_columns(features: Features, given: Sequence[str] | None) -> list[str]:
    typed = _columns_of(features, ClassLabel)
    usual = TABLE_LABELS if is_table(features) and not named_like(features, LABEL_COLUMNS) else LABEL_COLUMNS
    return [_find_column(features, "label_column", name, typed, usual) for name in dict.fromkeys(given or [""])]

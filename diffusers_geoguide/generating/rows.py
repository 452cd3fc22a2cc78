"""What a pipeline returns, as the columns of a data set."""

import io
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Array3D, ClassLabel, Dataset, Features, Image, List, Value
from numpy.typing import NDArray
from PIL.Image import Image as Picture

from ..labels.names import ClassNames

PREFIX = "generated_"


class Drawn(NamedTuple):
    samples: Any  # PIL images, a `DataFrame`, vectors `[rows, size]` or bands `[rows, height, width, bands]`
    labels: NDArray[np.int64]
    seeds: NDArray[np.int64]
    confidence: NDArray | None


def _png(picture: Picture) -> bytes:
    picture.save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _sample_columns(samples: Any) -> tuple[dict[str, Any], Features]:
    if isinstance(samples, pd.DataFrame):
        table = pa.Table.from_pandas(samples, preserve_index=False).replace_schema_metadata()
        # A categorical column is stored as its values, so that only the label is a `ClassLabel`.
        kinds = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in table.schema.types)
        table = table.cast(pa.schema(zip(table.column_names, kinds, strict=True)))
        return dict(zip(table.column_names, table.columns, strict=True)), Features.from_arrow_schema(table.schema)
    if not isinstance(samples, np.ndarray):
        files = pa.array(map(_png, samples), pa.binary(), size=len(samples))
        column = pa.StructArray.from_arrays([files, pa.nulls(len(samples), pa.string())], ["bytes", "path"])
        return {"image": column}, Features(image=Image())
    if samples.ndim == 2:
        column = pa.FixedSizeListArray.from_arrays(samples.ravel(), samples.shape[1])
        return {"vector": column}, Features(vector=List(Value(samples.dtype.name), samples.shape[1]))
    features = Features(image=Array3D(samples.shape[1:], samples.dtype.name))
    return {"image": Dataset.from_dict({"image": samples}, features).data.column("image")}, features


def free_name(name: str, taken: Collection[str]) -> str:
    """A table's own column keeps its name, and ours gives way."""
    return free_name(PREFIX + name, taken) if name in taken else name


def attribute_values(classes: ClassNames, labels: Sequence[str]) -> dict[str, pa.Array]:
    """For each attribute that `labels` ask for, its value in each of them, or null."""
    singles = [name for name in classes.attributes if not classes.is_combination(name)]
    rows = []
    for label in labels if singles else ():
        attribute, _, value = label.partition("=")
        # A value with a plus in it leaves the parts of a combination unknown.
        names, values = (singles, value.split("+")) if classes.is_combination(attribute) else ([attribute], [value])
        pairs = zip(names, values, strict=False) if len(values) == len(attribute.split("+")) or len(names) == 1 else ()
        rows.append(dict([number] if (number := classes.number_in(label)) else pairs))
    return {name: pa.array([row.get(name) for row in rows]) for name in singles if any(name in row for row in rows)}


def to_table(drawn: Drawn, names: list[str], attributes: Mapping[str, pa.Array] | None = None) -> pa.Table:
    """Its schema holds the features that `datasets` reads. `attributes` have a value for each of `names`."""
    columns, features = _sample_columns(drawn.samples)
    confidence = pa.nulls(len(drawn.labels), pa.float32()) if drawn.confidence is None else drawn.confidence
    for name, values, feature in (
        ("label", drawn.labels, ClassLabel(names=names)),
        ("seed", drawn.seeds, Value("int64")),
        ("confidence", confidence, Value("float32")),
    ):
        name = free_name(name, columns)
        columns[name], features[name] = values, feature
    for name, values in (attributes or {}).items():
        if name not in columns:
            columns[name], features[name] = values.take(drawn.labels), Value(str(values.type))
    return pa.table(columns, features.arrow_schema)

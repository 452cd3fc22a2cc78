"""Open a data source, and choose its split and columns."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Image, LargeList, List, Value, load_dataset, load_from_disk
from torch import Tensor

from .arrays import DIGITS, read_digits, read_idx_folder, read_vectors
from .folders import read_image_folder, visible_files
from .metadata import FILE_NAMES, read_metadata

Source: TypeAlias = str | os.PathLike[str] | Dataset | DatasetDict | np.ndarray | Tensor


def _open(source: Source, config_name: str | None, labelled: bool) -> Dataset | DatasetDict:
    if isinstance(source, Dataset | DatasetDict):
        return source
    if isinstance(source, np.ndarray | Tensor):
        return read_vectors(source.numpy(force=True) if isinstance(source, Tensor) else source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`dataset` is a {type(source).__name__}; give a Hub id, a folder or a `datasets.Dataset`.")
    folder = Path(source).expanduser()
    if source == DIGITS:
        return read_digits()
    if folder.suffix == ".npy" and folder.is_file():
        return read_vectors(np.load(folder, allow_pickle=False))
    if not folder.is_dir():
        if isinstance(source, os.PathLike) or folder.is_absolute() or source.startswith(".") or folder.exists():
            raise FileNotFoundError(f"{source} is not a folder.")
        return load_dataset(source, config_name)
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        return load_from_disk(str(folder))
    files = visible_files(folder)
    if metadata := [path for path in files if path.name in FILE_NAMES]:
        return read_metadata(folder, metadata)
    if any(path.suffix == ".parquet" for path in files):
        return load_dataset(str(folder.resolve()), config_name)
    return read_idx_folder(folder) or read_image_folder(folder, labelled)


def open_split(
    source: Source, config_name: str | None, split: str | None, preferred: Sequence[str], labelled: bool
) -> Dataset:
    """The split named `split`, or else the first of `preferred` that exists, or else the only one."""
    data = _open(source, config_name, labelled)
    if isinstance(data, DatasetDict):
        choices = [split] if split else [*preferred, *(data if len(data) == 1 else ())]
        name = next((name for name in choices if name in data), None)
        if name is None:
            raise ValueError(f"The data has no split {choices[0]!r}. Set `split` to one of {list(data)}.")
        data = data[name]
    elif split:
        raise ValueError(f"`split` is {split!r}, but the data is a single split already. Leave `split` out.")
    return data.with_format(None)


def holds_vectors(feature: object) -> bool:
    inner = feature.feature if isinstance(feature, List | LargeList) else None
    return isinstance(inner, Value) and inner.dtype.startswith(("float", "int", "uint"))


def _columns_of(dataset: Dataset, kind: type) -> list[str]:
    return [name for name, feature in dataset.features.items() if isinstance(feature, kind)]


def _find_column(dataset: Dataset, option: str, given: str | None, typed: list[str], usual: Sequence[str]) -> str:
    named = [name for name in usual if name in dataset.column_names]
    candidates = [given] if given else [name for name in named if name in typed] or typed or named
    if len(candidates) != 1 or candidates[0] not in dataset.column_names:
        problem = f"There is no column {given!r}" if given else f"Cannot tell which is the {option.replace('_', ' ')}"
        raise ValueError(f"{problem}. Set `{option}` (--{option}) to one of {dataset.column_names}.")
    return candidates[0]


def find_sample_column(dataset: Dataset, given: str | None) -> str:
    """The column of images, or in data that has none, of vectors."""
    usual = "image", "img"
    typed = _columns_of(dataset, Image)
    if not typed and not set(usual) & set(dataset.column_names):
        typed = [name for name, feature in dataset.features.items() if holds_vectors(feature)]
    column = _find_column(dataset, "image_column", given, typed, usual)
    feature = dataset.features[column]
    if isinstance(feature, Value) and not feature.dtype.endswith(("string", "binary")):
        raise ValueError(f"Column {column!r} holds {feature.dtype}. Give images, or vectors as one column of lists.")
    return column


def find_label_column(dataset: Dataset, given: str | None) -> str:
    return _find_column(dataset, "label_column", given, _columns_of(dataset, ClassLabel), ("label", "labels", "class"))

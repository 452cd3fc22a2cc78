"""Open a data source, and choose its split."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from datasets import (
    Dataset,
    DatasetDict,
    Features,
    IterableDataset,
    IterableDatasetDict,
    load_dataset,
    load_dataset_builder,
    load_from_disk,
)
from pyarrow.parquet import read_schema
from torch import Tensor

from ..locations import check_data_exists
from ..options import DIGITS, DataOptions
from .arrays import read_digits, read_idx_folder, read_vectors
from .arrow import FileDataset
from .columns import has_images
from .folders import image_files, read_image_folder, visible_files
from .metadata import FILE_NAMES, read_metadata
from .streams import spool

Opened: TypeAlias = Dataset | DatasetDict | IterableDataset | IterableDatasetDict
Source: TypeAlias = str | os.PathLike[str] | Opened | np.ndarray | Tensor

# What `save_to_disk` leaves of several splits, and of one.
SAVED_MARKS = ["dataset_dict.json"], ["state.json", "dataset_info.json"]


def _check_is_stray(table: Path, folder: Path) -> None:
    try:
        features = Features.from_arrow_schema(read_schema(table))
    except ValueError as error:
        raise ValueError(f"Cannot read {table}. If it is not the data, move it out of {folder}. {error}") from error
    if has_images(features):
        raise ValueError(f"{folder} holds images both as files and in {table}. Give that file, or move it out.")


def _open_folder(folder: Path, options: DataOptions, min_classes: int) -> Opened:
    if any(all((folder / name).is_file() for name in marks) for marks in SAVED_MARKS):
        return load_from_disk(str(folder))
    files = list(visible_files(folder))
    if metadata := [folder / file for file in files if file.rpartition("/")[2] in FILE_NAMES]:
        return read_metadata(folder, metadata)
    images, path = image_files(files), str(folder.resolve())
    if tables := [folder / file for file in files if file.endswith(".parquet")]:
        if glob.has_magic(path):
            raise ValueError(f"`datasets` reads the *, ? or [ in {path} as a pattern. Rename the folder.")
        # Either may be a stray: a figure beside the Parquet files, or a table beside the images.
        if not images or load_dataset_builder(path, options.dataset_config_name).name == "parquet":
            return load_dataset(path, options.dataset_config_name, streaming=options.streaming)
        for table in tables:
            _check_is_stray(table, folder)
    options.refuse(["dataset_config_name"], "a folder of images has no configs")
    return read_idx_folder(folder) or read_image_folder(folder, images, min_classes)


def _open(source: Source, options: DataOptions, min_classes: int) -> Opened:
    if isinstance(source, Opened):
        return source
    if isinstance(source, np.ndarray | Tensor):
        return read_vectors(source.numpy(force=True) if isinstance(source, Tensor) else source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`dataset` is a {type(source).__name__}; give a Hub id, a folder or a `datasets.Dataset`.")
    path, token = Path(source).expanduser(), getattr(options, "hub_token", None)
    if source == DIGITS:
        return read_digits()
    if path.suffix == ".npy" and path.is_file():
        return read_vectors(np.load(path, allow_pickle=False))
    if path.suffix == ".parquet" and path.is_file():
        return load_dataset("parquet", data_files=glob.escape(str(path.resolve())), streaming=options.streaming)
    if path.is_dir():
        return _open_folder(path, options, min_classes)
    check_data_exists(source)
    if path.exists():
        raise ValueError(f"{source} is not a folder, a .parquet file or a .npy file.")
    return load_dataset(source, options.dataset_config_name, streaming=options.streaming, token=token)


def source_name(source: Source) -> str | None:
    """The name by which others can find the data: a Hub id, but never a path."""
    return source if isinstance(source, str) and not Path(source).expanduser().exists() else None


def open_split(
    source: Source,
    options: DataOptions,
    preferred: Sequence[str],
    min_classes: int,
    limit: int | None,
    seed: int,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """The split that `options` name, or else the first of `preferred` that exists, or else the only one.

    With no `min_classes`, labels are not needed. The arguments after it choose the rows that are kept of a stream.
    """
    data, split = _open(source, options, min_classes), options.split
    if isinstance(data, DatasetDict | IterableDatasetDict):
        choices = [split] if split else [*preferred, *(data if len(data) == 1 else ())]
        name = next((name for name in choices if name in data), None)
        if name is None:
            raise ValueError(f"The data has no split {choices[0]!r}. Set `split` to one of {list(data)}.")
        data = data[name]
    elif split:
        raise ValueError(f"`split` is {split!r}, but the data is a single split already. Leave `split` out.")
    if isinstance(data, IterableDataset):
        return spool(data.with_format(None), options, min_classes > 0, limit, seed, class_names)
    options.refuse(["streaming", "max_stream_rows"], "the data is not a stream")
    if data.cache_files and not isinstance(source, Opened):  # The caller's own may be shuffled, cut or renamed.
        return FileDataset(data.data, data.info)
    return data.with_format(None)

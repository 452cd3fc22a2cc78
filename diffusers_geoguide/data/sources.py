"""Open a data source, and choose its split."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, load_dataset, load_from_disk
from torch import Tensor

from ..options import DIGITS, DataOptions
from .arrays import read_digits, read_idx_folder, read_vectors
from .arrow import FileDataset
from .folders import read_image_folder, visible_files
from .metadata import FILE_NAMES, read_metadata
from .streams import spool

Opened: TypeAlias = Dataset | DatasetDict | IterableDataset | IterableDatasetDict
Source: TypeAlias = str | os.PathLike[str] | Opened | np.ndarray | Tensor


def _open(source: Source, options: DataOptions, min_classes: int) -> Opened:
    if isinstance(source, Opened):
        return source
    if isinstance(source, np.ndarray | Tensor):
        return read_vectors(source.numpy(force=True) if isinstance(source, Tensor) else source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`dataset` is a {type(source).__name__}; give a Hub id, a folder or a `datasets.Dataset`.")
    folder, token = Path(source).expanduser(), getattr(options, "hub_token", None)
    if source == DIGITS:
        return read_digits()
    if folder.suffix == ".npy" and folder.is_file():
        return read_vectors(np.load(folder, allow_pickle=False))
    if folder.suffix == ".parquet" and folder.is_file():
        return load_dataset("parquet", data_files=glob.escape(str(folder.resolve())), streaming=options.streaming)
    if not folder.is_dir():
        if isinstance(source, os.PathLike) or folder.is_absolute() or source.startswith(".") or folder.exists():
            raise FileNotFoundError(f"{source} is not a folder.")
        return load_dataset(source, options.dataset_config_name, streaming=options.streaming, token=token)
    if (folder / "dataset_dict.json").is_file() or (folder / "state.json").is_file():
        return load_from_disk(str(folder))
    files = visible_files(folder)
    if metadata := [path for path in files if path.name in FILE_NAMES]:
        return read_metadata(folder, metadata)
    if any(path.suffix == ".parquet" for path in files):
        if glob.has_magic(str(folder.resolve())):
            raise ValueError(f"`datasets` reads the *, ? or [ in {folder.resolve()} as a pattern. Rename the folder.")
        return load_dataset(str(folder.resolve()), options.dataset_config_name, streaming=options.streaming)
    return read_idx_folder(folder) or read_image_folder(folder, min_classes)


def source_name(source: Source) -> str | None:
    """The name by which others can find the data: a Hub id, but never a path."""
    return source if isinstance(source, str) and not Path(source).expanduser().exists() else None


def open_split(
    source: Source, options: DataOptions, preferred: Sequence[str], min_classes: int, limit: int | None, seed: int
) -> Dataset:
    """The split that `options` name, or else the first of `preferred` that exists, or else the only one.

    With no `min_classes`, labels are not needed. `limit` and `seed` choose the rows that are kept of a stream.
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
        return spool(data.with_format(None), options, min_classes > 0, limit, seed)
    options.refuse(["max_stream_rows"], "the data is not a stream")
    if data.cache_files and not isinstance(source, Opened):  # The caller's own may be shuffled, cut or renamed.
        return FileDataset(data.data, data.info)
    return data.with_format(None)

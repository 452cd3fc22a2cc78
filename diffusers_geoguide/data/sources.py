"""Open a data source, and choose its split."""

import glob
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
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
from ..pictures.notes import Notes, notes_of, with_notes
from .arrays import find_idx_folder, read_array, read_digits, read_idx_folder, read_npz, read_pair
from .arrow import FileDataset
from .columns import find_label_columns, has_images, is_table
from .frames import read_frame
from .labels import present_names, read_labels, respell
from .listing import SPREADSHEETS, list_folder, suffix
from .local import find_tables, read_pictures
from .numbers import is_fraction, texts_of
from .remote import hub_splits
from .spreadsheets import read_csv
from .streams import spool
from .words import split_named

type Opened = Dataset | DatasetDict | IterableDataset | IterableDatasetDict
type Array = np.ndarray | Tensor | pd.DataFrame
type Source = str | os.PathLike[str] | Opened | Array | tuple[Any, Any]
# Splits that cost much to read are functions, which are called only for those in use.
type Splits = Opened | Mapping[str, Callable[[], Dataset]]

# What `save_to_disk` leaves of several splits, and of one.
SAVED_MARKS = ["dataset_dict.json"], ["state.json", "dataset_info.json"]


def _check_is_stray(table: Path, folder: Path) -> None:
    try:
        features = Features.from_arrow_schema(read_schema(table))
    except ValueError as error:
        raise ValueError(f"Cannot read {table}. If it is not the data, move it out of {folder}. {error}") from error
    if has_images(features):
        raise ValueError(f"{folder} holds images both as files and in {table}. Give that file, or move it out.")


def _with_index(splits: Mapping[str, Any], table: Path) -> Splits:
    """`datasets` makes columns of a DataFrame's index, and only the Parquet file tells which they are."""
    index = (read_schema(table).pandas_metadata or {}).get("index_columns", [])
    names = [name for name in index if isinstance(name, str)]  # A range is not stored.
    return {name: with_notes(split, Notes(index_columns=names)) for name, split in splits.items()}


def _open_folder(folder: Path, options: DataOptions, min_classes: int) -> Splits:
    if any(all((folder / name).is_file() for name in marks) for marks in SAVED_MARKS):
        return load_from_disk(str(folder))
    listing = list_folder(folder)
    images, path = listing.pictures, str(folder.resolve())
    listed = find_tables(listing, options.image_column)
    tables = [folder / file for file in listing.tables if file.endswith(".parquet")]
    if tables and not any(len(table.rows) or table.is_metadata for table in listed):
        if glob.has_magic(path):
            raise ValueError(f"`datasets` reads the *, ? or [ in {path} as a pattern. Rename the folder.")
        # Either may be a stray: a figure beside the Parquet files, or a table beside the images.
        if not images or load_dataset_builder(path, options.dataset_config_name).name == "parquet":
            splits = load_dataset(path, options.dataset_config_name, streaming=options.streaming)
            return _with_index(splits, tables[0])
        for table in tables:
            _check_is_stray(table, folder)
    options.refuse(["dataset_config_name"], "a folder of images has no configs")
    archives = [file for file in listing.others if suffix(file) == ".npz"]
    if len(archives) == 1 and not images:
        return read_npz(folder / archives[0], options, min_classes > 0)
    idx_folder = folder if images else find_idx_folder(folder, listing.others)
    return read_idx_folder(idx_folder) or read_pictures(listing, listed, options, min_classes)


def _open(source: Source, options: DataOptions, min_classes: int) -> Splits:
    if isinstance(source, Opened.__value__):
        return source
    if isinstance(source, Array.__value__):
        return read_array(source)
    if isinstance(source, tuple):
        return read_pair(source, options)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"`dataset` is a {type(source).__name__}; give a Hub id, a folder, a file, a `datasets.Dataset`, a "
            "DataFrame, an array or a tuple `(X, y)`."
        )
    path, token = Path(source).expanduser(), getattr(options, "hub_token", None)
    if source == DIGITS:
        return read_digits()
    if path.suffix == ".npy" and path.is_file():
        return read_array(np.load(path, allow_pickle=False))
    if suffix(path.name) in {".csv", ".tsv", *SPREADSHEETS} and path.is_file():
        return with_notes(read_frame(read_csv(path, notes := Notes())), notes)
    if path.suffix.lower() == ".npz" and path.is_file():
        return read_npz(path, options, min_classes > 0)
    if path.suffix == ".parquet" and path.is_file():
        splits = load_dataset("parquet", data_files=glob.escape(str(path.resolve())), streaming=options.streaming)
        return _with_index(splits, path)
    if path.is_dir():
        return _open_folder(path, options, min_classes)
    check_data_exists(source)
    if path.exists():
        raise ValueError(
            f"{source} is not a folder, or a .csv, .tsv, .parquet, .npz or .npy file. Unpack an archive, and for a "
            "table of labels, give the folder that holds it and the pictures."
        )
    if options.streaming:
        return load_dataset(source, options.dataset_config_name, streaming=True, token=token)
    return hub_splits(str(source), options.dataset_config_name, token)


def source_name(source: Source) -> str | None:
    """The name by which others can find the data: a Hub id, but never a path."""
    return source if isinstance(source, str) and not Path(source).expanduser().exists() else None


def _candidates(names: list[str], asked: str | None, preferred: Sequence[str]) -> list[str]:
    """The splits to try, in order. `val` and `validation` stand in for each other."""
    found: list[str] = []
    for choice in [asked] if asked else [*preferred, *(names if len(names) == 1 else ())]:
        alike = [name for name in names if split_named(name) and split_named(name) == split_named(choice)]
        found += [choice] if choice in names else alike if len(alike) == 1 else []
    if not found:
        raise ValueError(f"The data has no split {asked or preferred[0]!r}. Set `split` to one of {names}.")
    return list(dict.fromkeys(found))


def _label_column(data: Dataset | IterableDataset, options: DataOptions) -> str | None:
    try:
        return find_label_columns(data.features, options.label_column or notes_of(data).label_columns)[0]
    except ValueError:
        return None


def _has_labels(dataset: Dataset, options: DataOptions, class_names: Sequence[str] | None) -> bool:
    """Whether any row has a label, and one of `class_names` if those are given."""
    if not (column := _label_column(dataset, options)):
        return False
    texts = [] if class_names else texts_of(dataset, column)
    if any(texts if "number" in (options.label_type or ()) else map(is_fraction, texts)):
        return True
    present = present_names(*read_labels(dataset, column, notes_of(dataset), are_classes=True))
    if not class_names:
        return bool(present)
    return not set(class_names).isdisjoint(respell(present + [f"{column}={name}" for name in present], class_names))


def open_split(
    source: Source,
    options: DataOptions,
    preferred: Sequence[str],
    min_classes: int,
    limit: int | None,
    seed: int,
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """The split that `options` name, or else the first of `preferred` that has labels, or else the only one.

    With no `min_classes`, labels are not needed. The arguments after it choose the rows that are kept of a stream.
    """
    data = _open(source, options, min_classes)

    def settled(split: Dataset | IterableDataset) -> Dataset:
        if isinstance(split, IterableDataset):
            if not options.image_column and is_table(split.features or Dataset.from_list([*split.take(1)]).features):
                raise ValueError(
                    "The stream is a table, which is read whole: leave `streaming` out, or give a `Dataset`. If it "
                    "lists pictures, set `image_column` (--image_column)."
                )
            return spool(split.with_format(None), options, min_classes > 0, limit, seed, class_names)
        options.refuse(["streaming", "max_stream_rows"], "the data is not a stream")
        # The caller's own may be shuffled, cut or renamed.
        is_whole = split.cache_files and not isinstance(source, Opened.__value__)
        return with_notes(FileDataset(split.data, split.info) if is_whole else split.with_format(None), notes_of(split))

    if not isinstance(data, Mapping):
        if options.split:
            raise ValueError(
                f"`split` is {options.split!r}, but the data is a single split already. Leave `split` out."
            )
        return settled(data)
    names = _candidates([*map(str, data)], options.split, preferred)
    for place, name in enumerate(names):
        entry: Any = data[name]
        split, is_last = entry() if callable(entry) else entry, name == names[-1]
        if min_classes and not is_last and split.features and not _label_column(split, options):
            continue
        dataset = settled(split)
        if is_last or not min_classes or _has_labels(dataset, options, class_names):
            if place:
                dataset.notes.say(f"The split is {name!r}, since {names[:place]} has no labels to use.", doubt=True)
            elif len(data) > 1 or len(preferred) > 1:
                dataset.notes.say(f"The split is {name!r}, of {[*map(str, data)]}.")
            break
    return dataset

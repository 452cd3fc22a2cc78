"""Folders whose labels are in a `metadata.csv` or `metadata.jsonl`, with a `file_name` column."""

import csv
import json
from pathlib import Path

import pandas as pd
from datasets import Dataset, DatasetDict, Image

from .folders import SPLIT_NAMES

FILE_NAMES = ("metadata.csv", "metadata.jsonl")


def _read(path: Path) -> Dataset:
    try:
        if path.suffix == ".csv":  # Every cell is text, so that classes such as "NA" and "007" keep their names.
            # pandas' own guess would split a lone `file_name` at a letter.
            separator = chr(max(b",;\t|", key=path.read_bytes().partition(b"\n")[0].count))
            table = pd.read_csv(path, sep=separator, engine="python", dtype=str, na_filter=False, encoding="utf-8-sig")
            table = table.fillna("").map(str.strip).rename(columns=str.strip)
        else:
            lines = path.read_text("utf-8-sig").split("\n")
            table = pd.DataFrame([json.loads(line) for line in lines if line.strip()])
            # A column may mix names with -1, and Arrow holds one type.
            mixed = [name for name in table if table[name].dropna().map(type).nunique() > 1]
            table[mixed] = table[mixed].map(str, na_action="ignore")
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} has a line that is not JSON ({error.msg}): {error.doc[:200]}") from error
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"Cannot read {path} as a table in UTF-8: {error}") from error
    if "file_name" not in table or not isinstance(table.index, pd.RangeIndex):
        raise ValueError(f"{path} must start with a header that names every column, `file_name` among them.")
    table = table[table["file_name"].fillna("") != ""]
    if table.empty:
        raise ValueError(f"{path} lists no images.")
    if (repeated := table["file_name"][table["file_name"].duplicated()]).size:
        raise ValueError(f"{path} lists {repeated.iloc[0]!r} more than once.")
    files = [str(path.parent / str(name).replace("\\", "/")) for name in table["file_name"]]
    table = table.drop(columns="file_name").assign(image=files)
    return Dataset.from_pandas(table, preserve_index=False).cast_column("image", Image())


def read_metadata(root: Path, paths: list[Path]) -> DatasetDict:
    """One file in `root`, or one in each `root/<split>/`."""
    if len(paths) == 1 and paths[0].parent == root:
        return DatasetDict(train=_read(paths[0]))
    splits = {path.parent.name.lower(): path for path in paths if path.parent.parent == root}
    if len(splits) < len(paths) or not splits.keys() <= SPLIT_NAMES:
        found = [str(path.relative_to(root)) for path in paths]
        raise ValueError(f"{root} holds {found}. Keep one metadata file in it, or one in each of train/ and test/.")
    return DatasetDict({name: _read(path) for name, path in splits.items()})

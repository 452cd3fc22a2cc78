"""Paths and Hub ids, told apart without a request."""

import os
from pathlib import Path

Location = str | os.PathLike[str]
DATA_FILES = ".csv", ".tsv", ".parquet", ".npy", ".npz"


def is_path(source: Location) -> bool:
    """Whether it exists here, or else could not be a Hub id."""
    path = Path(source).expanduser()
    if not isinstance(source, str) or path.exists() or path.is_absolute():
        return True
    return source.startswith(".") or (len(path.parts) > 2 and not source.startswith(("hf://", "buckets/")))


def check_data_exists(source: Location) -> None:
    path = Path(source).expanduser()
    if (is_path(source) or (path.suffix.lower() in DATA_FILES and path.parent.is_dir())) and not path.exists():
        raise FileNotFoundError(f"{source} is not a folder or a file.")

"""The files of a generated data set. It imports no PyTorch."""

import json
from pathlib import Path
from typing import Any

from ..formats import check_format_version
from ..hub.layout import CARD, INDEX
from ..locations import Location

RECORD, COPIES, DATA = "generation.json", "near_copies.csv", "data"
SHARDS = "train-?????-of-?????.parquet"
# An unfinished run is hidden, so that no reader takes a part of its rows for the data set.
WORK, LOCK = ".geoguide-generate", ".geoguide-generate.lock"
START_ANEW = "choose another `output_dir`, or start anew with --overwrite_output_dir"


def shard_name(index: int, count: int) -> str:
    return f"train-{index:05d}-of-{count:05d}.parquet"


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / RECORD).is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        version, _ = record["format_version"], record["run"]["dtype"]
    except ValueError, LookupError, TypeError:
        return None
    check_format_version(version)
    return record


def recorded_precision(folder: Location) -> str | None:
    """That of the latest run in the folder, finished or not."""
    root = Path(folder).expanduser()
    record = read_record(root / WORK) or read_record(root)
    return record["run"]["dtype"] if record else None


def check_destination(folder: Location, overwrite: bool, data: object) -> None:
    """Refuse a folder in which files that no run wrote would be lost or spoilt. `data` is the run's data source."""
    root = Path(folder).expanduser()
    if (root / INDEX).exists():
        raise FileExistsError(f"{root} holds a model, whose card would be lost. Choose another `output_dir`.")
    source = Path(data).expanduser().resolve() if isinstance(data, str | Path) else None
    if source and (root.resolve().is_relative_to(source) or source.is_relative_to(root.resolve() / DATA)):
        raise ValueError(f"{root} would mix its rows with those of {data}. Choose an `output_dir` outside it.")
    if (root / DATA).is_symlink() or (root / DATA).is_file():
        raise FileExistsError(f"{root / DATA} is in the way. Move it, or choose another `output_dir`.")
    if others := [path for path in (root / DATA).glob("*") if not path.match(SHARDS) and path.name[0] != "."]:
        raise FileExistsError(f"{others[0]} is not of a generated data set. Move it, or choose another `output_dir`.")
    if not (overwrite or read_record(root) or (root / WORK / CARD).exists()):
        for path in root / CARD, root / RECORD, root / COPIES, *(root / DATA).glob(SHARDS):
            if path.exists():
                raise FileExistsError(f"{path} exists, and no run that can be resumed wrote it: {START_ANEW}.")

"""Change several files of a folder as one step, though the process may be killed or the disk may fill at any moment.

The folder cannot simply be swapped for a new one: it may hold the user's own files, or be the working directory. So
the new files are written beside the old, in `STAGING`, and one file, the key, decides which count. While the old key
is there, nothing else has changed. Once it is gone, the rest is renames, which any process can finish.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING, LOCK = ".geoguide-save", ".geoguide-save.lock"
# It lists the files to remove, and is there only once every new file is whole.
PLAN = ".plan.json"


@contextmanager
def holding(lock: Path, blocking: bool = True) -> Iterator[None]:
    """Hold this lock file, and remove it afterwards."""
    from filelock import FileLock  # The command's quick checks need not wait for this import.

    with FileLock(lock, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and removes it on release.
                lock.unlink()


def _new_files(staging: Path) -> list[Path]:
    return [path for path in staging.rglob("*") if path.is_file() and path.name != PLAN]


def _is_decided(folder: Path, key: str) -> bool:
    staging = folder / STAGING
    return (staging / PLAN).is_file() and (staging / key).is_file() and not (folder / key).exists()


def _move_in(folder: Path, key: str) -> None:
    staging = folder / STAGING
    for path in (folder / name for name in json.loads((staging / PLAN).read_bytes())):
        # A plan may have come with a downloaded folder, and must not reach outside it.
        if path.parent.resolve().is_relative_to(folder.resolve()):
            path.unlink(missing_ok=True)
            if path.parent != folder:
                with suppress(OSError):  # It holds other files.
                    path.parent.rmdir()
    for path in sorted(_new_files(staging), key=lambda path: path == staging / key):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def _settle(folder: Path, key: str) -> None:
    """Finish a change that was decided, or else drop it."""
    if _is_decided(folder, key):
        _move_in(folder, key)
    # The plan goes first, so that a part of the new files is never taken for all of them.
    (folder / STAGING / PLAN).unlink(missing_ok=True)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def finish_change(folder: Path, key: str) -> None:
    """Call before reading `folder`. It writes only if a change was stopped among its renames."""
    if _is_decided(folder, key):
        with holding(folder / LOCK):
            _settle(folder, key)


@contextmanager
def staging_area(folder: Path, key: str) -> Iterator[Path]:
    """An empty place for the new files, which count only if the block ends with `commit`. Writers take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    with holding(folder / LOCK):
        _settle(folder, key)
        try:
            (folder / STAGING).mkdir()
            yield folder / STAGING
        finally:
            _settle(folder, key)


def commit(folder: Path, key: str, stale: Sequence[str] = ()) -> None:
    """Put the staged files in place, and remove the `stale` ones. With no new key, each file is replaced on its own."""
    staging = folder / STAGING
    draft = staging / f"{PLAN}.part"
    draft.write_text(json.dumps(list(stale)))
    for path in _new_files(staging):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    draft.replace(staging / PLAN)
    if (staging / key).is_file():
        (folder / key).unlink(missing_ok=True)
    _move_in(folder, key)

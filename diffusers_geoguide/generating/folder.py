"""Write rows in order, so that a run which is killed at any moment, or fills the disk, goes on where it stopped.

A file has its name only once it is whole. Each call's rows are a piece, and the pieces of a full shard are joined.
The card is written last, and from then on only renames are left.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import Timeout

from ..hub.atomic import holding
from ..hub.layout import CARD, to_json
from .layout import COPIES, DATA, LOCK, RECORD, SHARDS, WORK, shard_name

# The Hub's viewer reads a whole row group to show a page.
GROUP_ROWS, GROUP_BYTES = 1000, 2**24


@contextmanager
def locked(root: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(holding(root / LOCK, blocking=False))
        except Timeout:
            raise OSError(f"Another run is writing to {root}. Wait for it, or choose another `output_dir`.") from None
        yield


@contextmanager
def _whole(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _write_bytes(path: Path, content: bytes) -> None:
    with _whole(path) as draft:
        draft.write_bytes(content)


def _write_shard(path: Path, pieces: Iterable[pa.Table], schema: pa.Schema) -> None:
    with _whole(path) as draft, pq.ParquetWriter(draft, schema, write_page_index=True) as writer:
        for table in pieces:
            writer.write_table(table, max(1, min(GROUP_ROWS, GROUP_BYTES * len(table) // table.nbytes)))


def _read_piece(path: Path) -> pa.Table:
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def settle(root: Path) -> None:
    """Put a finished run in place, instead of any earlier data set."""
    work = root / WORK
    if not (work / CARD).exists():
        return
    if (work / DATA).exists():
        for path in root / RECORD, root / COPIES, *(root / DATA).glob(SHARDS):
            path.unlink(missing_ok=True)
        for path in (root / DATA).glob(".*"):  # such as a file manager's
            path.replace(work / DATA / path.name)
        with suppress(FileNotFoundError):
            (root / DATA).rmdir()
        (work / DATA).rename(root / DATA)
    for name in COPIES, RECORD, CARD:
        with suppress(FileNotFoundError):
            (work / name).replace(root / name)
    shutil.rmtree(work)


def discard(root: Path) -> None:
    """Drop an unfinished run. Its record goes first, so that a part of its rows is never resumed."""
    (root / WORK / RECORD).unlink(missing_ok=True)
    if (root / WORK).exists():
        shutil.rmtree(root / WORK)


def begin(root: Path, record: dict[str, Any]) -> None:
    discard(root)
    (root / WORK / DATA).mkdir(parents=True)
    _write_bytes(root / WORK / RECORD, to_json(record))


def finish(root: Path, record: dict[str, Any], card: str, copies: str | None) -> None:
    if copies is not None:
        _write_bytes(root / WORK / COPIES, copies.encode())
    _write_bytes(root / WORK / RECORD, to_json(record))
    _write_bytes(root / WORK / CARD, card.encode())
    settle(root)


class Shards:
    """The `total` rows of an unfinished run, in shards of `size`. `done` counts those that are on the disk."""

    def __init__(self, root: Path, total: int, size: int) -> None:
        self._work, self._total, self._size = root / WORK, total, size
        count = -(-total // size)
        self.paths = [self._work / DATA / shard_name(index, count) for index in range(count)]
        self.done = 0
        while self.done < total:
            if self.paths[self.done // size].exists():
                self._drop_pieces(self.done // size)
                self.done = min(self.done + size, total)
            elif self._piece(self.done).exists():
                self._advance(len(_read_piece(self._piece(self.done))))
            else:
                break

    def _piece(self, start: int) -> Path:
        return self._work / f"{start // self._size}-{start:09d}.arrow"

    def _pieces(self, shard: int) -> list[Path]:
        return sorted(self._work.glob(f"{shard}-*.arrow"))

    def _drop_pieces(self, shard: int) -> None:
        for path in self._pieces(shard):
            path.unlink()

    def _advance(self, rows: int) -> None:
        shard, self.done = self.done // self._size, self.done + rows
        if self.done in (self._total, (shard + 1) * self._size):
            pieces = self._pieces(shard)
            _write_shard(self.paths[shard], map(_read_piece, pieces), _read_piece(pieces[0]).schema)
            self._drop_pieces(shard)

    def append(self, table: pa.Table) -> None:
        while len(table):
            piece = table.slice(0, self._size - self.done % self._size)
            with _whole(self._piece(self.done)) as draft, pa.ipc.new_file(str(draft), table.schema) as writer:
                writer.write_table(piece)
            table = table.slice(len(piece))
            self._advance(len(piece))

"""Decoded rows, kept in a temporary file so that memory does not grow with their number."""

import hashlib
import math
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

BYTES_AT_ONCE = 2**22


class Store:
    """An array of `shape` that is written once, from `parts`: its rows in order, singly or in batches.

    Rows are read and not mapped, since every page of a mapping that has been read counts as the process's memory.
    """

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, parts: Iterable[NDArray]) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.row_shape = self.shape[1:]  # A reader may replace it with a `Shape`, which says more.
        self._row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        needed, folder = len(self) * self._row_bytes, tempfile.gettempdir()
        if needed > shutil.disk_usage(folder).free:
            raise OSError(f"The data needs {needed / 1e9:.1f} GB in {folder}. Lower `max_images`, or set TMPDIR.")
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # A buffer would read far past each short row.
        weakref.finalize(self, self._file.close)
        with open(self._file.fileno(), "wb", closefd=False) as writer:
            writer.writelines(part.astype(dtype, copy=False).tobytes() for part in parts)

    @classmethod
    def of(cls, array: NDArray) -> Self:
        return cls(array.shape, array.dtype, [array])

    def __len__(self) -> int:
        return self.shape[0]

    def read(self, rows: Sequence[int]) -> NDArray:
        content = bytearray()
        for row in rows:
            self._file.seek(row * self._row_bytes)
            content += self._file.read(self._row_bytes)
        return np.frombuffer(content, self.dtype).reshape(len(rows), *self.shape[1:])

    def batches(self) -> Iterator[NDArray]:
        """Every row, in order."""
        size = math.ceil(BYTES_AT_ONCE / self._row_bytes)
        return (self.read(range(len(self))[start : start + size]) for start in range(0, len(self), size))

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest()

"""The shape of a base's data, with what its values stand for. Whatever reads or writes that data is given it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .columns import Column

# Where a stock UNet's config holds its `Bands`. diffusers keeps a key with an underscore, and does not warn of it.
BANDS_KEY = "_bands"


@dataclass(frozen=True)
class Bands:
    """Of images that are measurements and not pictures: their type, and each band's moments and range."""

    dtype: str
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    low: Sequence[float] = ()
    high: Sequence[float] = ()

    def to_bytes(self, images: Tensor) -> Tensor:
        """`[images, bands, height, width]` as uint8, with each band's range, out to four deviations, as 0 to 255."""
        mean, std, low, high = torch.tensor([self.mean, self.std, self.low, self.high], dtype=torch.float64)
        low, high = low.maximum(mean - 4 * std)[:, None, None], high.minimum(mean + 4 * std)[:, None, None]
        return ((images.cpu() - low) / (high - low)).nan_to_num().clamp(0, 1).mul(255).round().byte()


class Shape(tuple[int, ...]):
    """A tuple, which also tells the `columns` of a table or the `bands` of measured images, and their `precision`."""

    columns: Sequence[Column]
    bands: Bands | None
    precision: np.dtype

    def __new__(
        cls, sizes: Iterable[int], columns: Sequence[Column] = (), bands: Bands | None = None, float64: bool = False
    ) -> Self:
        self = super().__new__(cls, sizes)
        self.columns, self.bands = columns, bands
        self.precision = np.result_type(bands.dtype if bands else "f8" if float64 or columns else "f4", "f4")
        return self

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        """A plain shape is that of pictures, or of float32 vectors."""
        return shape if isinstance(shape, cls) else cls(shape)

    @property
    def is_picture(self) -> bool:
        return len(self) == 3 and self.bands is None

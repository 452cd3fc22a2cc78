"""A UNet on images of measurements, which have any number of bands, each in units of its own."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..models.shapes import BANDS_KEY, Bands, Shape
from .unet import UNetBase

# The denoiser sees each band with about the spread of photographs.
SAMPLE_STD = 0.5


class BandsBase(UNetBase):
    @cached_property
    def bands(self) -> Bands:
        return Bands(**self.unet.config[BANDS_KEY])

    @property
    def image_shape(self) -> Shape:
        return Shape(self.shape, bands=self.bands)

    def _per_band(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, self.image_shape.precision))[:, None, None]

    @cached_property
    def units(self) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self._per_band(self.bands.mean), self._per_band(self.bands.std) / SAMPLE_STD

    def decode(self, samples: Tensor) -> Tensor:
        """On the host, since not every device has float64."""
        offset, scale = self.units
        data = (offset + scale * samples.cpu()).clamp(self._per_band(self.bands.low), self._per_band(self.bands.high))
        return data if np.dtype(self.bands.dtype).kind == "f" else data.round()

    def check_has_density(self) -> None:
        raise ValueError("This base draws arrays of bands. Only one of pictures or of vectors can be measured.")

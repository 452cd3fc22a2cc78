"""A model of vectors, which gives each coordinate's offset and scale as its `units`."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..models.columns import Column, fold, scores_to_rows
from ..models.shapes import Shape
from .frozen import FrozenBase


class VectorBase(FrozenBase):
    @cached_property
    def units(self) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        offset, scale = self.unet.units
        dtype = torch.float64 if self.unet.config.get("float64") else torch.float32
        return torch.tensor(offset, dtype=dtype), torch.tensor(scale, dtype=dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.units[0]),)

    @cached_property
    def image_shape(self) -> Shape:
        columns = [Column(**column) for column in self.unet.config.get("columns") or ()]
        return Shape(self.shape, columns, float64=self.unet.config.get("float64", False))

    def decode(self, samples: Tensor) -> Tensor:
        """Values in float64, as a table's are, stay on the host, since not every device has that type."""
        offset, scale = self.units
        data = offset + scale * samples.detach().cpu()
        if columns := self.image_shape.columns:
            return torch.from_numpy(scores_to_rows(data.double().numpy(), columns))
        if span := self.unet.config.get("data_range"):
            data = torch.from_numpy(fold(data.numpy(), *np.array(span, self.image_shape.precision)))
        return data if data.dtype == torch.float64 else data.to(samples.device)

    @property
    def width(self) -> int:
        return self.unet.config.width

    def check(self) -> None:
        super().check()
        if hasattr(self.unet, "check_scheduler"):  # An exact mixture's noise levels are fixed.
            self.unet.check_scheduler(self.scheduler)

    def check_has_density(self) -> None:
        if self.image_shape.columns:
            raise ValueError("This base draws a table, whose tied values have no density. Train one on an array.")

    def check_trainable(self) -> None:
        super().check_trainable()
        if not self.unet.num_parameters():
            raise ValueError("This base is an exact mixture, which has no weights to train. Leave `base` out.")

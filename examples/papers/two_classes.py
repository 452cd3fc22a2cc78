"""The two classes on planes that the geometric paper's theorems are tried on."""

import math
from typing import Any

import torch
from torch import Tensor

from diffusers_geoguide import ExactMixture

STD = 0.2  # Assumption II's `m` is `1 / STD**2`.
# These meet Assumptions II' and III and Theorem 7's condition, which takes a blur that is wider than the classes.
BLURRED: dict[str, Any] = {"centres": [[0.1, 0.1]] * 2, "radius": 0.2, "mollification": 0.5}
# These are two distinct modes, as classes usually are, and so break Assumption III.
SEPARATE: dict[str, Any] = {"centres": [[1.0, 1.0], [1.0, -1.0]], "radius": 0.4, "mollification": 0.05}


def planes(size: int, degrees: float = 90) -> list[Tensor]:
    axes, angle = torch.eye(size), math.radians(degrees)
    return [axes[:, :2], math.cos(angle) * axes[:, :2] + math.sin(angle) * axes[:, 2:4]]


def two_classes(size: int, degrees: float = 90, **shape: Any) -> ExactMixture:
    return ExactMixture.on_subspaces(planes(size, degrees), STD, **shape)

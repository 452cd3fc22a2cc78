"""Flow matching on straight paths, `X_t = (1 - t) X_0 + t noise`, as `FlowMatchEulerDiscreteScheduler` samples it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...process import per_sample


@dataclass(frozen=True)
class FlowMatching:
    """The squared error of the predicted velocity, `noise - X_0`."""

    num_train_timesteps: int

    def __call__(self, net: Callable[..., Any], clean: Tensor) -> Tensor:
        time, noise = torch.rand(len(clean), device=clean.device), torch.randn_like(clean)
        output = net(clean.lerp(noise, per_sample(time, clean)), time * self.num_train_timesteps).sample.float()
        return (output - (noise - clean)).square().mean()

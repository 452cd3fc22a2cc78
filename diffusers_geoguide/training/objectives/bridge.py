"""A Schrödinger bridge, by bridge matching on the entropic coupling of each batch with noise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...process import per_sample
from ...schedulers.bridge import output_scale

SINKHORN_ITERATIONS = 200


def couple(clean: Tensor, noise: Tensor, diffusivity: float) -> Tensor:
    """A row of `noise` for each row of `clean`, drawn from their entropic optimal transport plan.

    The bridge of a Brownian motion has the plan for the cost `|x - y|^2 / 2` at a regularization of its diffusivity.
    """
    from ot.bregman import sinkhorn_log  # POT takes a second to import, which only this objective should pay.

    cost = torch.cdist(clean.flatten(1), noise.flatten(1)).square() / 2
    shares = cost.new_full((len(cost),), 1 / len(cost))
    plan = sinkhorn_log(shares, shares, cost, diffusivity, SINKHORN_ITERATIONS, 0.01 / len(cost) ** 0.5, warn=False)
    return noise[torch.multinomial(plan, 1)[:, 0]]


@dataclass(frozen=True)
class BridgeMatching:
    """From a point of the Brownian bridge between a coupled pair, predict the way back to the data."""

    num_train_timesteps: int
    diffusivity: float

    def __call__(self, net: Callable[..., Any], clean: Tensor) -> Tensor:
        end = couple(clean, torch.randn_like(clean), self.diffusivity)
        times = 1 - torch.rand(len(clean), device=clean.device)
        time = per_sample(times, clean)
        state = clean.lerp(end, time) + (self.diffusivity * time * (1 - time)).sqrt() * torch.randn_like(clean)
        output = net(state, times * self.num_train_timesteps).sample.float()
        return (output - (state - clean) / output_scale(time, self.diffusivity)).square().mean()

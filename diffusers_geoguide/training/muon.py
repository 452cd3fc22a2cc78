"""Muon: momentum, orthogonalized, so that an update moves a layer equally in every direction that it can learn.

`torch.optim.Muon` takes no convolutions, and iterates in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

# The odd polynomial that takes singular values to about 1, as in `torch.optim.Muon`, and how often it is applied.
LINEAR, CUBIC, QUINTIC, ITERATIONS = 3.4445, -4.775, 2.0315, 5
# The root mean square of an update at rate 1. It is about Adam's, so the two share one rate.
UPDATE_SIZE = 0.2


def orthogonalize(matrix: Tensor) -> Tensor:
    """The Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=CUBIC, alpha=QUINTIC), matrix, beta=LINEAR)
    return matrix


def hidden_weights(model: nn.Module) -> list[Tensor]:
    """Those of every linear or convolutional layer but the first and the last."""
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][1:-1]


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(weights, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
            update = orthogonalize(weight.grad.lerp(state["momentum"], group["momentum"]).flatten(1))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * UPDATE_SIZE * max(update.shape) ** 0.5)

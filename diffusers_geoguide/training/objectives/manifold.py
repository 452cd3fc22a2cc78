"""What a manifold-defining net minimizes, given its inputs, their noise levels and their labels."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...process import per_sample, signal_scale


def margin_loss(logits: Tensor, credit: Tensor, rivals: Tensor) -> Tensor:
    """Cross-entropy among `rivals`, which widens the margin. `credit` is 1 for the label, and 0 for a wrong output.

    All are `[batch, outputs]`.
    """
    return -(logits.masked_fill(~rivals, -torch.inf).log_softmax(1) + credit.log()).logsumexp(1).mean()


def equation_17_loss(net: Callable[..., Tensor], x: Tensor, sigma: Tensor, labels: Tensor, kappa: float) -> Tensor:
    """`E[F^2 - kappa |grad F|^2]` on each class's own samples, with the gradient taken in the state `X`."""
    scale = per_sample(signal_scale(sigma), x)
    state = (x * scale).requires_grad_()
    values = net(state / scale, sigma).gather(1, labels[:, None])[:, 0]
    (gradient,) = torch.autograd.grad(values.sum(), state, create_graph=True)
    return (values.square() - kappa * gradient.flatten(1).square().sum(1)).mean()


def reading_loss(readings: Tensor, spreads: Tensor, values: Tensor) -> Tensor:
    """A Gaussian's log loss times its spread, lest the easy levels drown the others. Unknown `values` are NaN."""
    each = ((readings - values.nan_to_num()) / spreads).square() / 2 + spreads.log()
    return (each * spreads.detach() * ~values.isnan()).sum(1).mean()

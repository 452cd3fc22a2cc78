"""How sure fitted guidance is that a finished sample is what was asked for."""

import torch
from torch import Tensor

from ..base.frozen import FrozenBase
from ..base.modes import Network
from ..labels.target import Target
from ..models.manifold_net import ManifoldNet
from ..process import NoiseSchedule

NOISE_SEED = 2**31 - 19  # unlike any that a caller is likely to start a sample from


def check_features(net: ManifoldNet, base: FrozenBase, samples: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The net's inputs for clean `samples`, noised afresh: guidance has pushed on what it saw along their own paths.

    Every sample gets the same noise, so they depend on nothing else, and no generator is used up.
    """
    timesteps, sigmas = NoiseSchedule(base.scheduler.alphas_cumprod).snap(torch.full((len(samples),), sigma))
    noise = torch.randn(samples.shape[1:], generator=torch.Generator().manual_seed(NOISE_SEED))
    x, sigmas = samples + (sigmas[0] * noise).to(samples), sigmas.to(samples)
    if taps := net.config.get("taps"):
        x = base.features(x, sigmas, timesteps.to(x.device), taps, net.config.grid)
    return x, sigmas


def net_outputs(net: ManifoldNet, base: FrozenBase, samples: Tensor, sigma: float) -> Tensor:
    inputs = check_features(net, base, samples, sigma)
    with Network(net).running() as head:
        return head(*inputs)


def confidence(logits: Tensor, target: Target, by_weight: bool = False) -> Tensor:
    """The probability of the target, `[batch]`: of any class of a blend, and of all its attributes together.

    `by_weight`, a class counts for no more than its weight in the blend.
    """
    shares = []
    for part, member in target.by_attribute(logits):
        weights, probabilities = part.dense(logits).clamp(min=0), logits.masked_fill(~member, -torch.inf).softmax(1)
        counted = probabilities.minimum(weights) if by_weight else probabilities * (weights > 0)
        shares.append(torch.where(weights.any(1), counted.sum(1).clamp(max=1), 1))
    return torch.stack(shares).prod(0)

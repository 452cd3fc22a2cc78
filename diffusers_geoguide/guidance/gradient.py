"""Guidance down the gradient of a potential: along its unit normal, or as a raw drift."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..base.frozen import FrozenBase
from ..base.modes import Network
from ..base.taps import join_features
from ..labels.target import Objective
from ..models.manifold_net import KIND_TEMPERATURE, ManifoldNet
from ..models.precision import GradientScale
from ..process import Level, per_sample, signal_scale
from .base import Denoiser, Guidance, length, unit

# `potential(denoiser, x, level)`: the denoised estimate, and a value for each image that is differentiable in `x`.
Potential = Callable[[Denoiser, Tensor, Level], tuple[Tensor, Tensor]]


def net_potential(
    net: ManifoldNet, base: FrozenBase, objective: Objective, kinds: float = KIND_TEMPERATURE, apart: bool = False
) -> Potential:
    """`objective` of the outputs of `net`, which reads the sample, or the activations of the denoiser's one pass.

    `kinds` is the temperature at which a net on activations joins the kinds of a class. If the denoiser is guided
    already, its pass has been differentiated, so the activations are read `apart`, in a pass that ends at the last tap.
    """
    network, taps = Network(net), net.config.get("taps")

    def potential(denoiser: Denoiser, x: Tensor, level: Level) -> tuple[Tensor, Tensor]:
        scale = GradientScale()
        x = scale.input(x)
        features: dict[str, Tensor] | None
        if taps and apart:
            with torch.no_grad():
                denoised = denoiser(x.detach(), level)
            with base.tapped(taps, net.config.grid, stop=True) as features:
                base.denoise(x, level)
        else:
            with base.tapped(taps, net.config.grid) if taps else torch.no_grad() as features:
                denoised = denoiser(x, level)
        with network.running() as head:
            sigmas = x.new_full((len(x),), level.sigma)
            outputs = head(x, sigmas) if features is None else head(join_features(features, taps), sigmas, kinds)
        return denoised, objective(scale.output(outputs))

    return potential


def differentiate(potential: Potential, denoiser: Denoiser, x: Tensor, level: Level) -> tuple[Tensor, Tensor, Tensor]:
    """The denoised estimate, the potential, and its gradient in `x`. No weight receives a gradient."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        denoised, values = potential(denoiser, x, level)
        (gradient,) = torch.autograd.grad(values.sum(), x)
    return denoised.detach(), values.detach(), gradient


def bounded(step: Tensor, gradient: Tensor, fall: Tensor, level: Level) -> Tensor:
    """A `step` of the estimate along `gradient`, cut so that the potential drops by at most `fall` at the next level.

    The sample moves by a share of the step: `1 - (sigma_next / sigma)^2` under a stochastic solver, and less under
    the flow. At least half is assumed, since a solver of higher order spreads one step over several calls.
    """
    direction, share = unit(gradient), max(1 - (level.sigma_next / level.sigma) ** 2, 0.5)
    longest = fall.clamp(min=0) / (share * length(direction, gradient)).clamp(min=torch.finfo(fall.dtype).tiny)
    return per_sample(length(direction, step).minimum(longest), step) * direction


@dataclass
class UnitNormal(Guidance):
    """`D -= strength * sigma * grad F / |grad F|`, which meets the paper's rank condition exactly.

    With a `fade`, the step dies away over that much of `F` about the level set `F = 0`. If it `stops`, no step,
    however coarse, carries the sample beyond that band.
    """

    potential: Potential
    strength: float
    fade: float | None = None
    stops: bool = False

    def denoise(self, denoiser: Denoiser, x: Tensor, level: Level) -> Tensor:
        denoised, values, gradient = differentiate(self.potential, denoiser, x, level)
        step = self.strength * level.sigma * unit(gradient)
        if self.fade is None:
            return denoised - step
        step = step * per_sample(torch.sigmoid(values / self.fade), step)
        return denoised - (bounded(step, gradient, values + 2 * self.fade, level) if self.stops else step)


@dataclass
class GradientFlow(Guidance):
    """The paper's equation 16: an Euler step of the drift `-eta grad F(X)`, with the gradient at the step's start."""

    potential: Potential
    eta: float
    _drift: Tensor = field(init=False)

    @property
    def changes_estimate(self) -> bool:
        return False

    def denoise(self, denoiser: Denoiser, x: Tensor, level: Level) -> Tensor:
        denoised, _, gradient = differentiate(self.potential, denoiser, x, level)
        self._drift = -self.eta * gradient / signal_scale(level.sigma)
        return denoised

    def flow(self, x: Tensor, level: Level) -> Tensor:
        return x + level.duration * self._drift / signal_scale(level.sigma_next)

"""A push away from the Gaussian of all the data, which needs no label."""

from torch import Tensor

from ..models.subspaces import Gaussians
from ..process import Level
from .base import Denoiser, Guidance


class GaussianContrast(Guidance):
    """Adds `weight * (D - D_all)` to a step. Coarse steps lag behind what the network knows beyond the Gaussian.

    It acts after the solver, whose weights were fitted to the network's own estimates, and never on the last step,
    since only a later estimate can take back an overshoot.
    """

    def __init__(self, everything: Gaussians, weight: float) -> None:
        self.everything, self.weight = everything, weight

    def denoise(self, denoiser: Denoiser, x: Tensor, level: Level) -> Tensor:
        denoised = denoiser(x, level)
        self._contrast = denoised - self.everything.denoise(x, level.sigma)
        return denoised

    def flow(self, x: Tensor, level: Level) -> Tensor:
        if not level.sigma_next:
            return x
        return x + self.weight * (1 - level.sigma_next / level.sigma) * self._contrast

"""Few guided steps: where they fall, and how far each looks ahead."""

import math
from dataclasses import dataclass

import numpy as np

from ..process import NoiseSchedule
from .calibration import Calibration
from .spacing import snapped


@dataclass(frozen=True)
class Pace:
    """A second-order solver that leans further than its order says, since a coarse step lags behind the path."""

    power: float  # The levels are even in `sigma ** (1 / power)`.
    lead: float  # the factor on the second-order term
    last_lead: float  # the share of the estimate's last change that the finished sample is given once more
    fisher_lambda: float

    def calibration(self, schedule: NoiseSchedule, steps: int, sigma_max: float, sigma_min: float) -> Calibration:
        spaced = np.linspace(sigma_max ** (1 / self.power), sigma_min ** (1 / self.power), steps) ** self.power
        timesteps, sigmas = snapped(schedule, spaced)
        weights = [[1.0]]
        for index in range(1, steps):
            before, sigma, after = sigmas[index - 1 : index + 2]
            reach = math.log(sigma / after) / (2 * math.log(before / sigma)) if after else self.last_lead
            # The first change is mostly guidance setting in, which says little about the next.
            reach *= self.lead if after and index > 1 else 1
            weights.append([-reach, 1 + reach])
        return Calibration(timesteps.tolist(), weights, [self.fisher_lambda] * (steps - 1) + [0.0], contrast=0.0)

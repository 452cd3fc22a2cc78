"""A flow-matching model as an OU process: its state `(1 - t) X_0 + t noise` is at the level `sigma = t / (1 - t)`."""

import numpy as np

from .ou import OUFlowScheduler

FIRST_TIME, LAST_TIME = 0.005, 0.995


def flow_as_diffusion(num_train_timesteps: int, clip_sample: bool) -> OUFlowScheduler:
    """A scheduler whose levels are evenly spaced in the flow's own time."""
    times = np.linspace(FIRST_TIME, LAST_TIME, num_train_timesteps)
    signal = 1 / (1 + (times / (1 - times)) ** 2)
    return OUFlowScheduler(
        num_train_timesteps,
        trained_betas=(1 - signal / np.append(1, signal[:-1])).tolist(),
        prediction_type="v_prediction",
        clip_sample=clip_sample,
        flow_matching=True,
    )

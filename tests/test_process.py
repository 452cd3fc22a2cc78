import math

import pytest
import torch
from diffusers import DDPMScheduler
from toys import express, seeded

from diffusers_geoguide import process


@pytest.mark.parametrize("prediction_type", ["epsilon", "sample", "v_prediction"])
@pytest.mark.parametrize("seed", range(5))
def test_conversions_match_the_definitions(prediction_type, seed):
    generator = seeded(seed)
    clean, state = torch.randn(2, 4, 6, generator=generator, dtype=torch.float64)
    time = 4 * torch.rand((), generator=generator).item() + 1e-3
    signal, sigma = math.exp(-2 * time), process.time_to_sigma(time)
    x, output = state / signal**0.5, express(clean, state, signal, prediction_type)

    assert process.sigma_to_time(sigma) == pytest.approx(time)
    assert process.signal_scale(sigma) == pytest.approx(signal**0.5)
    torch.testing.assert_close(process.output_to_denoised(output, x, sigma, prediction_type), clean)
    torch.testing.assert_close(process.denoised_to_output(clean, x, sigma, prediction_type), output)
    torch.testing.assert_close(process.denoised_to_score(clean, x, sigma), (signal**0.5 * clean - state) / (1 - signal))


@pytest.mark.parametrize("zero_snr", [False, True])
def test_the_clock_rises_and_inverts(zero_snr):
    schedule = process.NoiseSchedule(DDPMScheduler(rescale_betas_zero_snr=zero_snr).alphas_cumprod)
    timesteps = [0, 0.5, 17.25, 998, 999]
    assert (schedule.sigmas[1:] > schedule.sigmas[:-1]).all()
    assert schedule.sigma_to_timestep(schedule.timestep_to_sigma(timesteps)) == pytest.approx(timesteps)

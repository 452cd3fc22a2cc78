"""Lambda at sampling time, Fisher-Rao spacing, the Gaussian start without labels, and calibration."""

import copy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline
from scipy.integrate import quad
from toys import TEMPLATES, bars_dataset, exact_base, gaussian_base, judge, seeded

from diffusers_geoguide import (
    OUFlowScheduler,
    OUSDEScheduler,
    UnguidedPipeline,
    calibrate,
    fit_linear,
    load_pipeline,
)
from diffusers_geoguide.data.samples import Samples
from diffusers_geoguide.data.store import Store
from diffusers_geoguide.gaussians.subspaces import fit_gaussian
from diffusers_geoguide.guidance import pacing
from diffusers_geoguide.process import sigma_to_time
from diffusers_geoguide.schedulers.pace import Pace

VARIANCES = [4.0, 1.0, 0.25]


def unguided(shrunk_by=0.0, **options):
    base = gaussian_base(VARIANCES, shrunk_by)
    vectors = torch.randn(20_000, 3, generator=seeded(1)) * torch.tensor(VARIANCES).sqrt()
    data = Samples(store=Store.of(vectors.numpy()), rows=torch.arange(len(vectors))).in_units(0.0, 1.0)
    gaussian = fit_gaussian(data, 3, torch.device("cpu"), seeded())
    return UnguidedPipeline(base.unet, OUFlowScheduler.from_config(base.scheduler.config, **options), gaussian)


def draw(pipeline, steps, count=200):
    return pipeline(count, num_inference_steps=steps, generator=seeded(7), output_type="latent").images


def spread_error(pipeline, steps):
    noise = torch.randn(4000, 3, generator=seeded(7))
    spreads = draw(pipeline, steps, 4000).std(0) / noise.std(0)
    return (spreads / torch.tensor(VARIANCES).sqrt()).log().abs().max().item()


@pytest.mark.parametrize("solver", ["exponential", "ddim", "euler"])
def test_a_model_trained_with_lambda_is_not_biased_at_many_steps(solver):
    assert spread_error(unguided(0.2, solver=solver), 600) < 0.03
    assert spread_error(unguided(0.2, solver=solver, trained_lambda=0.0), 600) > 0.2


def test_the_trained_lambda_is_taken_out_for_stock_schedulers_and_stock_loops():
    plain, shrunk = unguided(), unguided(0.2)
    ends = []
    for pipeline in plain, shrunk:
        scheduler, state = pipeline.scheduler, torch.randn(5, 3, generator=seeded())
        scheduler.set_timesteps(8)
        for timestep in scheduler.timesteps:
            state = scheduler.step(pipeline.unet(state, timestep).sample, timestep, state).prev_sample
        ends.append(state)
        pipeline.scheduler = DDIMScheduler.from_config(scheduler.config)
    torch.testing.assert_close(*ends, atol=1e-3, rtol=0)
    torch.testing.assert_close(draw(shrunk, 8), draw(plain, 8), atol=1e-3, rtol=0)


def test_lambda_at_sampling_time_is_lambda_at_training_time():
    at_sampling, at_training = unguided(fisher_lambda=0.1), unguided(0.1, trained_lambda=0.0, fisher_lambda=0.0)
    torch.testing.assert_close(draw(at_sampling, 5), draw(at_training, 5), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("solver", "steps"), [("exponential", 3), ("exponential", 4), ("ddim", 3), ("ddim", 5)])
def test_the_default_lambda_offsets_the_contraction_of_coarse_steps(solver, steps):
    default, without = unguided(solver=solver), unguided(solver=solver, fisher_lambda=0.0)
    assert spread_error(default, steps) < spread_error(without, steps)


def test_fisher_rao_steps_have_equal_length():
    spectrum, scheduler = np.array([30.0, 2.0, 2.0, 0.1, 0.01]), OUFlowScheduler(spacing="fisher_rao")
    scheduler.set_timesteps(8, sigma_max=20, sigma_min=0.2, spectrum=spectrum)

    def speed(time):
        return np.sqrt(2 * np.sum((1 / (1 + (spectrum - 1) * np.exp(-2 * time)) - 1) ** 2))

    times = [sigma_to_time(sigma) for sigma in scheduler.sigmas[:-1].tolist()]
    lengths = [quad(speed, low, high)[0] for high, low in pairwise(times)]
    assert lengths == pytest.approx([np.mean(lengths)] * 7, rel=0.05)


@pytest.fixture(scope="module")
def calibrated(base, dataset):
    return calibrate(base, dataset.remove_columns("label"), num_paths=200, contrast=0, progress=False)


@pytest.mark.parametrize("steps", [3, 5, 10])
def test_calibration_brings_fresh_paths_nearer_the_fine_solution(calibrated, steps):
    plain = calibrated.from_pipe(calibrated, scheduler=calibrated.scheduler.with_defaults())
    fine, calls = draw(plain, 60), []
    with calibrated.unet.register_forward_hook(lambda *_: calls.append(1)):
        fitted = draw(calibrated, steps)
    assert len(calls) == steps and (fitted - fine).norm() < 0.95 * (draw(plain, steps) - fine).norm()


def test_the_contrast_moves_samples_towards_the_modes():
    data = bars_dataset()
    nearest = []
    for contrast in 0, None:
        pipeline = calibrate(exact_base(), data, num_inference_steps=3, num_paths=200, contrast=contrast)
        nearest.append(torch.cdist(draw(pipeline, 3, 600).flatten(1), TEMPLATES.flatten(0, 1).flatten(1)).min(1))
    assert nearest[1].values.mean() < 0.95 * nearest[0].values.mean()
    assert (nearest[1].indices == nearest[0].indices).float().mean() > 0.9


def test_a_base_is_calibrated_with_no_data_at_all():
    pipeline = calibrate(exact_base(), num_inference_steps=4, num_paths=100)
    assert judge(draw(pipeline, 4) / 2 + 0.5).bincount().min() > 40


def test_a_calibration_is_saved_and_serves_only_its_own_setting(calibrated, tmp_path):
    calibrated.save_pretrained(tmp_path)
    loaded, config = load_pipeline(tmp_path), calibrated.scheduler.config
    torch.testing.assert_close(draw(loaded, 5), draw(calibrated, 5), atol=1e-4, rtol=0)
    for kind, options, steps in [
        (OUFlowScheduler, {}, 4),
        (OUFlowScheduler, {"solver": "ddim"}, 5),
        (OUSDEScheduler, {}, 5),
    ]:
        images = [
            draw(loaded.from_pipe(loaded, scheduler=kind.from_config(config, **options, **without)), steps, 4)
            for without in ({}, {"calibration": None})
        ]
        torch.testing.assert_close(*images, atol=0, rtol=0)
    stock = DDPMPipeline(loaded.unet, loaded.scheduler)
    stock(1, num_inference_steps=5)
    assert stock.scheduler.sigmas[0] > 100


def guided(pipeline, steps, eta=1.0, count=150):
    call = {"num_inference_steps": steps, "generator": seeded(9), "output_type": "pt", "min_confidence": 0}
    return pipeline(torch.arange(count) % 3, eta, **call).images


def off_the_bars(images):
    """The mean distance from the nearest bar, at its best brightness."""
    shapes, flat = torch.nn.functional.normalize(TEMPLATES.flatten(0, 1).flatten(1) + 1), images.flatten(1)
    return (flat.square().sum(1) - (flat @ shapes.T).amax(1).square()).sqrt().mean()


def test_a_paced_solver_is_the_second_order_one_with_no_lead():
    scheduler, ends = OUFlowScheduler(), []
    for pace in None, Pace(power=7, lead=1, last_lead=0, fisher_lambda=0):
        scheduler.set_timesteps(6, sigma_max=9, sigma_min=0.1, pace=pace)
        state = torch.randn(4, 3, generator=seeded())
        for timestep in scheduler.timesteps:
            state = scheduler.step(state.sin(), timestep, state).prev_sample
        ends.append(state)
    torch.testing.assert_close(*ends, atol=1e-4, rtol=0)


def test_few_guided_steps_are_right_and_follow_the_settings(gegm):
    for steps, least in (3, 0.9), (5, 0.95):
        assert (judge(guided(gegm, steps)) == torch.arange(150) % 3).float().mean() > least
    assert not guided(gegm, 5, count=3).equal(guided(gegm.configure(strength=0.0), 5, count=3))


def test_calibration_mends_guidance_that_does_not_suit_few_steps(gegm, monkeypatch):
    monkeypatch.setitem(pacing.USUAL, "sigma_min", (25.0, 25.0, 1.0, 1.0))
    fitted = calibrate(gegm, num_inference_steps=4, num_paths=120, progress=False)
    assert off_the_bars(guided(fitted, 4)) < 0.9 * off_the_bars(guided(gegm, 4))
    assert guided(fitted, 6, count=3).equal(guided(gegm, 6, count=3))


def test_a_guided_pipeline_keeps_its_settings_and_its_calibrations(gegm, dataset, tmp_path):
    before, quick = copy.deepcopy(dict(gegm.scheduler.config)), {"num_paths": 6, "progress": False}
    fitted = calibrate(gegm.configure(linear_weight=2.5), num_inference_steps=3, **quick)
    assert type(fitted) is type(gegm) and dict(gegm.scheduler.config) == before
    assert replace(fitted.settings, calibration=None) == gegm.settings
    assert not guided(fitted, 3, 0, 3).allclose(guided(gegm, 3, 0, 3), atol=0.01)
    calibrate(fitted, num_inference_steps=2, output_dir=tmp_path, **quick)
    loaded = load_pipeline(tmp_path)
    assert {*loaded.scheduler.config.calibration} == {*loaded.settings.calibration} == {"3", "2"}
    torch.testing.assert_close(guided(loaded, 3, count=3), guided(fitted, 3, count=3), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="needs no data"):
        calibrate(gegm, dataset)
    with pytest.raises(ValueError, match="default options"):
        calibrate(gegm.from_pipe(gegm, scheduler=OUSDEScheduler.from_config(before)))


def test_a_new_fit_drops_the_calibration_of_another_gaussian(calibrated, dataset):
    assert fit_linear(calibrated, dataset).scheduler.config.calibration is None

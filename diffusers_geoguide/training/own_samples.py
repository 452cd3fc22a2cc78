"""Rough samples of a base, for when what it draws has to be learned from the base itself."""

import math

import torch
from accelerate.utils import broadcast
from diffusers import ModelMixin
from tqdm.auto import tqdm

from ..data.samples import Samples
from ..guidance.base import Guidance
from ..models.denoiser import NetworkDenoiser, data_units, sample_shape
from ..pipelines.batch import to_output
from ..pipelines.generation import default_batch_size
from ..pipelines.loop import sample
from ..pipelines.planning import plan_levels
from ..schedulers.ou import OUFlowScheduler

STEPS, SIGMA_MAX, SIGMA_MIN = 8, 40.0, 0.1


def affordable(shape: tuple[int, ...], least: int, most: int) -> int:
    """`least` samples of 32x32 in colour or larger, and up to `most` of smaller ones at about the same cost."""
    return max(least, min(most, least * 3 * 32 * 32 // math.prod(shape)))


@torch.no_grad()
def draw_from_base(
    unet: ModelMixin, scheduler: OUFlowScheduler, count: int, generator: torch.Generator, progress: bool
) -> Samples:
    """Every process gets the same samples."""
    shape, device, parts = sample_shape(unet), unet.device, []
    denoiser, scheduler = NetworkDenoiser(unet, scheduler), scheduler.with_defaults()
    size = default_batch_size(shape, device)
    for start in tqdm(range(0, count, size), desc="Sampling the base", unit="batch", disable=not progress):
        noise = torch.randn(min(size, count - start), *shape, generator=generator).to(device)
        levels = plan_levels(scheduler, STEPS, device, sigma_max=SIGMA_MAX, sigma_min=SIGMA_MIN)
        samples = broadcast(sample(denoiser, scheduler, Guidance(), levels, noise))
        (data,) = to_output(samples, unet, "pt", return_dict=False)
        parts.append((data if len(shape) == 1 else data.mul(255).round().byte()).cpu())
    return Samples(store=torch.cat(parts).numpy(), rows=torch.arange(count)).in_units(*data_units(unet))

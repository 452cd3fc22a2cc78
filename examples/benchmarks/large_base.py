"""Time and memory at 256x256, on a UNet of `google/ddpm-celebahq-256`'s shape with random weights.

    python examples/benchmarks/large_base.py

The default fit takes hours on a CPU, so it is run only on a GPU.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image

from diffusers_geoguide import fit_gegm


def peak_on_cpu(work: Callable[[], Any]) -> int:
    """The most bytes that the tensors of `work` hold at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max())


def measure(name: str, work: Callable[[], Any], weights: int) -> None:
    """On a CPU there is no time, since the profiler would slow the work."""
    if not torch.accelerator.is_available():
        print(f"{name}: {(weights + peak_on_cpu(work)) / 1e9:.2f} GB with the weights", flush=True)
        return
    torch.accelerator.reset_peak_memory_stats()
    started = time.perf_counter()
    work()
    seconds, peak = time.perf_counter() - started, torch.accelerator.max_memory_allocated()
    print(f"{name}: {seconds:.1f} s, and {peak / 1e9:.2f} GB with the weights", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    warnings.simplefilter("ignore")  # Random weights tell no classes.
    down, up = ["DownBlock2D"] * 6, ["UpBlock2D"] * 6
    down[4], up[1] = "AttnDownBlock2D", "AttnUpBlock2D"
    widths = (128, 128, 256, 256, 512, 512)
    unet = UNet2DModel(
        256, down_block_types=down, up_block_types=up, block_out_channels=widths, attention_head_dim=None
    )
    base, rng = DDPMPipeline(unet, DDPMScheduler()), np.random.default_rng(0)
    pictures = [Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)) for _ in range(1000)]
    data = Dataset.from_dict({"image": pictures, "label": [0, 1] * 500})

    weights, few = sum(weight.nbytes for weight in unet.parameters()), data.select(range(8))
    fit = partial(fit_gegm, base, progress=False)
    brief = fit(few, num_draws=8, max_train_steps=2, num_background=0, num_trials=0)
    for size in 1, 4:
        for eta in 0, 1:
            call = partial(brief, [0] * size, eta, num_inference_steps=3, max_batch_size=size)
            measure(f"3 steps, eta {eta}, batch {size}", call, weights)
    if torch.accelerator.is_available():
        measure("the default fit on 1,000 images", partial(fit, data), weights)


if __name__ == "__main__":
    main()

"""Time to a sample quality: `train_base` against a plain loop with the defaults of diffusers' unconditional example.

    python examples/benchmarks/training.py --dataset_name fashion-mnist-folder --output_dir out/training

Both train the same UNet from the same weights, and both are sampled by `UnguidedPipeline` with the same seeds. Our
time is that of the whole call, with reading the data; the plain loop is timed on images that are already in memory.
The command also times a training step with and without the Fisher term.
"""

import argparse
import copy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler
from diffusers.optimization import get_scheduler
from torch import Tensor

from diffusers_geoguide import Evaluator, OUFlowScheduler, UnguidedPipeline, train_base
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.data.samples import ShuffledEpochs
from diffusers_geoguide.evaluation.estimates import jackknife
from diffusers_geoguide.models.sizing import sized_unet
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.outputs import prepare_output_dir
from diffusers_geoguide.sampling.generation import generate
from diffusers_geoguide.sampling.pictures import make_grid
from diffusers_geoguide.text import markdown_table
from diffusers_geoguide.training.objectives.score import ScoreMatching

SAMPLING_STEPS, PLAIN_BATCH = 20, 16


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def train_plainly(unet: Any, images: Tensor, steps: int, seed: int) -> DDPMScheduler:
    """Noise prediction on linear betas, in batches of 16, at a rate of 1e-4 after 500 steps of warm-up. No average."""
    scheduler, order = DDPMScheduler(), ShuffledEpochs(len(images), seed)
    optimizer = torch.optim.AdamW(unet.parameters(), 1e-4, (0.95, 0.999), weight_decay=1e-6)
    rates = get_scheduler("cosine", optimizer, num_warmup_steps=500, num_training_steps=steps)
    for step in range(steps):
        clean = images[order[step * PLAIN_BATCH : (step + 1) * PLAIN_BATCH]]
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, (len(clean),), device=clean.device)
        (unet(scheduler.add_noise(clean, noise, timesteps), timesteps).sample - noise).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
    return scheduler


def time_fisher_term(pipeline: Any, clean: Tensor, pairs: int) -> str:
    """Forward and backward passes in alternating order; then the loss alone, which is all that the term touches."""
    unet, device = copy.deepcopy(pipeline.unet).train().to(memory_format=torch.channels_last), pipeline.device
    sigmas = torch.from_numpy(pipeline.scheduler.schedule.sigmas).to(device, torch.float32)
    output = unet(clean, 0)
    output.sample = output.sample.detach().requires_grad_()

    def seconds(net: Any, count: int) -> Iterator[list[float]]:
        for index in range(count):
            times = {}
            for weight in (0.0, 0.05)[:: 1 if index % 2 else -1]:
                started = now(device)
                ScoreMatching(sigmas, "v_prediction", "ddpm", 0.5, weight)(net, clean).backward()
                times[weight] = now(device) - started
            yield [times[0.0], times[0.05]]

    steps, losses = np.array([*seconds(unet, pairs + 1)][1:]), np.array([*seconds(lambda *_: output, 50 * pairs)])
    whole = jackknife(lambda rows: rows[:, 1].sum() / rows[:, 0].sum() - 1, steps)
    alone = jackknife(lambda rows: (rows[:, 1] - rows[:, 0]).mean() / steps[:, 0].mean(), losses)
    return f"The Fisher term adds {whole:.1%} to {pairs} paired steps. Timed alone, it is {alone:.3%} of a step.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dataset_name", required=True, help="labelled images; the labels only balance the reference")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    parser.add_argument("--plain_steps", type=int, nargs="+", default=[2000])
    parser.add_argument("--our_steps", type=int, nargs="+", default=[350])
    parser.add_argument("--num_samples", type=int, default=500)
    parser.add_argument("--num_reference", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2032)
    args = parser.parse_args()
    folder: Path = prepare_output_dir(args.output_dir, args.overwrite_output_dir, "results.*")

    trained = []
    for steps in args.our_steps:
        started = time.perf_counter()
        ours = train_base(args.dataset_name, max_train_steps=steps, seed=args.seed)
        trained.append((f"ours-{steps}", now(ours.device) - started, ours))
    shape, device = ours.base.shape, ours.device
    data = load_labelled_images(args.dataset_name, shape, DataOptions(), max_images=10**9, seed=0)
    images = data.samples(torch.arange(len(data)), device)
    for steps in args.plain_steps:
        torch.manual_seed(args.seed)
        unet, started = sized_unet(shape, None, None).to(device), now(device)
        scheduler = OUFlowScheduler.from_config(train_plainly(unet, images, steps, args.seed).config)
        trained.append(
            (f"plain-{steps}", now(device) - started, UnguidedPipeline(unet.eval(), scheduler, ours.subspaces))
        )
    fisher = time_fisher_term(ours, images[:32], pairs=30)

    evaluator, rows = Evaluator(args.dataset_name, data.class_names, shape, num_reference=args.num_reference), []
    labels = [data.class_names[index % len(data.class_names)] for index in range(args.num_samples)]
    for name, seconds, pipeline in trained:
        samples = torch.cat(list(generate(pipeline, labels, args.seed, num_inference_steps=SAMPLING_STEPS)))
        make_grid(samples[:48], 16).save(folder / f"{name}.png")
        scores = evaluator.score(samples, labels)
        rows.append((name, f"{seconds:.0f}", f"{scores.kid:.3f}", f"{scores.precision:.2f}", f"{scores.recall:.2f}"))
    text = f"{markdown_table(['run', 'seconds', 'KID', 'precision', 'recall'], rows)}\n{fisher}"
    (folder / "results.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()

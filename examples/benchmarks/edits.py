"""Send test images to a random other class, and measure how often that works and how little it changes.

    python examples/benchmarks/edits.py my-folder --dataset_name uoft-cs/cifar10 --output_dir out/edits

Beside it run noise-and-redraw at several strengths, edits to the image's own class, and a repainted centre. Each row's
images are kept, so a second run with another `--judge` makes no edits.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import torch
from judges import make_evaluator
from safetensors.torch import load_file, save_file
from torch import Tensor

from diffusers_geoguide import load_pipeline
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.distributed import process_state
from diffusers_geoguide.evaluation.estimates import jackknife
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.outputs import prepare_output_dir
from diffusers_geoguide.sampling.batch import to_uint8
from diffusers_geoguide.sampling.generation import image_generator
from diffusers_geoguide.sampling.pictures import compare
from diffusers_geoguide.text import markdown_table


def rows(own: Tensor, other: Tensor, side: int) -> Iterator[tuple[str, Tensor, dict[str, Any]]]:
    yield "edit", other, {}
    yield "own-class", own, {}
    mask, margin = torch.zeros(side, side), side * 6 // 32
    mask[margin:-margin, margin:-margin] = 1
    yield "repaint", other, {"mask_image": mask}
    for strength in (0.7, 0.8, 0.85, 0.9, 0.95, 0.99):
        yield f"redraw-{strength}", other, {"strength": strength}


@torch.no_grad()
def edit(pipeline: Any, images: Tensor, labels: list[str], seed: int, **options: Any) -> dict[str, Tensor]:
    """With the time that it took, in bare calls of the network."""
    generators, started = [image_generator(seed, index) for index in range(len(images))], time.perf_counter()
    output = pipeline.edit(images, labels, generator=generators, output_type="pt", **options)
    after, seconds = to_uint8(output.images).cpu(), time.perf_counter() - started
    state = torch.randn(min(len(images), pipeline.default_batch_size), *pipeline.base.shape).to(pipeline.device)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        pipeline.base.run(state, state.new_full((), 100)).cpu()
        times.append((time.perf_counter() - started) / len(state))
    calls = seconds / len(images) / sorted(times)[1]
    return {"after": after.contiguous(), "confidence": torch.tensor(output.confidence), "calls": torch.tensor(calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--dataset_name", required=True)
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--judge", choices=("dinov2", "resnet", "small"), default="dinov2")
    parser.add_argument("--rows", nargs="+", help="only the rows of these names")
    parser.add_argument("--num_samples", type=int, default=300)
    parser.add_argument("--num_reference", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=2108)
    args = parser.parse_args()
    folder = prepare_output_dir(args.output_dir, True)

    pipeline: Any = load_pipeline(args.folder).to(process_state().device)
    pipeline.unet, shape = pipeline.base.quickened().unet, pipeline.image_shape
    evaluator = make_evaluator(args.dataset_name, shape, args.judge, args.num_reference)
    real = load_labelled_images(
        args.dataset_name, shape, DataOptions(split="test"), max_images=args.num_samples, seed=args.seed
    )
    generator, names, table = torch.Generator().manual_seed(args.seed), real.class_names, []
    order = torch.randperm(len(real), generator=generator)
    before, own = real.pixels(order), real.labels[order]
    other = (own + torch.randint(1, len(names), own.shape, generator=generator)) % len(names)
    for name, ids, options in rows(own, other, shape[1]):
        if args.rows and name not in args.rows:
            continue
        path, labels = folder / f"{name}.safetensors", [names[index] for index in ids]
        if not path.exists():
            save_file(edit(pipeline, before, labels, args.seed, **options), path)
        done = load_file(path)
        compare(before[:30], done["after"][:30]).save(path.with_suffix(".png"))
        (folder / f"{name}.txt").write_text("\n".join(labels), encoding="utf-8")
        scores = evaluator.score(done["after"], labels)
        errors = (done["after"] / 255 - before / 255).square().mean((1, 2, 3)).sqrt().numpy()
        figures = f"{scores.accuracy:.1%}", f"{jackknife(lambda part: part.mean(), errors):.3f}", f"{scores.kid:.3f}"
        table.append((name, *figures, f"{done['confidence'].mean():.1%}", f"{done['calls']:.1f}"))
        text = markdown_table(["row", "right class", "RMSE", "KID", "mean confidence", "time in calls"], table)
        (folder / f"results-{args.judge}.md").write_text(
            f"{evaluator.report([]).summary()}\n\n{text}", encoding="utf-8"
        )
    print(text)


if __name__ == "__main__":
    main()

"""Concepts, a number and unseen combinations, on `google/ddpm-cifar10-32` with default options.

    python examples/benchmarks/label_kinds.py concepts numbers combinations --output_dir out/label-kinds

Each part prints its figures and saves a grid. Together they make thirteen fits, so they want a GPU.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from diffusers_geoguide import Evaluator, fit_gegm, load_example
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.distributed import process_state
from diffusers_geoguide.evaluation.estimates import jackknife, proportion
from diffusers_geoguide.evaluation.metrics import KernelDistance
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.outputs import prepare_output_dir
from diffusers_geoguide.sampling.generation import generate_batches
from diffusers_geoguide.sampling.pictures import make_grid, to_pil

CONCEPTS = ["automobile", "bird", "dog", "frog", "truck"]  # The defaults were chosen on the other five classes.
# Of images in [0, 1]. The defaults were chosen on the first.
QUANTITIES: dict[str, Callable[[Tensor], Tensor]] = {
    "contrast": lambda images: images.flatten(1).std(1),
    "saturation": lambda images: (images.amax(1) - images.amin(1)).mean((1, 2)),
    "side light": lambda images: images[..., :16].mean((1, 2, 3)) - images[..., 16:].mean((1, 2, 3)),
}
HELD_OUT = [("automobile", "dark"), ("dog", "light"), ("ship", "dark")]
SHOWN = 20


def border(images: Tensor) -> Tensor:
    """The mean of the outer four pixels, which stand for the background."""
    return (images.sum((1, 2, 3)) - images[..., 4:-4, 4:-4].sum((1, 2, 3))) / (3 * (32**2 - 24**2))


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.folder = args, prepare_output_dir(args.output_dir, True)
        self.base = load_example().to(process_state().device)
        self.names, shape = self.base.class_names, self.base.image_shape
        real = load_labelled_images(args.dataset_name, shape, DataOptions(), max_images=10_000, seed=0)
        order = torch.randperm(len(real), generator=torch.Generator().manual_seed(args.seed))
        self.pixels, self.labels = real.pixels(order), np.array(self.names)[real.labels[order]]
        self.evaluator = Evaluator(args.dataset_name, self.names, shape, num_reference=3000, progress=False)

    def fit(self, pixels: Tensor, columns: dict[str, Any], **options: Any) -> Any:
        data, started = Dataset.from_dict({"image": [*map(to_pil, pixels)]} | columns), time.monotonic()
        pipeline = fit_gegm(self.base, data, label_column=list(columns) or None, progress=False, **options)
        print(f"Fitted on {len(data)} images in {time.monotonic() - started:.0f} s.")
        pipeline.unet = pipeline.base.quickened().unet
        return pipeline

    def draw(self, pipeline: Any, labels: list[Any], **call: Any) -> tuple[Tensor, Any]:
        samples, confidences = zip(
            *generate_batches(pipeline, labels, self.args.seed, progress=False, **call), strict=True
        )
        return torch.cat(samples), np.concatenate(confidences)

    def concepts(self) -> None:
        for count in self.args.num_pictures:
            drawn, nearest = [], []
            for name in self.args.concepts:
                given = self.pixels[self.labels == name][:count]
                drawn.append(self.draw(self.fit(given, {}, concept=name), [name] * (self.args.num_samples // 5))[0])
                nearest.append(torch.cdist(drawn[-1].flatten(1) / 255, given.flatten(1) / 255).min() / 3072**0.5)
            scores = self.evaluator.score(torch.cat(drawn), np.repeat(self.args.concepts, len(drawn[0])).tolist())
            print(
                f"From {count}: {scores.accuracy:.1%} right, class KID {scores.class_kid:.3f}, recall "
                f"{scores.recall:.2f}, and an RMSE of {min(nearest):.3f} to the nearest given picture.",
                {name: f"{item.accuracy.value:.0%}" for name, item in scores.per_class.items()},
            )
            make_grid(torch.cat([part[:SHOWN] for part in drawn]), SHOWN).save(self.folder / f"concepts-{count}.png")

    def numbers(self) -> None:
        scorer, count = self.evaluator.scorer, self.args.num_samples

        def kid(images: Tensor) -> str:
            return (
                f"{jackknife(KernelDistance(scorer.real), scorer.scaler.transform(self.evaluator.extract(images))):.3f}"
            )

        for name in self.args.quantities:
            values = QUANTITIES[name](self.pixels / 255).double().numpy()
            pipeline, asked = self.fit(self.pixels, {name: values}), np.quantile(values, np.linspace(0.1, 0.9, count))
            drawn = self.draw(pipeline, [{name: value} for value in asked])[0]
            plain = self.draw(pipeline, [None] * count)[0]
            error = jackknife(np.mean, np.abs(QUANTITIES[name](drawn / 255).numpy() - asked) / values.std())
            print(f"{name}: off by {error:.3f} standard deviations; KID {kid(drawn)}, and unguided {kid(plain)}.")
            make_grid(drawn[:: max(count // (5 * SHOWN), 1)], SHOWN).save(self.folder / f"{name}.png")

    def combinations(self) -> None:
        middle = border(self.pixels / 255).median()

        def shade(pixels: Tensor) -> Any:
            return np.where(border(pixels / 255) > middle, "light", "dark")

        shades = shade(self.pixels)
        kept = np.array([pair not in HELD_OUT for pair in zip(self.labels, shades, strict=True)])
        pipeline = self.fit(
            self.pixels[torch.from_numpy(kept)], {"class": self.labels[kept].tolist(), "shade": shades[kept].tolist()}
        )
        pairs = np.repeat(HELD_OUT, self.args.num_samples // len(HELD_OUT), 0)
        drawn, confidence = self.draw(pipeline, [{"class": name, "shade": side} for name, side in pairs.tolist()])
        judged = np.array(self.names)[self.evaluator.scorer.judge.predict(self.evaluator.extract(drawn))]
        right = np.stack([judged, shade(drawn)], 1) == pairs
        print(
            f"Both right in {proportion(right.all(1)):.1%}, with a mean confidence of {confidence.mean():.1%}.",
            dict(zip(HELD_OUT, right.reshape(len(HELD_OUT), -1, 2).mean(1).round(2).tolist(), strict=True)),
        )
        shown = drawn.unflatten(0, (len(HELD_OUT), -1))[:, :SHOWN].flatten(0, 1)
        make_grid(shown, SHOWN).save(self.folder / "combinations.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=("concepts", "numbers", "combinations"))
    parser.add_argument("--dataset_name", default="uoft-cs/cifar10")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--concepts", nargs="+", default=CONCEPTS)
    parser.add_argument("--num_pictures", type=int, nargs="+", default=[20, 5], help="of each concept")
    parser.add_argument("--quantities", nargs="+", choices=QUANTITIES, default=list(QUANTITIES))
    parser.add_argument("--num_samples", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=2110)
    args = parser.parse_args()
    bench = Bench(args)
    for part in args.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()

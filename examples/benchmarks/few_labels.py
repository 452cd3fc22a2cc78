"""Whether a generated data set helps a small classifier that has only a few real labels.

    geoguide train --dataset_name /usr/share/datasets/fashion-mnist --max_train_steps 20000 --output_dir out/base
    python examples/benchmarks/few_labels.py out/base --dataset_name /usr/share/datasets/fashion-mnist \\
        --output_dir out/few

For each seed it picks a few labelled images of each class, fits guidance on them alone, and generates a data set. One
small CNN is then trained in three ways: on the labels alone, with the generated set, and with the training images
that the first CNN labels most surely (pseudo-labels). Each way gets the augmentation that suits it best, which is
chosen on a seed of its own and on training images. The test images serve only for the figures.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from datasets import ClassLabel, Dataset, Features, Image
from scipy import stats
from torch import Tensor, nn
from torch.nn import functional

from diffusers_geoguide import fit_gegm, generate_dataset, load_pipeline
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.distributed import process_state
from diffusers_geoguide.evaluation.estimates import Estimate, proportion
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.outputs import prepare_output_dir
from diffusers_geoguide.sampling.pictures import make_grid, to_pil
from diffusers_geoguide.text import markdown_table

ALONE, GENERATED, PSEUDO = WAYS = "labels alone", "with the generated set", "with pseudo-labels"
AUGMENTATIONS = "none shift shift+flip shift+light+erase shift+flip+light+erase shift+flip+turn shift+flip+turn+light"
TUNING_SEED, VALIDATION_IMAGES = 1000, 5000
REAL_SHARE = 1 / 8  # of a batch, when there are other images too
SUREST = 0.7  # the share of each class's pseudo-labels that is kept


class Images(NamedTuple):
    pixels: Tensor  # uint8, on the device
    labels: Tensor

    def take(self, rows: Tensor) -> Self:
        return type(self)(self.pixels[rows], self.labels[rows])


def read(source: Any, shape: tuple[int, ...], split: str | None, limit: int | None) -> tuple[Images, list[str]]:
    data = load_labelled_images(source, shape, DataOptions(split=split, progress=False), max_images=limit, seed=0)
    device = process_state().device
    return Images(data.pixels(torch.arange(len(data))).to(device), data.labels.to(device)), data.class_names


def augment(images: Tensor, kinds: str) -> Tensor:
    """`images` are in [0, 1], and each gets a draw of its own."""
    (count, _, height, width), device = images.shape, images.device
    rows, columns = torch.arange(height, device=device)[:, None], torch.arange(width, device=device)
    chance = torch.rand(8, count, 1, 1, 1, device=device)
    if "flip" in kinds:
        images = torch.where(chance[0] < 0.5, images.flip(-1), images)
    if "turn" in kinds and height == width:
        images = torch.where(chance[1] < 0.5, images.flip(-2), images)
        images = torch.where(chance[2] < 0.5, images.mT, images)
    if "shift" in kinds:
        reach = max(1, height // 14)
        down, right = torch.randint(-reach, reach + 1, (2, count, 1, 1, 1), device=device)
        images = images.gather(2, (rows + down).clamp(0, height - 1).expand_as(images))
        images = images.gather(3, (columns + right).clamp(0, width - 1).expand_as(images))
    if "light" in kinds:
        images = (images ** (2 ** (chance[3] - 0.5)) * (0.7 + 0.6 * chance[4])).clamp(0, 1)
    if "erase" in kinds:
        inside = ((rows / height - chance[5]).abs() < 0.2) & ((columns / width - chance[6]).abs() < 0.2)
        images = images.masked_fill(inside & (chance[7] < 0.5), 0.5)
    return images


def small_cnn(channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in (channels, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 2):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(stride)][:stride]
        layers += [nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * 9, classes))


def train(real: Images, more: Images | None, augmentation: str, seed: int, args: argparse.Namespace) -> nn.Module:
    torch.manual_seed(seed)
    device, steps, size = real.pixels.device, args.max_train_steps, args.train_batch_size
    net = small_cnn(real.pixels.shape[1], int(real.labels.max()) + 1).to(device)
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0.05, fused=True)
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    images, batches = real, torch.randint(len(real.labels), (steps, size), device=device)
    if more is not None:
        images, own = Images(*map(torch.cat, zip(real, more, strict=True))), int(REAL_SHARE * size)
        batches[:, own:] = len(real.labels) + torch.randint(len(more.labels), (steps, size - own), device=device)
    for rows in batches:
        logits = net(augment(images.pixels[rows] / 255, augmentation))
        functional.cross_entropy(logits, images.labels[rows], label_smoothing=0.1).backward()
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
    return net.eval()


@torch.no_grad()
def predict(net: Callable[[Tensor], Tensor], images: Images) -> Tensor:
    return torch.cat([net(part / 255) for part in images.pixels.split(1000)])


def accuracy(net: Callable[[Tensor], Tensor], images: Images) -> Estimate:
    return proportion((predict(net, images).argmax(1) == images.labels).cpu().numpy())


def pseudo_label(net: nn.Module, pool: Images) -> Images:
    sureness, labels = predict(net, pool).softmax(1).max(1)
    least = torch.zeros_like(sureness)
    for label in labels.unique():
        least[labels == label] = sureness[labels == label].quantile(1 - SUREST)
    return Images(pool.pixels, labels).take(sureness >= least)


def pick_labels(pool: Images, count: int, seed: int) -> tuple[Images, Images]:
    """`count` images of each class, and the rest in a random order."""
    order = torch.randperm(len(pool.labels), generator=torch.Generator().manual_seed(seed)).to(pool.labels.device)
    ranks = functional.one_hot(pool.labels[order]).cumsum(0).gather(1, pool.labels[order, None])[:, 0]
    return pool.take(order[ranks <= count]), pool.take(order[ranks > count])


def generate(few: Images, names: list[str], seed: int, args: argparse.Namespace) -> tuple[Images, Any]:
    """The generated set, and the pipeline that drew it. Neither has seen any label but those of `few`."""
    columns = {"image": [*map(to_pil, few.pixels.cpu())], "label": few.labels.tolist()}
    labelled = Dataset.from_dict(columns, Features(image=Image(), label=ClassLabel(names=names)))
    pipe = fit_gegm(args.base, labelled, seed=seed, progress=False, **args.fit_options)
    with tempfile.TemporaryDirectory() as folder:
        count = args.num_images_per_label
        generate_dataset(pipe, folder, num_images_per_label=count, seed=seed, progress=False, **args.generate_options)
        generated = read(folder, pipe.image_shape, None, None)[0]
    make_grid(generated.pixels[: 10 * len(names)].cpu(), len(names)).save(Path(args.output_dir) / f"seed-{seed}.png")
    return generated, pipe


def compare(
    few: Images, rest: Images, generated: Images, judged: Images, choices: dict[str, list[str]], seed: int, args: Any
) -> dict[str, tuple[str, Estimate]]:
    """For each way, the best of its `choices` of augmentation, with its accuracy on `judged`."""
    best, more = {}, {ALONE: None, GENERATED: generated}
    for way in WAYS:
        nets = {choice: train(few, more[way], choice, seed, args) for choice in choices[way]}
        scores = {choice: accuracy(net, judged) for choice, net in nets.items()}
        print(f"  {way}:", ", ".join(f"{choice} {score.value:.1%}" for choice, score in scores.items()), flush=True)
        best[way] = max(scores.items(), key=lambda pair: pair[1].value)
        if way == ALONE:
            more[PSEUDO] = pseudo_label(nets[best[way][0]], rest)
    return best


def over_seeds(values: Iterable[float]) -> Estimate:
    """The mean, with Student's interval."""
    array = np.array([*values])
    if len(array) < 2:
        return Estimate(array.mean(), None, None, len(array))
    reach = stats.t.ppf(0.975, len(array) - 1) * stats.sem(array)
    return Estimate(array.mean(), array.mean() - reach, array.mean() + reach, len(array))


def summary(results: dict[int, dict[str, Estimate]], chosen: dict[str, str]) -> str:
    seeds = results.values()
    rows = [(seed, *(f"{scores[way]:.1%}" for way in WAYS)) for seed, scores in results.items()]
    means = [f"{over_seeds(scores[way].value for scores in seeds):.1%}" for way in WAYS]
    gains = [f"{over_seeds(100 * (s[way].value - s[ALONE].value) for s in seeds):+.1f}" for way in WAYS[1:]]
    last = [("mean", *means), ("points gained", "", *gains), ("augmentation", *chosen.values())]
    return markdown_table(["seed", *WAYS], [*rows, *last])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", help="a base that `geoguide train` made from the training images, without their labels")
    parser.add_argument("--dataset_name", required=True, help="labelled images, with a train and a test split")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--overwrite_output_dir", action="store_true")
    parser.add_argument("--labels_per_class", type=int, default=20)
    parser.add_argument("--num_images_per_label", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3, 4, 5], help="with none, it only tunes")
    parser.add_argument("--augmentations", nargs=3, help="one for each way, in place of choosing them")
    parser.add_argument("--max_train_steps", type=int, default=1000, help="of each classifier")
    parser.add_argument("--train_batch_size", type=int, default=256)
    parser.add_argument("--max_images", type=int, help="how many images to read of each split")
    parser.add_argument("--fit_options", type=json.loads, default={}, help="keywords of fit_gegm, as JSON")
    parser.add_argument("--generate_options", type=json.loads, default={}, help="those of generate_dataset")
    args = parser.parse_args()
    if TUNING_SEED in args.seeds:
        parser.error(f"seed {TUNING_SEED} chooses the augmentations, so it gives no figure")
    folder = prepare_output_dir(args.output_dir, args.overwrite_output_dir, "results.*")
    shape = load_pipeline(args.base).image_shape
    pool, names = read(args.dataset_name, shape, "train", args.max_images)

    def run(seed: int, choices: dict[str, list[str]], judged: Images | None) -> dict[str, tuple[str, Estimate]]:
        started, (few, rest) = time.perf_counter(), pick_labels(pool, args.labels_per_class, seed)
        if judged is None:
            held = torch.arange(len(rest.labels), device=rest.labels.device) < min(VALIDATION_IMAGES, len(rest[1]) / 2)
            judged, rest = rest.take(held), rest.take(~held)
        generated, pipe = generate(few, names, seed, args)
        told = accuracy(lambda images: pipe._logits(2 * images - 1)[:, : len(names)], judged)
        seconds = time.perf_counter() - started
        print(
            f"Seed {seed}: fitted and generated in {seconds:.0f} s. The guidance itself tells {told:.1%}.", flush=True
        )
        return compare(few, rest, generated, judged, choices, seed, args)

    choices = {way: AUGMENTATIONS.split() for way in WAYS}
    if args.augmentations:
        choices = {way: [name] for way, name in zip(WAYS, args.augmentations, strict=True)}
    if not (args.augmentations and args.seeds):
        choices = {way: [name] for way, (name, _) in run(TUNING_SEED, choices, None).items()}
    if not args.seeds:
        return
    test, chosen = read(args.dataset_name, shape, "test", args.max_images)[0], {w: c[0] for w, c in choices.items()}
    results: dict[int, dict[str, Estimate]] = {}
    for seed in args.seeds:
        results[seed] = {way: score for way, (_, score) in run(seed, choices, test).items()}
        text = f"Accuracy on {len(test.labels):,} real test images, with 95% intervals.\n\n{summary(results, chosen)}"
        (folder / "results.md").write_text(text)
        record = {"arguments": vars(args), "augmentations": chosen, "accuracy": results}
        (folder / "results.json").write_text(json.dumps(record, default=vars, indent=2))
    print(text)


if __name__ == "__main__":
    main()

"""The throughput of `generate_dataset` against the pipeline's own, and its peak memory as the rows grow.

By default the base is an untrained UNet, so small that it hides none of the cost of writing. The pipeline's time is
that of one call for the same images, from the same seeds.
"""

import argparse
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import ClassLabel, Dataset, Features, Image
from measuring import in_fresh_process, light_base, side_by_side
from PIL import Image as Picture

from diffusers_geoguide import fit_linear, generate_dataset, load_pipeline
from diffusers_geoguide.distributed import process_state
from diffusers_geoguide.generating.plan import row_seeds
from diffusers_geoguide.text import markdown_table

SIDE, CLASSES, SEED = 16, 10, 7


def light_pipeline() -> Any:
    pixels = np.random.default_rng(0).integers(256, size=(20 * CLASSES, SIDE, SIDE, 3), dtype=np.uint8)
    columns = {"image": [*map(Picture.fromarray, pixels)], "label": [*range(CLASSES)] * 20}
    data = Dataset.from_dict(columns, Features(image=Image(), label=ClassLabel(num_classes=CLASSES)))
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", "The classes are told apart no better")  # The pictures are noise.
    return fit_linear(light_base(SIDE), data, rank=16, num_background=0, num_trials=0, progress=False)


def write(pipe: Any, rows: int, **options: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        count = rows // len(pipe.class_names)
        generate_dataset(pipe, folder, num_images_per_label=count, seed=SEED, progress=False, **options)


def call(pipe: Any, rows: int) -> None:
    labels = pipe.class_names * (rows // len(pipe.class_names))
    pipe(labels, generator=[torch.Generator().manual_seed(s) for s in row_seeds(SEED, range(len(labels))).tolist()])


def writing(rows: int) -> Callable[[], None]:
    """In one step, since more would take longer and hold no more."""
    return partial(write, light_pipeline(), rows, num_inference_steps=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("throughput", "memory"))
    parser.add_argument("--pretrained_model_name_or_path", help="for throughput, a pipeline in place of the light one")
    parser.add_argument("--rows", type=int, nargs="+", help="by default 1,000, or for memory 10,000 and 100,000")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if args.part == "memory":
        usages = {rows: in_fresh_process(writing, rows) for rows in args.rows or (10_000, 100_000)}
        lines = [(f"{rows:,}", f"{usage.seconds:.0f}", f"{usage.resident:.3f}") for rows, usage in usages.items()]
        print(markdown_table(["rows", "seconds", "peak memory, GB"], lines))
        return
    source = args.pretrained_model_name_or_path
    pipe = (load_pipeline(source) if source else light_pipeline()).to(process_state().device)
    pipe.set_progress_bar_config(disable=True)
    write(pipe, len(pipe.class_names))  # The first call loads libraries.
    times = [
        line
        for rows in args.rows or [1000]
        for line in side_by_side(
            args.rounds, "generate_dataset", partial(write, pipe, rows), {f"{rows:,}": partial(call, pipe, rows)}
        )
    ]
    print(markdown_table(["rows", "the pipeline", "against", "share of the pipeline's throughput"], times))


if __name__ == "__main__":
    main()

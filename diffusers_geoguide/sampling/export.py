"""Write samples or edits to a folder, as single files and as a grid."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from itertools import batched, chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import check_request
from ..models.columns import to_frame
from ..models.shapes import Shape
from ..options import EditOptions
from ..pictures.given import read_given
from .batch import to_uint8
from .generation import BATCHES_IN_A_CALL, generate, image_generator, quiet_copy
from .pictures import compare, make_grid, to_pil

GRID_IMAGES = 400


def _label_text(label: str | Mapping[str, float] | None) -> str:
    return label if isinstance(label, str) else "+".join(label or ())


def _file_name(index: int, label: str | Mapping[str, float] | None, source: str = "") -> str:
    parts = source, _label_text(label)
    return "-".join([f"{index:05d}", *(re.sub(r"[^\w+=-]", "_", part)[:40] for part in parts if part)]) + ".png"


def _unused_suffix(folder: Path) -> str:
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    names = "images{}", "grid{}.png", "samples{}.npy", "samples{}.csv", "settings{}.json"
    return next(s for s in suffixes if not any(os.path.lexists(folder / name.format(s)) for name in names))


def _write_settings(path: Path, pipeline: DiffusionPipeline, settings: dict[str, Any]) -> None:
    kept = {name: value for name, value in settings.items() if name != "progress"}
    path.write_text(json.dumps(kept | {"dtype": pipeline.base.precision}, indent=2), encoding="utf-8")


def _write_values(path: Path, samples: Tensor, labels: Sequence[Any], shape: Shape) -> Path:
    """A table's rows get a last column with the labels that were asked for, if any."""
    values = samples.movedim(1, -1).numpy()
    if not shape.columns:
        np.save(path := path.with_suffix(".npy"), values.astype(shape.bands.dtype) if shape.bands else values)
        return path
    table = to_frame(values, shape.columns)
    if labels[0] is not None:
        name = next(name for name in ("label" + "_" * extra for extra in count()) if name not in table)
        table[name] = [*map(_label_text, labels)]
    table.to_csv(path := path.with_suffix(".csv"), index=False)
    return path


def write_samples(
    pipeline: DiffusionPipeline,
    labels: Sequence[str | Mapping[str, float] | None],
    repeats: int,
    folder: Path,
    **options: Any,
) -> Path:
    """Write `images/` and `grid.png`, or `images-2/` and so on beside earlier ones.

    In place of `images/`, a table goes into `samples.csv`, and vectors or bands into `samples.npy`. `options` are those
    of `generate`, and are kept with the precision in `settings.json`. Returns the values' file, or else the grid.
    """
    check_request("num_images_per_label", repeats, len(labels))
    suffix, shape = _unused_suffix(folder), pipeline.image_shape
    rows = [label for label in labels for _ in range(repeats)]
    shown, result = [], folder / f"grid{suffix}.png"
    for index, image in enumerate(chain.from_iterable(generate(pipeline, rows, **options))):
        if shape.is_picture:
            (folder / f"images{suffix}").mkdir(exist_ok=True)
            to_pil(image).save(folder / f"images{suffix}" / _file_name(index, rows[index]))
        if index < GRID_IMAGES or not shape.is_picture:
            shown.append(image)
    if not shape.is_picture:
        result = _write_values(folder / f"samples{suffix}", torch.stack(shown), rows, shape)
        shown = shown if len(shape) == 1 else shown[:GRID_IMAGES]
    asked = {"class_label": labels, "num_images_per_label": repeats}
    _write_settings(folder / f"settings{suffix}.json", pipeline, asked | options)
    columns = repeats if len(labels) > 1 and 1 < repeats <= 20 else math.ceil(math.sqrt(len(shown)))
    make_grid(torch.stack(shown), columns).save(folder / f"grid{suffix}.png")
    return result


def write_sweep(
    pipeline: DiffusionPipeline,
    labels: Sequence[str | Mapping[str, float] | None],
    repeats: int,
    folder: Path,
    eta: Sequence[float],
    **options: Any,
) -> Path:
    """As `write_samples` at each `eta`. A redraw would change the seed, so by default there is none."""
    from .sweep import ROWS, save_sweep  # Other commands need not wait for Matplotlib.

    if not pipeline.image_shape.is_picture:
        raise ValueError("Only pictures can be shown in a sweep. Give one `eta` at a time.")
    check_request("num_images_per_label", repeats, len(labels) * len(eta))
    suffix, options = _unused_suffix(folder), {"min_confidence": 0} | options
    rows = [label for label in labels for _ in range(repeats)]
    shown = sorted(sorted(range(len(rows)), key=lambda index: index % repeats)[:ROWS])
    columns: dict[float, list[Any]] = {value: [] for value in eta}
    (folder / f"images{suffix}").mkdir()
    for value, column in columns.items():
        for index, image in enumerate(chain.from_iterable(generate(pipeline, rows, eta=value, **options))):
            (picture := to_pil(image)).save(
                folder / f"images{suffix}" / _file_name(index, rows[index], f"eta={value:g}")
            )
            column += [picture] * (index in shown)
    asked = {"class_label": labels, "num_images_per_label": repeats, "eta": eta}
    _write_settings(folder / f"settings{suffix}.json", pipeline, asked | options)
    save_sweep(folder / f"grid{suffix}.png", columns, [rows[index] for index in shown])
    return folder / f"grid{suffix}.png"


def write_edits(
    pipeline: DiffusionPipeline,
    images: Sequence[Path],
    masks: Sequence[Path] | None,
    labels: Sequence[str | Mapping[str, float] | None],
    folder: Path,
    options: EditOptions,
    **call: Any,
) -> Path:
    """As `write_samples`, for each image with each label. The grid has them before, after, and their difference."""
    if not pipeline.image_shape.is_picture:
        raise ValueError("This pipeline draws vectors, rows or arrays of bands, and only pictures can be edited.")
    given, repeats = read_given(images, masks, pipeline.image_shape, options.pixel_range), options.num_images_per_label
    check_request("num_images_per_label", repeats, len(given.pixels) * len(labels))
    rows = [(source, label) for source in range(len(given.pixels)) for label in labels for _ in range(repeats)]
    size, suffix, shown = options.batch_size or pipeline.default_batch_size, _unused_suffix(folder), []
    with tqdm(total=len(rows), desc="Editing", unit="image", disable=not options.progress) as bar:
        for indices in batched(range(len(rows)), size * BATCHES_IN_A_CALL, strict=False):
            sources, wanted = map(list, zip(*(rows[index] for index in indices), strict=True))
            output = quiet_copy(pipeline).edit(
                given.pixels[sources],
                None if wanted[0] is None else wanted,
                mask_image=None if given.masks is None else given.masks[sources],
                generator=[image_generator(options.seed, index) for index in indices],
                output_type="pt",
                max_batch_size=size,
                **call,
            )
            (folder / f"images{suffix}").mkdir(exist_ok=True)
            for index, source, after in zip(indices, sources, to_uint8(output.images).cpu(), strict=True):
                name = _file_name(index, rows[index][1], images[source % len(images)].stem)
                to_pil(after).save(folder / f"images{suffix}" / name)
                if index < GRID_IMAGES // 3:
                    shown.append(torch.stack([given.pixels[source], after]))
            bar.update(len(indices))
    asked = {"class_label": labels, "num_images_per_label": repeats, "seed": options.seed}
    _write_settings(folder / f"settings{suffix}.json", pipeline, asked | call)
    compare(*torch.stack(shown).unbind(1)).save(folder / f"grid{suffix}.png")
    return folder / f"grid{suffix}.png"

"""Samples as pictures: one by one, in grids, and as the preview of a pipeline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from torch import Tensor

from .batch import to_uint8
from .generation import generate

GRID_CELL, COMPARED = 96, 10
PREVIEW_CLASSES, PREVIEW_VECTORS = 10, 500


def to_pil(image: Tensor) -> Image.Image:
    """From uint8, `[channels, height, width]`."""
    return Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy())


def _scatter(vectors: Tensor) -> Image.Image:
    """The first two coordinates, or a histogram if there is only one."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # Images need not wait for this import.
    from matplotlib.figure import Figure

    canvas = FigureCanvasAgg(Figure(figsize=(5, 5), layout="constrained"))
    axes = canvas.figure.subplots()
    if vectors.shape[1] == 1:
        axes.hist(vectors[:, 0], bins=50)
    else:
        axes.scatter(vectors[:, 0], vectors[:, 1], s=4)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def _as_pictures(images: Tensor) -> Tensor:
    """The first three bands as colours, or the first as grey. Each is stretched over its range, but for a hundredth."""
    bands = images[:, : 3 if images.shape[1] >= 3 else 1].double()
    low, high = torch.from_numpy(np.quantile(bands.numpy(), [0.005, 0.995], axis=(0, 2, 3), keepdims=True))
    return to_uint8(((bands - low) / (high - low)).nan_to_num().clamp(0, 1))


def make_grid(images: Tensor, columns: int) -> Image.Image:
    """Images in rows of `columns`, with small ones enlarged so that they can be seen; or a plot of vectors."""
    if images.ndim == 2:
        return _scatter(images)
    images = images if images.dtype == torch.uint8 else _as_pictures(images)
    height, width = images.shape[2:]
    zoom = max(1, GRID_CELL // max(height, width))
    grid = Image.new("RGB", (columns * width, -(-len(images) // columns) * height), "white")
    for index, image in enumerate(images):
        grid.paste(to_pil(image), (index % columns * width, index // columns * height))
    return grid.resize((grid.width * zoom, grid.height * zoom), Image.Resampling.NEAREST)


def compare(before: Tensor, after: Tensor) -> Image.Image:
    """Rows of uint8 images `before`, each with a row of them `after` and a row of their differences below it."""
    columns, difference = min(COMPARED, len(before)), (after.int() - before.int()).abs().byte()
    blank = before.new_full((-len(before) % columns, *before.shape[1:]), 255)
    rows = [torch.cat([part, blank]).unflatten(0, (-1, columns)) for part in (before, after, difference)]
    return make_grid(torch.stack(rows, 1).flatten(0, 2), columns)


def preview_classes(pipeline: DiffusionPipeline, added: Sequence[str] = ()) -> list[str]:
    """The first classes, after making room for those that were `added`."""
    names = pipeline.classes.available
    shown = sorted(names, key=lambda name: name not in added)[:PREVIEW_CLASSES]
    return [name for name in names if name in shown]


def make_preview(pipeline: DiffusionPipeline, seed: int, count: int, added: Sequence[str] = ()) -> Image.Image:
    """A grid of about `count` images. With guidance, its columns are the `preview_classes`."""
    columns: list[Any] = [None] * PREVIEW_CLASSES
    if hasattr(pipeline, "classes"):
        columns = preview_classes(pipeline, added)
    labels = columns * ((PREVIEW_VECTORS if len(pipeline.image_shape) == 1 else count) // len(columns))
    return make_grid(torch.cat(list(generate(pipeline, labels, seed, progress=False))), len(columns))

"""Many images from a pipeline, in batches, each from a seed of its own."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import DiffusionPipeline
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import check_count
from .batch import to_uint8

BATCHES_IN_A_CALL = 4


class Batch(NamedTuple):
    samples: Tensor  # uint8 `[batch, channels, height, width]`; or vectors, rows or bands, in the data's units
    confidence: NDArray | None  # a probability for each, if the pipeline gives one


def derive_seed(seed: int, index: int) -> int:
    """The seed of a run's `index`-th image or batch. Runs with neighbouring seeds share none."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


def image_generator(seed: int, index: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, index))


def quiet_copy(pipeline: DiffusionPipeline) -> DiffusionPipeline:
    """It shares every component and shows no bar. Other threads that call `pipeline` keep theirs."""
    quiet = copy.copy(pipeline)
    quiet.set_progress_bar_config(disable=True)
    return quiet


def generate_batches(
    pipeline: DiffusionPipeline,
    labels: Sequence[Any],
    seed: int,
    batch_size: int | None = None,
    indices: Sequence[int] | None = None,
    progress: bool = True,
    **call_options: Any,
) -> Iterator[Batch]:
    """Yield the samples for `labels`, or for those at `indices`, with their confidence.

    Labels that are all `None` ask for unguided samples. A pipeline with no guidance only counts the labels.
    """
    check_count("seed", seed, low=0)
    batch_size = pipeline.default_batch_size if batch_size is None else batch_size
    check_count("batch_size", batch_size)
    guided, call_options = hasattr(pipeline, "classes"), call_options | {"max_batch_size": batch_size}
    if guided and labels[0] is None and not call_options.get("negative_label"):
        labels, call_options = pipeline.classes.available[:1] * len(labels), call_options | {"eta": 0}
    indices = range(len(labels)) if indices is None else indices
    # The redraws of a few batches together fill a batch better.
    redraws = guided and getattr(pipeline.settings, "min_confidence", 0) > 0
    quiet, size = quiet_copy(pipeline), batch_size * (BATCHES_IN_A_CALL if redraws else 1)
    with tqdm(total=len(indices), desc="Sampling", unit="image", disable=not progress) as bar:
        for start in range(0, len(indices), size):
            batch = indices[start : start + size]
            generators = [image_generator(seed, index) for index in batch]
            wanted = [labels[i] for i in batch] if guided else len(batch)
            output = quiet(wanted, generator=generators, output_type="pt", **call_options)
            samples = to_uint8(output[0]) if pipeline.image_shape.is_picture else output[0]
            yield Batch(samples.cpu(), getattr(output, "confidence", None))
            bar.update(len(batch))


def generate(*arguments: Any, **options: Any) -> Iterator[Tensor]:
    """As `generate_batches`, with the samples alone."""
    return (batch.samples for batch in generate_batches(*arguments, **options))

"""Settle guidance that has numbers, and say how well it reads them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import broadcast

from ..data.labelled import LabelledImages
from ..labels.numbers import Number, to_config
from ..models.manifold_net import LEAST_SPREAD
from ..models.scales import DataScales
from ..pipelines.gegm import GeGMPipeline
from ..sampling.generation import quiet_copy
from .nets import CHECK_LEVEL
from .tuning import STEPS, Tuning, noise_levels, tune

MIN_CONFIDENCE = 0.9  # at most: a reading has its error, however well a sample is drawn
GUESSING = 0.8  # an error, in standard deviations, that is hardly better than always saying the mean


@torch.no_grad()
def _measure_errors(pipeline: GeGMPipeline, real: LabelledImages) -> dict[str, Number]:
    real = replace(real, rows=real.rows.unique())
    assert real.values is not None
    batches = torch.arange(len(real)).split(pipeline.default_batch_size)
    readings = torch.cat([pipeline._outputs(real.samples(rows, pipeline.base.device))[1] for rows in batches])
    errors = (broadcast(readings).cpu() - real.values[real.rows]).square().nanmean(0).sqrt().nan_to_num(1)
    pairs = zip(real.numbers.items(), errors.clamp(min=LEAST_SPREAD).tolist(), strict=True)
    return {name: replace(number, error=error) for (name, number), error in pairs}


def tune_with_numbers(
    pipeline: GeGMPipeline, real: LabelledImages, count: int, generator: torch.Generator, progress: bool
) -> tuple[dict[str, Any], Tuning | None]:
    """The settings, and the tuning of any classes. The numbers' errors go into the config of the subspaces."""
    scales = DataScales.from_subspaces(pipeline.subspaces)
    settings = {"num_inference_steps": STEPS, "is_paced": True, "linear_weight": 1.0, "min_confidence": MIN_CONFIDENCE}
    settings |= {"check_sigma": CHECK_LEVEL * scales.detail} | noise_levels(pipeline, scales, 0)
    numbers = _measure_errors(quiet_copy(pipeline).configure(**settings), real)
    pipeline.subspaces.register_to_config(numbers=to_config(numbers))
    if not len(named := real.subset(real.labels < pipeline.classes.num_classes)):
        return settings, None
    tuning = tune(pipeline, quiet_copy(pipeline), named, count, generator, progress)
    least = min(tuning.settings.get("min_confidence", 0), MIN_CONFIDENCE)
    return settings | tuning.settings | {"min_confidence": least}, tuning


@dataclass(frozen=True)
class NumberVerdict:
    numbers: Mapping[str, Number]

    def lines(self) -> Iterator[str]:
        for name, number in self.numbers.items():
            error = f"{number.error * number.std:.2g}, which is {number.error:.2f} of its standard deviation"
            yield f"{name!r} is read from an image to within about {error}."

    def warnings(self) -> list[str]:
        return [
            f"{name!r} is read hardly better than by guessing. The values may be shuffled, or stand for something that "
            "does not show at this size; or there are too few images. Guidance will have little control over it."
            for name, number in self.numbers.items()
            if number.error > GUESSING
        ]

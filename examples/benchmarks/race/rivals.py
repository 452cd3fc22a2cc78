"""What a user would pick instead, as pipelines. Each also gets our Gaussian start, linear term and solver."""

from collections.abc import Callable
from typing import Any

from search import Values
from steering import Steering
from torch import Tensor

from diffusers_geoguide import Guidance, GuidedPipeline, LinearGuidancePipeline
from diffusers_geoguide.guidance.base import Interval
from diffusers_geoguide.guidance.classifier_free import ClassifierFree
from diffusers_geoguide.guidance.pacing import paced
from diffusers_geoguide.labels.target import Target
from diffusers_geoguide.sampling.planning import plan_from_gaussian

PLAIN = {"reach": 1.0, "check_sigma": None, "min_confidence": 0, "start_spread": 1, "is_paced": True}
SHARED = ("sigma_max", "sigma_min", "linear_weight", "linear_sigma_min")


class Rival(LinearGuidancePipeline):
    """Adds a term that acts between two noise levels."""

    term: Callable[[Target], Guidance]

    def guidance_terms(self, target: Target, gain: float) -> list[Guidance]:
        return [self.term(target), *super().guidance_terms(target, gain)]


def _configured(pipeline: GuidedPipeline, values: Values, steps: int, **others: Any) -> GuidedPipeline:
    pipeline.scheduler = pipeline.scheduler.with_defaults()
    own = {name: values[name] for name in SHARED} | others
    return pipeline.configure(**PLAIN, **own, num_inference_steps=steps)


def _within(pipeline: GuidedPipeline, values: Values, calls: int, doubles: bool) -> GuidedPipeline:
    """With as many steps as fit into `calls`, if each step at which the term acts `doubles`."""
    for steps in range(calls, 0, -1):
        settings, pace = paced(_configured(pipeline, values, steps).settings, steps)
        levels, _ = plan_from_gaussian(
            pipeline.scheduler, pipeline.subspaces, settings, steps, pipeline.device, False, pace
        )
        if steps + doubles * sum(values["low"] <= level.sigma <= values["high"] for level in levels) <= calls:
            break
    return pipeline


def steered(ours: GuidedPipeline, block: str, directions: Tensor, values: Values, calls: int) -> GuidedPipeline:
    """With no `amplification` among the values, a step is one call."""
    rival, module = Rival.from_pipe(ours), ours.unet.get_submodule(block)
    strengths = values["strength"], values.get("amplification", 1)
    rival.term = lambda target: Interval(
        Steering(module, directions, target, *strengths), values["low"], values["high"]
    )
    return _within(rival, values, calls, "amplification" in values)


def fine_tuned(ours: GuidedPipeline, unet: Any, values: Values, calls: int) -> GuidedPipeline:
    """Outside the interval a step is one conditional call."""
    rival = Rival.from_pipe(ours, unet=unet)
    rival._null_class = len(ours.class_names)
    rival.term = lambda target: _Conditional(target, values["strength"], values["low"], values["high"])
    return _within(rival, values, calls, doubles=True)


class _Conditional(ClassifierFree):
    def __init__(self, target: Target, scale: float, low: float, high: float) -> None:
        super().__init__(target, scale)
        self.low, self.high = low, high

    def denoise(self, denoiser: Any, x: Tensor, level: Any) -> Tensor:
        if self.low <= level.sigma <= self.high:
            return super().denoise(denoiser, x, level)
        return denoiser(x, level, class_labels=self.target.columns[0])


def classifier_guided(fitted: GuidedPipeline, values: Values, calls: int) -> GuidedPipeline:
    return _configured(fitted.from_pipe(fitted), values, calls, strength=values["strength"])

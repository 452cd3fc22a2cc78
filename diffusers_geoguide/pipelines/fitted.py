"""What the pipelines that are fitted on labelled images share: class subspaces, the start and the linear term."""

from typing import Any

from ..guidance.base import Guidance, Interval
from ..guidance.linear import LinearContrast
from ..guidance.start import ClassStart
from ..guidance.target import Classes, Target
from ..models.denoiser import sample_shape
from ..models.scales import DataScales
from ..process import Level
from .base import GuidedPipeline
from .planning import plan_from_gaussian


class FittedPipeline(GuidedPipeline):
    def __init__(self, settings: dict[str, Any] | None, format_version: int, **components: Any) -> None:
        fitted, given = tuple(components["subspaces"].config.sample_shape), sample_shape(components["unet"])
        if fitted != given:
            raise ValueError(f"The guidance was fitted on samples of shape {fitted}, and this base makes {given}.")
        super().__init__(settings, format_version, **components)

    @property
    def classes(self) -> Classes:
        config = self.subspaces.config
        return Classes(config.class_names, frozenset(i for i, count in enumerate(config.class_counts) if not count))

    def _scales(self) -> DataScales:
        return DataScales.from_subspaces(self.subspaces)

    def _plan(self, steps: int, unguided: bool) -> tuple[list[Level], list[Guidance]]:
        return plan_from_gaussian(
            self.scheduler, self.subspaces, self.settings, steps, self._execution_device, unguided
        )

    def _terms(self, target: Target, gain: float) -> list[Guidance]:
        contrast = LinearContrast(self.subspaces, target, gain * self.settings.linear_weight)
        return [ClassStart(self.subspaces, target, min(gain, 1.0)), Interval(contrast, self.settings.linear_sigma_min)]

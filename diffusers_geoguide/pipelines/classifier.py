"""The pipeline for classifier guidance."""

from functools import partial
from typing import Any

from diffusers import ModelMixin, SchedulerMixin
from torch import Tensor

from ..formats import FORMAT_VERSION
from ..guidance.base import Guidance
from ..guidance.classifier import ClassifierSettings, ScoreShift, surprise
from ..guidance.confidence import net_outputs
from ..guidance.gradient import net_potential
from ..guidance.linear import linear_terms
from ..labels.target import Target
from ..models.manifold_net import ManifoldNet
from ..models.subspaces import ClassSubspaces
from .editing import EditingPipeline


class ClassifierGuidancePipeline(EditingPipeline):
    """Guides by the gradient of a noise-aware classifier. Made by `fit_classifier`.

    The default method adds GeGM's start and linear term; `"equation_6"` is classifier guidance as published.
    """

    methods = ("with_linear", "equation_6")
    settings_class = ClassifierSettings

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        subspaces: ClassSubspaces,
        classifier: ManifoldNet,
        settings: dict[str, Any] | None = None,
        format_version: int = FORMAT_VERSION,
        vae: ModelMixin | None = None,
    ) -> None:
        super().__init__(
            settings,
            format_version,
            unet=unet,
            vae=vae,
            scheduler=scheduler,
            subspaces=subspaces,
            classifier=classifier,
        )

    def _paper_term(self, target: Target, eta: float, stops: bool = False) -> Guidance:
        return ScoreShift(net_potential(self.classifier, self.base, partial(surprise, target=target)), eta, stops)

    def _logits(self, samples: Tensor) -> Tensor:
        return net_outputs(self.classifier, self.base, samples, self.settings.check_sigma)

    def guidance_terms(self, target: Target, gain: float) -> list[Guidance]:
        shift = self._paper_term(target, gain * self.settings.strength, self.settings.reach is not None)
        return [*linear_terms(self.subspaces, target, gain, self.settings), self._windowed(shift)]

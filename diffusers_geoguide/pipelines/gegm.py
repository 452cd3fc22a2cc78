"""The pipeline for the nonlinear geometric guidance model (GeGM)."""

from typing import Any

from diffusers import ModelMixin, SchedulerMixin
from torch import Tensor

from ..formats import FORMAT_VERSION
from ..guidance.base import Guidance, Interval
from ..guidance.confidence import net_outputs
from ..guidance.gradient import GradientFlow, Potential, UnitNormal, net_potential
from ..guidance.linear import linear_terms
from ..guidance.manifold import GeGMSettings, defining_function
from ..guidance.numbers import ToValue, misfit, nearness
from ..labels.target import Target
from ..models.manifold_net import ManifoldNet
from ..models.subspaces import ClassSubspaces
from .editing import EditingPipeline


class GeGMPipeline(EditingPipeline):
    """Guides linearly at high noise, then along the normal of a learned class manifold. Made by `fit_gegm`."""

    methods = ("unit_normal", "equation_16")
    settings_class = GeGMSettings

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        subspaces: ClassSubspaces,
        manifold_net: ManifoldNet,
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
            manifold_net=manifold_net,
        )

    def _default_method(self) -> str:
        return "equation_16" if self.manifold_net.config.objective == "equation_17" else self.methods[0]

    def _potential(self, target: Target, margin: float) -> Potential:
        net, settings = self.manifold_net, self.settings
        # Whatever is not a concept has only to be clear of it. Further on, all samples would come out alike.
        level = margin * (target.columns[0] < len(self.classes.names))

        def function(outputs: Tensor) -> Tensor:
            return defining_function(net.split(outputs)[0], target, net.config.objective, level, settings.temperature)

        return net_potential(net, self.base, function, settings.kind_temperature)

    def _class_terms(self, target: Target, gain: float) -> list[Guidance]:
        settings, stops = self.settings, self.settings.reach is not None
        # Steps that stop at the level set can go further only if it moves.
        potential = self._potential(target, settings.margin * (max(gain, 1) if stops else 1))
        return [self._windowed(UnitNormal(potential, gain * settings.strength, settings.margin_fade, stops))]

    def _number_term(self, values: Tensor, gain: float, apart: bool) -> Guidance:
        net, settings = self.manifold_net, self.settings

        def function(outputs: Tensor) -> Tensor:
            _, readings, spreads = net.split(outputs)
            return misfit(readings, spreads, values)

        potential = net_potential(net, self.base, function, apart=apart)
        return Interval(
            ToValue(potential, gain * settings.number_weight, min(gain, 1)), (settings.check_sigma or 0) / 2
        )

    def guidance_terms(self, target: Target, gain: float) -> list[Guidance]:
        terms, classes = linear_terms(self.subspaces, target, gain, self.settings), target.without_numbers()
        if target.values is None or target.values.isnan().all():
            return terms + self._class_terms(classes, gain)
        terms += self._class_terms(classes, gain) if (has_classes := bool(classes.weights.any())) else []
        return [*terms, self._number_term(target.values, gain, apart=has_classes)]

    def _paper_term(self, target: Target, eta: float) -> Guidance:
        if target.values is not None and not target.values.isnan().all():
            raise ValueError("equation_16 guides to classes, not to numbers. Leave `method` out.")
        return GradientFlow(self._potential(target.without_numbers(), self.settings.margin), eta)

    def _outputs(self, samples: Tensor) -> tuple[Tensor, ...]:
        net = self.manifold_net
        return net.split(net_outputs(net, self.base, samples, self.settings.check_sigma))

    def _logits(self, samples: Tensor) -> Tensor:
        return self._outputs(samples)[0]

    def _confidence(self, samples: Tensor, target: Target, by_weight: bool = False) -> Tensor:
        if target.values is None:
            return super()._confidence(samples, target, by_weight)
        logits, readings, _ = self._outputs(samples)
        errors = readings.new_tensor([number.error for number in self.classes.numbers.values()])
        return self._sureness(logits, target.without_numbers(), by_weight) * nearness(readings, errors, target.values)

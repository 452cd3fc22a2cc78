"""Fit a manifold-defining net or a noise-aware classifier, and score it on held-out images."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import broadcast
from torch import Tensor, nn

from ..base.frozen import FrozenBase
from ..data.labelled import LabelledImages
from ..models.manifold_net import FeatureManifoldNet, ManifoldNet, StandaloneManifoldNet
from ..models.scales import DataScales
from ..sampling.batch import default_batch_size
from ..training.loop import Preview, train
from ..training.objectives.manifold import equation_17_loss, margin_loss, reading_loss
from ..training.run import TrainingRun, seeded
from .company import company_odds
from .draws import Draws, extract_features
from .efforts import effort_for
from .kinds import count_kinds, find_kinds

HELD_OUT_DRAWS = 300
NOISE_BANDS = 4
MAX_BACKGROUND = 0.03  # the mean probability of the background, on held-out images of the classes
DRAWS_PER_CLASS = 50
# With fewer tapped channels than this, their means say too little, so each quarter of the picture gets its own.
NARROW = 1024

SHARED_DEFAULTS = {"optimizer": "adamw", "train_batch_size": 128, "lr_scheduler": "one_cycle", "adam_beta2": 0.999}
# The noise levels that each is trained on: the lowest over `DataScales.detail`, the highest over `DataScales.noise`.
FEATURE_LEVELS, NUMBER_LEVELS, STANDALONE_LEVELS = (0.1, 1.0), (0.025, 1.5), (0.02, 10.0)
CHECK_LEVEL = 0.05  # over `DataScales.detail`: where kinds are found, and where a finished sample is checked
# How firmly a net that gains classes is held to its earlier outputs.
KEEPING = 0.5

Model = Callable[..., Tensor]  # a net, as the training loop has wrapped it


def standalone_defaults(images: int) -> dict[str, Any]:
    """Long training on few images would only learn them by heart."""
    return {"max_train_steps": min(max(images // 4, 600), 4400), "learning_rate": 6e-3, "weight_decay": 0.1}


@dataclass
class NetFit:
    """One fit: its data, its base and its run. `taps` is empty for a stand-alone net."""

    images: LabelledImages
    base: FrozenBase
    scales: DataScales
    taps: list[str]
    run: TrainingRun[Any]  # with settled `NetOptions`
    preview: Preview
    earlier: ManifoldNet | None = None

    def __post_init__(self) -> None:
        self.accelerator, self.device, self.options = self.run.accelerator, self.run.device, self.run.options
        self.generator = torch.Generator().manual_seed(self.options.seed)  # The same on every process.
        self.schedule, images = self.base.scheduler.schedule, self.images
        self.effort = effort_for(images)
        self.classes = len(images.class_names) - images.has_background
        self.rivals = images.classes.rivals(images.has_background).to(self.device)
        self.values = None if images.values is None else images.values.to(self.device)
        self.odds = company_odds(images).to(self.device) if len(images.attributes) > 1 else None
        low, high = STANDALONE_LEVELS if not self.taps else NUMBER_LEVELS if images.numbers else FEATURE_LEVELS
        self.sigma_range = low * self.scales.detail, high * self.scales.noise
        if self.options.objective == "equation_17":  # Equation 16 guides at all times.
            self.sigma_range = self.schedule.sigmas[0], self.schedule.sigmas[-1]

    def fit(self, held_out: LabelledImages) -> tuple[ManifoldNet, list[dict[str, float]]]:
        """The net, and its accuracy on `held_out` in bands of noise level."""
        with self._seeded():
            net = (self._fit_head if self.taps else self._fit_standalone)(self.images, None)
            if not len(held_out):
                return net, []
            if self.images.has_background and self.options.objective == "margin":
                self._limit_background(net, held_out)
            return net, self._score(net, held_out)

    def tune(self, net: ManifoldNet, known: Tensor) -> ManifoldNet:
        """Go on training `net`, while its outputs for the `known` classes, a mask, stay near what they are."""
        self.earlier, self.known = copy.deepcopy(net).to(self.device).eval(), known.to(self.device)
        with self._seeded():
            return (self._fit_head if self.taps else self._fit_standalone)(self.images, net.to(self.device))

    def _loss(
        self,
        model: Model,
        net: ManifoldNet,
        inputs: Tensor,
        sigmas: Tensor,
        labels: Tensor,
        rows: Tensor,
    ) -> Tensor:
        """`model` runs `net`, and `labels` number its kinds. `rows` are those of the images in their store."""
        extra, kinds = (None,) if self.taps else (), net.config.get("num_kinds", 1)
        logits, *readings = net.split(model(inputs, sigmas, *extra))
        # One of the base's own samples may be of a labelled class too, so naming one earns some credit.
        credit = nn.functional.one_hot(labels, logits.shape[1]).float()
        credit[:, : self.classes * kinds] += (labels >= self.classes * kinds)[:, None] / (2 * self.classes + 1)
        odds = 0 if self.odds is None else self.odds[rows].repeat_interleave(kinds, 1)
        loss = margin_loss(logits + odds, credit, self.rivals[labels // kinds].repeat_interleave(kinds, 1))
        if self.values is not None:
            loss = loss + reading_loss(readings[0], readings[1], self.values[rows])
        if self.earlier is None:
            return loss
        with torch.no_grad():
            before = self.earlier(inputs, sigmas, *extra)
        return loss + KEEPING * ((logits - before).square() * self.known.repeat_interleave(kinds)).mean()

    def _seeded(self) -> AbstractContextManager[None]:
        return seeded(self.options.seed * self.accelerator.num_processes + self.accelerator.process_index, self.device)

    def _plan(self, images: LabelledImages, indices: Tensor, sigma: float | None = None) -> Draws:
        levels = self.sigma_range if sigma is None else (sigma, sigma)
        return Draws.plan(images, indices, self.schedule, levels, self.options.random_flip, self.generator)

    def _features(self, draws: Draws, grid: int) -> Tensor:
        batch_size = default_batch_size(self.images.shape, self.device)
        features = extract_features(
            draws, self.base, self.taps, grid, batch_size, self.accelerator, self.options.progress
        )
        if not features.isfinite().all():
            raise FloatingPointError("The denoiser's activations are not finite. Check its weights and precision.")
        return features

    def _choose_grid(self, draws: Draws) -> int:
        x = self.images.samples(draws.indices[:1], self.device)
        narrow = NARROW * self.effort.tap_share
        return 2 if draws[:1].features(x, self.base, self.taps, 1).shape[1] < narrow else 1

    def _plan_head(self, images: LabelledImages) -> tuple[Draws, Draws, Tensor]:
        """Each chosen image at the check's level; draws of them at the guided levels; and the place of each draw's."""
        count = self.options.num_draws or max(self.effort.draws, DRAWS_PER_CLASS * len(images.class_names))
        chosen, places = images.balanced_indices(count // 2, self.generator).unique(return_inverse=True)
        places = places[torch.arange(count - len(chosen)) % len(places)]
        return self._plan(images, chosen, CHECK_LEVEL * self.scales.detail), self._plan(images, chosen[places]), places

    def _kinds(self, table: Tensor, features: Tensor, sigmas: Tensor, most: int) -> Tensor:
        """The labels in `table`, of the images whose clear draws begin `features`, as the numbers of their kinds."""
        table = table.to(self.device)
        rows, labels = (table >= 0).nonzero()[:, 0], table[table >= 0]
        kinds = find_kinds(features[rows], labels.cpu(), most).to(self.device)
        if self.earlier is not None:  # Its classes have their kinds already.
            with torch.no_grad():
                logits = self.earlier(features[rows], sigmas[rows], None).unflatten(1, (-1, most))
            kinds = torch.where(self.known[labels], logits[torch.arange(len(labels)), labels].argmax(1), kinds)
        return table.masked_scatter(table >= 0, broadcast(labels * most + kinds))

    def _fit_head(self, images: LabelledImages, net: ManifoldNet | None) -> ManifoldNet:
        clear, noisy, places = self._plan_head(images)
        grid = self._choose_grid(clear) if net is None else net.config.grid
        features = torch.cat([self._features(draws, grid) for draws in (clear, noisy)])
        sigmas = torch.cat([clear.sigmas, noisy.sigmas]).to(self.device)
        table = images.all_labels(clear.indices)
        if net is None:
            most = count_kinds(int((table[table >= 0].bincount()[: self.classes]).max()))
            shape = features.shape[1], len(images.class_names)
            own: dict[str, Any] = {"num_kinds": most, "num_numbers": len(images.numbers)}
            own["input_dropout"] = self.effort.input_dropout
            net = FeatureManifoldNet(self.taps, *shape, self.scales.noise, grid, **own).to(self.device)
            net.feature_mean.copy_(features.mean(0))
            net.feature_std.copy_(features.std(0) + 1e-4)
        most, origins = net.config.num_kinds, torch.cat([torch.arange(len(clear)), places])
        table = self._kinds(table, features, sigmas, most)[origins.to(self.device)]
        # A draw teaches every label of its image. The clear and the noisy ones each hold the classes in equal shares.
        rows, labels = (table >= 0).nonzero()[:, 0], table[table >= 0]
        groups = labels // most * 2 + (rows >= len(clear))
        weights, stored = 1 / groups.bincount()[groups], images.rows[clear.indices[origins]].to(self.device)

        def batch_loss(model: Model, stretch: slice) -> Tensor:
            batch = torch.multinomial(weights, stretch.stop - stretch.start, replacement=True)
            drawn = rows[batch]
            return self._loss(model, net, features[drawn], sigmas[drawn], labels[batch], stored[drawn])

        train(net, batch_loss, self.run, self.preview)
        return net

    def _fit_standalone(self, images: LabelledImages, net: ManifoldNet | None) -> ManifoldNet:
        options, processes = self.options, self.accelerator.num_processes
        shape, scales = (list(images.shape), len(images.class_names)), (self.scales.noise, self.scales.std)
        net = net or StandaloneManifoldNet(
            *shape, *scales, objective=options.objective, num_numbers=len(images.numbers)
        ).to(self.device)
        batches = options.max_train_steps * options.gradient_accumulation_steps * processes
        draws = self._plan(images, images.balanced_indices(batches * options.train_batch_size, self.generator))

        def batch_loss(model: Model, stretch: slice) -> Tensor:
            batch = draws[stretch]
            inputs = batch.noisy(self.device), batch.sigmas.to(self.device), batch.labels.to(self.device)
            if options.objective == "equation_17":
                return equation_17_loss(model, *inputs, kappa=options.kappa)
            return self._loss(model, net, *inputs, images.rows[batch.indices].to(self.device))

        train(net, batch_loss, self.run, self.preview)
        return net

    def _read(self, net: ManifoldNet, images: LabelledImages, sigma: float | None = None) -> tuple[Draws, Tensor]:
        draws = self._plan(images, images.balanced_indices(HELD_OUT_DRAWS, self.generator), sigma)
        if self.taps:
            outputs = net(self._features(draws, net.config.grid), draws.sigmas.to(self.device))
        else:
            batches = (draws[rows] for rows in torch.arange(len(draws)).split(self.options.train_batch_size))
            outputs = torch.cat([net(batch.noisy(self.device), batch.sigmas.to(self.device)) for batch in batches])
        return draws, net.split(outputs)[0]

    @torch.no_grad()
    def _limit_background(self, net: ManifoldNet, held_out: LabelledImages) -> None:
        """A net that knows few images by heart takes all others for the background, and would guide to those few."""
        draws, logits = self._read(net, held_out, CHECK_LEVEL * self.scales.detail)
        odds = logits[:, -1] - logits.masked_fill(~self.rivals[draws.labels], -torch.inf)[:, :-1].logsumexp(1)
        shifts = torch.linspace(0, 1, 200, device=self.device) * (odds.max() - math.log(MAX_BACKGROUND)).clamp(min=0)
        shift = shifts[((odds - shifts[:, None]).sigmoid().mean(1) > MAX_BACKGROUND).sum()]
        net.out.bias[-net.config.get("num_kinds", 1) :] -= broadcast(shift)

    @torch.no_grad()
    def _score(self, net: ManifoldNet, images: LabelledImages) -> list[dict[str, float]]:
        draws, outputs = self._read(net, images)
        # Under equation 17 a sample belongs to the class whose `F` is nearest zero.
        scores = -outputs.abs() if self.options.objective == "equation_17" else outputs
        scores = scores.masked_fill(~self.rivals[draws.labels], -torch.inf)
        right = scores[:, : max(self.classes, 2)].argmax(1).cpu() == draws.labels
        bands = draws.sigmas.argsort().split(math.ceil(len(draws) / NOISE_BANDS))
        return [
            {
                "sigma_min": draws.sigmas[band[0]].item(),
                "sigma_max": draws.sigmas[band[-1]].item(),
                "accuracy": right[band].float().mean().item(),
                "draws": len(band),
            }
            for band in bands
        ]

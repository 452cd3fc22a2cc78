"""Choose the gentlest guidance that draws its classes, by trying it. Only held-out images and the base are used."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import broadcast, broadcast_object_list
from torch import Tensor
from tqdm.auto import tqdm

from ..data.labelled import LabelledImages
from ..guidance.manifold import margin
from ..models.scales import DataScales
from ..pipelines.guided import GuidedPipeline
from ..pipelines.linear import LinearGuidancePipeline
from ..sampling.generation import quiet_copy
from .efforts import effort_for
from .held_out import Reading, read_held_out
from .nets import CHECK_LEVEL, FEATURE_LEVELS

# A first draw should be in this much doubt, or half as much as real images are if that is more.
DOUBT, SHARE_OF_REAL = 0.03, 0.5
# Doubt falls about as this power of the scale. Before any trial, a scale of 1 counts as so many that met the goal.
POWER, PRIOR_TRIALS = 2.5, 20
ROUNDS, SCALES = 3, (1 / 3, 2.0)
# The check can be fooled, so guidance goes further, up to `FREE_SCALE`, while the classes keep this much of their
# spread and their means shift by less than this much of it. They lose about `NARROWING` for each unit of scale.
FREE_SCALE, KEPT_SPREAD, MAX_SHIFT, NARROWING = 1.4, 0.97, 0.45, 0.2
# The redraws for each image are this times the doubt of real images, within these bounds. Where classes are easy to
# tell, more would only thin out their edges. No draw is repeated for less than `ACCEPTED_DOUBT`.
REDRAWS_FOR_DOUBT, REDRAWS, ACCEPTED_DOUBT = 1.5, (0.06, 0.3), 0.002
STEPS = 8  # of GeGM
# A base can draw its classes too narrow by itself. A wider start, up to this, widens them by about this power of it.
MAX_START_SPREAD, WIDENING = 1.25, 0.8
LAST_LEVEL = 0.16  # at most, over a value's standard deviation within a class
# Gaussians are too sure of themselves at low noise, so their check tries these levels, over `DataScales.detail`.
GAUSSIAN_LEVELS = (1.0, 0.5, 0.25, 0.12, 0.06)


@dataclass(frozen=True)
class Tuning:
    settings: dict[str, Any]
    real: Reading  # of the held-out images
    drawn: Reading | None  # of the trials that were made at about these settings


def noise_levels(pipeline: GuidedPipeline, scales: DataScales, check_sigma: float) -> dict[str, float]:
    """The last step smooths away what is finer than its level, so that must be low beside a class's own spread."""
    usual, subspaces = pipeline.settings_class.from_scales(scales, ""), pipeline.subspaces
    variances = subspaces.variances()[:-1][torch.tensor(subspaces.config.class_counts) > 0]
    within = math.sqrt(variances.mean().item() / len(subspaces.basis))
    levels = {"sigma_min": min(usual.sigma_min, max(LAST_LEVEL * within, usual.sigma_min / 10)), "reach": 1.0}
    if isinstance(pipeline, LinearGuidancePipeline):  # With no net to take over, it acts as low as Gaussians tell.
        levels |= {"linear_sigma_min": min(usual.linear_sigma_min, check_sigma), "reach": 2.0}
    return levels


def _at_scale(pipeline: GuidedPipeline, real: Reading, scales: DataScales, scale: float) -> dict[str, Any]:
    """A linear weight of 1 is Bayes' rule, and suits a net's company. Alone, the term must make up for the net."""
    if isinstance(pipeline, LinearGuidancePipeline):
        return {"linear_weight": scale / SCALES[0]}
    usual = pipeline.settings_class.from_scales(scales, "")
    if "margin" not in pipeline.setting_names:
        return {"linear_weight": 1.0, "strength": scale * usual.strength}
    # At scale 1, the level set is the one that real images lie about. Beyond that it moves, and the push stays.
    level, gentle = max(float(real.weights @ margin(real.logits, real.target, usual.temperature)), 1.0), min(scale, 1)
    return {
        "num_inference_steps": STEPS,
        "is_paced": True,
        "linear_weight": 1.0,
        "strength": gentle * usual.strength,
        "guided_sigma_min": 0.9 * FEATURE_LEVELS[0] * scales.detail,
        "margin": scale * level,
        "margin_fade": gentle * level / 4.5,
        "kind_temperature": max(scale**2, 2 / 3),
    }


def _distortion(pipeline: GuidedPipeline, samples: Tensor, labels: Tensor) -> tuple[float, float]:
    """The spread within classes and the shift of their means, both over the spread of the labelled images."""
    subspaces = pipeline.subspaces
    offsets = samples.flatten(1).cpu() - subspaces.means.cpu()[labels]
    variances = subspaces.variances().tolist()
    groups = [(offsets[labels == label], variances[label]) for label in labels.unique()]
    real = max(sum((len(rows) - 1) * variance for rows, variance in groups), 1e-30)
    within = sum((rows - rows.mean(0)).square().sum().item() for rows, _ in groups) / real
    total = offsets.square().sum().item() / max(sum(len(rows) * variance for rows, variance in groups), 1e-30)
    return math.sqrt(within), math.sqrt(max(total - within, 0))


def _try(pipeline: GuidedPipeline, labels: Tensor, generator: torch.Generator) -> tuple[Reading, float, float]:
    size = 2 * pipeline.default_batch_size
    names = [pipeline.classes.names[label] for label in labels]
    samples = pipeline(names, generator=generator, output_type="latent", max_batch_size=size, return_dict=False)[0]
    samples = broadcast(samples)
    return Reading.of(pipeline, samples.split(size), labels), *_distortion(pipeline, samples, labels)


def _start_spread(pipeline: GuidedPipeline, spreads: list[float], count: int) -> float:
    """What makes up for the narrowing that is beyond chance in the `spreads` of `count` trials."""
    variances = pipeline.subspaces.spectrum()
    directions = float(variances.sum() ** 2 / variances.square().sum())
    spread = statistics.mean(spreads) + 1 / math.sqrt(2 * count * directions)
    return min(max(1 / max(spread, 0.1), 1) ** (1 / WIDENING), MAX_START_SPREAD)


def _least_confidence(drawn: Tensor, labels: Tensor, real: Tensor, most: int) -> float:
    """The highest that the `REDRAWS` afford, and at least a half if most real images reach that.

    An image of a hard class fails again and again, up to the `most` redraws, so they are counted by class.
    """
    members = torch.nn.functional.one_hot(labels.unique(return_inverse=True)[1]).double()
    failing = (drawn[None] < drawn[:, None]).double() @ members / members.sum(0)  # at each draw's own confidence
    redraws = sum((failing**k for k in range(1, most + 1)), torch.zeros_like(failing)).mean(1)
    afforded = drawn[redraws <= (REDRAWS_FOR_DOUBT * (1 - real.mean())).clamp(*REDRAWS)].max()
    return min(max(float(afforded), min(0.5, float(real.median()))), 1 - ACCEPTED_DOUBT)


def tune(
    pipeline: GuidedPipeline,
    unseen: GuidedPipeline,
    held_out: LabelledImages,
    count: int,
    generator: torch.Generator,
    progress: bool,
) -> Tuning:
    """Settings for `pipeline`, from about `count` trials. `unseen` is the same guidance, fitted without `held_out`."""
    pipeline, scales = quiet_copy(pipeline), DataScales.from_subspaces(pipeline.subspaces)
    levels = GAUSSIAN_LEVELS if isinstance(pipeline, LinearGuidancePipeline) else [CHECK_LEVEL]
    real, settings = read_held_out(unseen, held_out, [level * scales.detail for level in levels])
    settings |= noise_levels(pipeline, scales, settings["check_sigma"])
    temperature = settings["check_temperature"]
    goal = max(DOUBT, SHARE_OF_REAL * (1 - float(real.weights @ real.confidence(temperature))))

    classes = torch.tensor([*map(pipeline.classes.to_id, pipeline.classes.available)])
    if not isinstance(pipeline, LinearGuidancePipeline):  # Only that guides to a number's bands as it does to classes.
        classes = classes[classes < pipeline.classes.num_classes]
    # In pairs, so that a spread shows however many classes there are.
    count += -count % (2 * ROUNDS)
    labels = classes[torch.randperm(len(classes), generator=generator)][torch.arange(count) // 2 % len(classes)]
    scale, doubt, expected = 1.0, float(PRIOR_TRIALS), float(PRIOR_TRIALS)
    trials: list[tuple[float, Reading, float]] = []
    free: list[float] = []
    most, effort = FREE_SCALE, effort_for(held_out)
    for part in tqdm(
        labels.chunk(ROUNDS) if count else (), "Trying strengths", unit="round", disable=not (progress and count)
    ):
        pipeline.configure(**settings, **_at_scale(pipeline, real, scales, scale))
        reading, spread, shift = _try(pipeline, part, generator)
        trials.append((scale, reading, spread))
        if not effort.adapts:
            continue
        doubt += float((1 - reading.confidence(temperature)).sum()) / goal
        expected += len(part) * scale**-POWER
        free.append(scale + (spread - KEPT_SPREAD) / NARROWING)
        most = min(most, scale / 3) if shift > MAX_SHIFT else most
        needed = (doubt / expected) ** (1 / POWER)
        scale = min(max(needed, min(statistics.mean(free), most), SCALES[0]), SCALES[1])
    settings |= _at_scale(pipeline, real, scales, scale)

    drawn = None
    if trials:
        near = [trial for trial in trials if abs(math.log(trial[0] / scale)) < 0.2] or trials[-1:]
        drawn = Reading.joined([reading for _, reading, _ in near])
        told = real.confidence(temperature).clamp(max=effort.most_told)
        if effort.adapts:
            settings["start_spread"] = _start_spread(pipeline, [spread for _, _, spread in near], len(drawn.labels))
        most_redraws = pipeline.settings.max_redraws
        settings["min_confidence"] = _least_confidence(drawn.confidence(temperature), drawn.labels, told, most_redraws)
    return Tuning(broadcast_object_list([settings])[0], real, drawn)


def assess(pipeline: GuidedPipeline, real: LabelledImages, labels: Tensor, generator: torch.Generator) -> Tuning:
    """How the classes of `real` are told and those of `labels` drawn, with the guidance as it is.

    More rivals leave every draw less sure, so the least confidence is lowered if it would cost too many redraws.
    """
    settings, pipeline = pipeline.settings, quiet_copy(pipeline).configure(min_confidence=0)
    told, temperature = read_held_out(pipeline, real, [settings.check_sigma])[0], settings.check_temperature
    drawn = _try(pipeline, labels, generator)[0]
    least = _least_confidence(drawn.confidence(temperature), labels, told.confidence(temperature), settings.max_redraws)
    (least,) = broadcast_object_list([min(least, settings.min_confidence)])
    return Tuning({"check_temperature": temperature, "min_confidence": least}, told, drawn)

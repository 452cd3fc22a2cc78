"""Add classes to fitted guidance, with none of the images that it was fitted on."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import broadcast

from ..base.frozen import FrozenBase
from ..checks import check_count
from ..data.labelled import LabelledImages
from ..data.labels import respell
from ..data.loading import load_concept, load_labelled_images
from ..data.samples import Samples
from ..data.sources import Source, source_name
from ..gaussians.privacy import check_added
from ..gaussians.subspaces import class_limit, extend_subspaces
from ..hub.bases import Base, load_base
from ..models.manifold_net import ManifoldNet
from ..models.scales import DataScales
from ..options import LoopOptions, NetOptions, own_fields
from ..pipelines.guided import GuidedPipeline
from ..pipelines.loading import own_pipeline
from ..schedulers.ou import OUFlowScheduler
from ..signatures import takes
from ..training.recipes import model_arguments
from .fit import CHECKED, announce, check_before_work, export, preview, start_run
from .latents import as_data, for_denoiser
from .nets import NetFit
from .own_samples import affordable
from .tuning import assess
from .verdict import Verdict

SETTLED = ["rank", "net", "objective", "kappa", "taps", "num_background", "num_trials"]
# The old net is only tuned, at a rate and a decay that leave what it knows in place.
TUNING_DEFAULTS = {"max_train_steps": 400, "learning_rate": 1e-3, "weight_decay": 0.1}
TRIALS, TRIED = 8, 5  # for the verdict: draws of each class, and how many new classes and old ones at most


def _read_new(source: Source, old: GuidedPipeline, options: NetOptions) -> LabelledImages:
    """With the ids of the grown pipeline: a new name comes last, and one that had no images keeps its place."""
    classes, prefix = old.classes, ""
    options.refuse_several_labels("classes are added to one attribute at a time")
    if classes.attributes:
        if (options.label_column or [""])[0] not in classes.attributes:
            raise ValueError(f"Set `label_column` to the attribute to add to, one of {list(classes.attributes)}.")
        prefix = f"{(options.label_column or [''])[0]}="
    if options.concept is None:
        images = load_labelled_images(
            source, old.image_shape, options, max_images=options.max_images, seed=options.seed, min_classes=1
        )
    else:
        images = load_concept(source, old.image_shape, options, options.concept, options.max_images)
    present, labels = images.labels.unique(return_inverse=True)
    added = respell([prefix + images.class_names[label] for label in present], classes.names)
    if known := [name for name in added if name in classes.available]:
        raise ValueError(f"The guidance has {known} already. Give only new classes, or fit anew on all of them.")
    names = list(dict.fromkeys([*classes.names, *added]))
    config = old.subspaces.config
    check_count("the number of classes", len(names), high=class_limit(config.sample_shape, config.rank))
    ids = torch.tensor([names.index(name) for name in added])
    return replace(images, labels=ids[labels], class_names=names, attributes=list(classes.attributes))


def _with_replay(
    images: LabelledImages, old: GuidedPipeline, base: FrozenBase, options: NetOptions, generator: torch.Generator
) -> LabelledImages:
    """The old pipeline's own samples stand in for its classes, and its unguided ones for a background."""
    count = options.num_replay or affordable(images.shape, 30, 200)
    names = old.classes.available * count
    labels = torch.tensor([old.class_names.index(name) for name in names])

    pipeline = old.from_pipe(old, unet=base.unet)
    pipeline.set_progress_bar_config(disable=not options.progress)

    def replay(wanted: list[str], eta: float) -> Samples:
        return as_data(broadcast(pipeline(wanted, eta, generator=generator, output_type="latent")[0]), base)

    images = images.joined(replay(names, 1.0), labels)
    if not old.subspaces.config.fitted_on["num_background"]:
        return images
    return images.with_background(replay(names[:1] * 4 * count, 0.0))


def _grown(net: ManifoldNet, before: int, after: int) -> ManifoldNet:
    """A copy with outputs for the new classes, which start as the mean of the old. A background stays last."""
    weights, count = dict(net.state_dict()), net.config.num_classes
    for name in "out.weight", "out.bias":
        rows = weights[name].unflatten(0, (count, -1))
        added = rows.mean(0).expand(after - before, *rows.shape[1:])
        weights[name] = torch.cat([rows[:before], added, rows[before:]]).flatten(0, 1)
    grown = type(net)(**model_arguments(net) | {"num_classes": count + after - before})
    grown.load_state_dict(weights)
    return grown


@dataclass(frozen=True)
class _Call(NetOptions):
    pipeline: Base
    dataset: Source


@takes(_Call, without=SETTLED)
@torch.inference_mode(False)
def add_classes(pipeline: Base, dataset: Source, **options: Any) -> GuidedPipeline:
    """Return a new pipeline with the classes of `dataset` as well. The old classes keep their ids and their Gaussians.

    >>> grown = add_classes("my-folder", "new-photos")

    Args:
        pipeline: What a fit made, or its Hub id or folder. It is not changed.
        dataset: Labelled images of the new classes alone. One class is enough, or with `concept` no labels.
    """
    run = start_run(NetOptions(**options), pipeline)
    chosen = run.options
    chosen.refuse(SETTLED, "the first fit settled it")
    old = own_pipeline(pipeline, **chosen.loading)
    if not isinstance(old, GuidedPipeline) or not old.is_fitted or not old.subspaces.config.fitted_on:
        raise ValueError("This pipeline has no fitted classes to add to. Fit some with `geoguide fit`.")
    if old.classes.numbers:
        raise ValueError("Classes cannot be added to a fit that has numbers. Fit anew on all the images.")
    nets = {name: part for name, part in old.components.items() if isinstance(part, ManifoldNet)}
    if not nets:
        chosen.refuse(["num_replay", *own_fields(LoopOptions), *own_fields(NetOptions)], "linear guidance has no net")
    if any(net.config.objective != "margin" for net in nets.values()):
        raise ValueError("Classes cannot be added to a net that was trained on equation 17. Fit anew on all of them.")
    base, generator = load_base(old.to(run.device)), torch.Generator().manual_seed(chosen.seed)
    images = _read_new(dataset, old, chosen)
    images = check_before_work(run, images, base, "add_classes", TUNING_DEFAULTS if nets else None)
    images, base = for_denoiser(images, base, generator, chosen.progress), base.quickened(chosen.dtype)
    check_added(old.subspaces, images)

    subspaces, record = extend_subspaces(old.subspaces, images, run.device), old.subspaces.config.fitted_on
    # The old net's figures no longer hold, and generated images cannot give new ones.
    data = record["data"] if record["data"] == source_name(dataset) else None
    subspaces.register_to_config(fitted_on=record | {"data": data, "held_out": [], "told": {}, "drawn": {}})
    scheduler = old.scheduler
    if isinstance(scheduler, OUFlowScheduler):
        scheduler = scheduler.from_config(scheduler.config, calibration=None)

    def assemble(*tuned: torch.nn.Module) -> GuidedPipeline:
        return old.from_pipe(old, scheduler=scheduler, subspaces=subspaces, **dict(zip(nets, tuned, strict=True)))

    training, held_out = images.hold_out(generator)

    def tune(net: ManifoldNet) -> ManifoldNet:
        replayed, scales = (
            _with_replay(training, old, base, chosen, generator),
            DataScales.from_subspaces(old.subspaces),
        )
        taps, known = net.config.get("taps", []), torch.ones(len(replayed.class_names), dtype=torch.bool)
        known[images.labels] = False
        fit = NetFit(replayed, base, scales, taps, run, lambda net: preview(assemble(net), run))
        return fit.tune(_grown(net, len(old.class_names), len(images.class_names)), known)

    added = [images.class_names[label] for label in images.labels.unique()]
    grown, verdict = assemble(*map(tune, nets.values())), None
    if grown.settings.check_sigma is not None:
        real = held_out if len(held_out) else training
        real = real.subset(real.balanced_indices(affordable(real.shape, *CHECKED), generator).unique())
        trials = torch.tensor([*map(grown.class_names.index, [*added[:TRIED], *old.classes.available[:TRIED]])])
        tuning = assess(grown.from_pipe(grown, unet=base.unet), real, trials.repeat(TRIALS), generator)
        grown.configure(min_confidence=tuning.settings["min_confidence"])
        # The Gaussians were fitted on every image, so only a net has some that it has not seen.
        verdict = Verdict(grown.classes, tuning, is_held_out=bool(nets and len(held_out)), is_linear=not nets)
        subspaces.register_to_config(fitted_on=subspaces.config.fitted_on | verdict.figures())
    export(grown, run, added)
    if verdict:
        announce(verdict, run)
    return grown

"""Fit guidance for a base on labelled images. Python, `geoguide fit` and `accelerate launch` all come here."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from ..base.frozen import FrozenBase
from ..base.identity import describe_base, weights_digest
from ..base.taps import SAMPLE
from ..data.labelled import LabelledImages
from ..data.loading import load_concept, load_labelled_images
from ..data.sources import Source, source_name
from ..gaussians.privacy import without_exposed
from ..gaussians.subspaces import class_limit, fit_subspaces
from ..hub.bases import Base, load_base
from ..hub.layout import FIT_RECORD, PIPELINE_STUB
from ..hub.save import save_pipeline
from ..models.manifold_net import ManifoldNet
from ..models.scales import DataScales
from ..options import FitOptions, NetOptions
from ..pipelines.classifier import ClassifierGuidancePipeline
from ..pipelines.gegm import GeGMPipeline
from ..pipelines.guided import GuidedPipeline
from ..pipelines.linear import LinearGuidancePipeline
from ..sampling.pictures import make_preview, preview_classes
from ..signatures import takes
from ..training.run import TrainingRun
from .efforts import effort_for
from .latents import for_denoiser
from .nets import SHARED_DEFAULTS, NetFit, standalone_defaults
from .numbers import NumberVerdict, tune_with_numbers
from .own_samples import affordable, draw_from_base
from .tuning import tune
from .verdict import Verdict

PREVIEW_IMAGES = 10
FIT_FIGURES = "seed", "dtype", "num_background", "held_out", "told", "drawn"
# The least and the most, by their size: of the base's own samples, of guided trials, and of held-out images to check.
BACKGROUND, TRIALS, CHECKED = (200, 2000), (90, 600), (400, 2000)


@dataclass(frozen=True)
class _LinearCall(FitOptions):
    base: Base
    dataset: Source


@dataclass(frozen=True)
class _NetCall(NetOptions):
    base: Base
    dataset: Source


@takes(_LinearCall, without=["num_replay"])
def fit_linear(base: Base, dataset: Source, **options: Any) -> LinearGuidancePipeline:
    """Return a pipeline that guides with a Gaussian for each class. It trains no network, so it is the quickest fit.

    >>> pipe = fit_linear("google/ddpm-cifar10-32", "uoft-cs/cifar10")  # both as in `fit_gegm`
    """
    return _fit(LinearGuidancePipeline, base, dataset, FitOptions(**options))


@takes(_NetCall, without=["num_replay"])
def fit_gegm(base: Base, dataset: Source, **options: Any) -> GeGMPipeline:
    """Return a pipeline with class control by GeGM, the geometric guidance model.

    It fits a Gaussian for each class, and trains a small network whose gradient points towards each class.

    >>> pipe = fit_gegm("google/ddpm-cifar10-32", "uoft-cs/cifar10", output_dir="my-folder")

    Args:
        base: An unconditional diffusion pipeline, or its Hub id or folder. Its weights are not changed.
        dataset: Labelled images: a Hub id, a folder or a `datasets.Dataset`. A label is a class, or a measurement.
            With `concept`, they are all pictures of that.
    """
    return _fit(GeGMPipeline, base, dataset, NetOptions(**options))


@takes(_NetCall, without=["num_replay", "objective", "kappa"], net="standalone")
def fit_classifier(base: Base, dataset: Source, **options: Any) -> ClassifierGuidancePipeline:
    """Return a pipeline that guides with class Gaussians and the gradient of a classifier of noisy images.

    >>> pipe = fit_classifier("google/ddpm-cifar10-32", "uoft-cs/cifar10")  # both as in `fit_gegm`
    """
    net_options = NetOptions(**options)
    if net_options.objective != "margin":
        raise ValueError(f"A classifier cannot be trained on {net_options.objective}; that objective is GeGM's.")
    return _fit(ClassifierGuidancePipeline, base, dataset, net_options)


def _choose_taps(base: FrozenBase, options: NetOptions) -> list[str]:
    """The taps to read, or none for a stand-alone net."""
    if options.net == "standalone" or options.objective == "equation_17":
        if options.taps or options.num_draws:
            raise ValueError("`taps` and `num_draws` apply to net='features', and this net is stand-alone.")
        return []
    taps = list(dict.fromkeys(options.taps or base.default_taps()))
    if unknown := set(taps) - dict(base.unet.named_modules()).keys() - {SAMPLE}:
        raise ValueError(f"The denoiser has no block {sorted(unknown)}. Its default taps are {base.default_taps()}.")
    if options.net == "features" and not taps:
        raise ValueError(
            f"Found no blocks to tap in {type(base.unet).__name__}. Name them in `taps`, or use 'standalone'."
        )
    return taps


def _suited(taps: list[str], base: FrozenBase, images: LabelledImages) -> list[str]:
    """Early blocks know plain quantities best."""
    if images.numbers:
        return list(dict.fromkeys([SAMPLE, *base.early_taps(), *taps]))
    return effort_for(images).taps(taps)


def _read(dataset: Source, base: FrozenBase, options: FitOptions, takes_numbers: bool) -> LabelledImages:
    limit, shape, count = class_limit(base.shape, options.rank), base.image_shape, options.max_images
    if options.concept is not None:
        options.refuse(["label_column"], "a concept has no labels")
        return load_concept(dataset, shape, options, options.concept, count)
    return load_labelled_images(
        dataset, shape, options, max_images=count, seed=options.seed, max_classes=limit, takes_numbers=takes_numbers
    )


def start_run(options: FitOptions, base: Base) -> TrainingRun[Any]:
    return TrainingRun(options, base, [FIT_RECORD] if options.guidance_only else [FIT_RECORD, PIPELINE_STUB])


def check_before_work(
    run: TrainingRun[Any], images: LabelledImages, base: FrozenBase, kind: str, defaults: dict[str, Any] | None
) -> LabelledImages:
    """The last checks, which return the images that pass. `defaults` are the loop's, if a net is trained."""
    run.say(images.describe())
    kept = without_exposed(images)
    if len(kept) < len(images):
        run.say(
            f"Left out {len(images) - len(kept)} labels of repeated images, or of images with a rare combination of "
            "labels, which the class means would give back."
        )
    if defaults is not None:
        if len(images.shape) == 1 or base.vae is not None:
            run.options.refuse(["random_flip"], "vectors and latents have no mirror image")
        run.settle(SHARED_DEFAULTS | defaults, data=images.digest(), base=weights_digest(base.unet), guidance=kind)
    return kept


def preview(pipeline: GuidedPipeline, run: TrainingRun[Any], added: Sequence[str] = ()) -> Image.Image:
    return make_preview(pipeline, run.options.seed, PREVIEW_IMAGES, added)


def export[Fitted: GuidedPipeline](pipeline: Fitted, run: TrainingRun[Any], added: Sequence[str] = ()) -> Fitted:
    if run.folder is not None:
        config = pipeline.subspaces.config
        record = {name: config[name] for name in ("class_names", "class_counts")}
        record |= {name: config.fitted_on[name] for name in FIT_FIGURES if name in config.fitted_on} | run.cost()
        save_pipeline(pipeline, run.folder, guidance_only=run.options.guidance_only, records={FIT_RECORD: record})
        if len(pipeline.image_shape) > 1:  # That of vectors is a plot.
            run.say(f"The preview's columns are {', '.join(map(repr, preview_classes(pipeline, added)))}.")
        run.publish(pipeline, lambda: preview(pipeline, run, added))
    run.accelerator.wait_for_everyone()
    return pipeline


def announce(verdict: Verdict | NumberVerdict, run: TrainingRun[Any]) -> None:
    if run.is_main:
        for line in verdict.lines():
            run.say(line)
        for warning in verdict.warnings():
            warnings.warn(
                warning, skip_file_prefixes=(str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
            )


def _tune(
    pipeline: GuidedPipeline,
    training: LabelledImages,
    held_out: LabelledImages,
    run: TrainingRun[Any],
    generator: torch.Generator,
) -> tuple[dict[str, Any], Verdict | None]:
    """Settings by method, for the pipeline and for the linear guidance that any fit holds, and the former's verdict."""
    options, is_held_out = run.options, bool(len(held_out))
    usual = int(affordable(training.shape, *TRIALS) * effort_for(training).trials)
    count = usual if options.num_trials is None else options.num_trials
    real = held_out if is_held_out else training.subset(training.labels < len(pipeline.classes.names))
    real = real.subset(real.balanced_indices(affordable(real.shape, *CHECKED), generator).unique())
    unseen = fit_subspaces(training, options.rank, run.device, generator) if is_held_out else pipeline.subspaces
    linear = LinearGuidancePipeline.from_pipe(pipeline)
    is_linear, common = type(pipeline) is LinearGuidancePipeline, (generator, options.progress)
    plain = tune(linear, linear.from_pipe(linear, subspaces=unseen), real, count // (1 if is_linear else 3), *common)
    tuned, own = {linear.methods[0]: plain.settings}, plain if is_linear else None
    if isinstance(pipeline, GeGMPipeline) and real.numbers:
        tuned[pipeline.methods[0]], own = tune_with_numbers(pipeline, real, count, *common)
    elif not is_linear and pipeline.settings.method == pipeline.methods[0]:
        own = tune(pipeline, pipeline, real, count, *common)
        tuned[pipeline.methods[0]] = own.settings
    return tuned, Verdict(pipeline.classes, own, is_held_out, is_linear) if own else None


@torch.inference_mode(False)
def _fit[Fitted: GuidedPipeline](
    kind: Callable[..., Fitted], source: Base, dataset: Source, options: FitOptions
) -> Fitted:
    options.refuse(["num_replay"], "no classes are being added")
    run = start_run(options, source)
    base = load_base(source, **options.loading)
    base.scheduler.register_to_config(calibration=None)  # It was fitted for another Gaussian start.
    taps = _choose_taps(base, options) if isinstance(options, NetOptions) else []
    images = _read(dataset, base, run.options, takes_numbers=kind is GeGMPipeline and run.options.objective == "margin")
    if taps and not run.options.taps:
        taps = _suited(taps, base, images)
    record: dict[str, Any] = {
        "base": describe_base(base, options.variant),
        "data": source_name(dataset),
    }
    defaults = None
    if isinstance(options, NetOptions):
        defaults = effort_for(images).head_defaults if taps else standalone_defaults(len(images))
    images = check_before_work(run, images, base, kind.__name__, defaults)

    generator = torch.Generator().manual_seed(options.seed)
    base = base.to(run.device)
    images = for_denoiser(images, base, generator, run.options.progress)
    quick = base.quickened(options.dtype)
    record |= {"seed": options.seed, "dtype": quick.precision}
    usual = int(affordable(images.shape, *BACKGROUND) * effort_for(images).background)
    count = usual if options.num_background is None else options.num_background
    record["num_background"] = count
    training, held_out = images.hold_out(generator)
    if count:  # It stands for whatever else the base draws, which guidance must know to steer away from.
        background = draw_from_base(quick, count, generator, run.options.progress)
        images, training = images.with_background(background), training.with_background(background)
    subspaces = fit_subspaces(images, options.rank, run.device, generator)

    def assemble(base: FrozenBase, *nets: torch.nn.Module) -> Fitted:
        return kind(base.unet, base.scheduler, subspaces, *nets, vae=base.vae)

    nets: list[ManifoldNet] = []
    record["held_out"] = []
    if defaults is not None:
        scales = DataScales.from_subspaces(subspaces)
        fit = NetFit(training, quick, scales, taps, run, lambda net: preview(assemble(quick, net), run))
        net, record["held_out"] = fit.fit(held_out)
        nets.append(net)
    record["tuned"], verdict = _tune(assemble(quick, *nets), training, held_out, run, generator)
    subspaces.register_to_config(fitted_on=record | (verdict.figures() if verdict else {}))
    pipeline = export(assemble(base, *nets), run)
    if verdict:
        announce(verdict, run)
    if images.numbers:
        announce(NumberVerdict(pipeline.classes.numbers), run)
    return pipeline

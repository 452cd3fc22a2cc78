"""Fit guidance for a base on labelled images. Python, `geoguide fit` and `accelerate launch` all come here."""

import json
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from PIL import Image

from ..data.labelled import load_labelled_images
from ..data.sources import Source
from ..models.denoiser import data_units, sample_shape, weights_digest
from ..models.manifold_net import ManifoldNet
from ..models.scales import DataScales
from ..models.taps import find_taps
from ..options import FitOptions, NetOptions
from ..pipelines.classifier import ClassifierGuidancePipeline
from ..pipelines.fitted import FittedPipeline
from ..pipelines.gegm import GeGMPipeline
from ..pipelines.linear import LinearGuidancePipeline
from ..pipelines.loading import Base, load_base
from ..pipelines.pictures import PREVIEW_CLASSES, make_preview
from .background import find_background
from .nets import NetFit, net_defaults
from .run import Run
from .subspaces import fit_subspaces

Pipeline = TypeVar("Pipeline", bound=FittedPipeline)

PREVIEW_IMAGES = 10


def fit_linear(base: Base, dataset: Source, **options: Any) -> LinearGuidancePipeline:
    """Fit linear guidance, in closed form.

    Args:
        base: An unconditional pipeline, or its Hub id or folder.
        dataset: Labelled images: a Hub id, a folder or a `datasets.Dataset`.
        options: The fields of `FitOptions`. With `output_dir`, the pipeline is saved there with a preview.
    """
    return _fit(LinearGuidancePipeline, base, dataset, FitOptions(**options))


def fit_gegm(base: Base, dataset: Source, **options: Any) -> GeGMPipeline:
    """Fit class subspaces and a manifold-defining net. As `fit_linear`, with the fields of `NetOptions`."""
    return _fit(GeGMPipeline, base, dataset, NetOptions(**options))


def fit_classifier(base: Base, dataset: Source, **options: Any) -> ClassifierGuidancePipeline:
    """Fit class subspaces and a noise-aware classifier, by default a stand-alone one. Otherwise as `fit_gegm`."""
    net_options = NetOptions(**{"net": "standalone", **options})
    if net_options.objective != "margin":
        raise ValueError(f"A classifier cannot be trained on {net_options.objective}; that objective is GeGM's.")
    return _fit(ClassifierGuidancePipeline, base, dataset, net_options)


def _choose_taps(unet: torch.nn.Module, options: NetOptions) -> list[str]:
    """The taps to read, or none for a stand-alone net."""
    if options.net == "standalone" or options.objective == "equation_17":
        if options.taps or options.num_draws:
            raise ValueError("`taps` and `num_draws` apply to net='features', and this net is stand-alone.")
        return []
    taps = list(dict.fromkeys(options.taps or find_taps(unet)))
    if unknown := set(taps) - dict(unet.named_modules()).keys():
        raise ValueError(f"The denoiser has no block {sorted(unknown)}. Its default taps are {find_taps(unet)}.")
    if options.net == "features" and not taps:
        raise ValueError(f"Found no blocks to tap in {type(unet).__name__}. Name them in `taps`, or use 'standalone'.")
    return taps


@torch.inference_mode(False)
def _fit(kind: Callable[..., Pipeline], base: Base, dataset: Source, options: FitOptions) -> Pipeline:
    started = time.perf_counter()
    run: Run[Any] = Run(options, base)
    unet, scheduler = load_base(base)
    scheduler.register_to_config(calibration=None)  # It was fitted for another Gaussian start.
    taps = _choose_taps(unet, options) if isinstance(options, NetOptions) else []
    images = load_labelled_images(
        dataset, sample_shape(unet), run.options, max_images=options.max_images, seed=options.seed
    ).in_units(*data_units(unet))
    run.say(images.describe())
    if isinstance(options, NetOptions):
        if len(images.shape) == 1:
            options.refuse(["random_flip"], "the data are vectors")
        run.settle(net_defaults(taps), data=images.digest(), base=weights_digest(unet), guidance=kind.__name__)
    generator = torch.Generator().manual_seed(options.seed)
    subspaces = fit_subspaces(images, options.rank, run.device, generator)
    report: dict[str, Any] = {"class_names": images.class_names, "class_counts": images.class_counts.tolist()}
    background = find_background(images, subspaces, unet.to(run.device), scheduler, run, generator)
    if background is not None:
        images = images.with_background(background)
        subspaces = fit_subspaces(images, options.rank, run.device, generator)

    def preview(*nets: torch.nn.Module) -> Image.Image:
        return make_preview(kind(unet, scheduler, subspaces, *nets), options.seed, PREVIEW_IMAGES)

    nets: list[ManifoldNet] = []
    bands: list[dict[str, float]] = []
    if isinstance(options, NetOptions):
        scales = DataScales.from_subspaces(subspaces)
        net, bands = NetFit(images, unet, scheduler.schedule, scales, taps, run, preview).fit()
        nets.append(net)
        run.say("Held-out accuracy by noise level:" if bands else "No class has enough images to hold some out.")
        for band in bands:
            run.say("  sigma {sigma_min:6.2f} to {sigma_max:6.2f}: {accuracy:4.0%} of {draws} draws".format(**band))
    pipeline = kind(unet, scheduler, subspaces, *nets)

    if run.folder is not None:
        run.discard_earlier(export=True)
        pipeline.save_pretrained(run.folder)
        report |= {"num_background": len(background or ()), "held_out": bands}
        cost = {"seconds": round(time.perf_counter() - started, 1), "device": run.device.type}
        (run.folder / "fit.json").write_text(json.dumps(report | cost, indent=2) + "\n")
        preview(*nets).save(run.folder / "preview.png")
        names = ", ".join(map(repr, pipeline.classes.available[:PREVIEW_CLASSES]))
        run.say(f"Saved to {run.folder}. preview.png shows {names}.")
    run.accelerator.wait_for_everyone()
    return pipeline

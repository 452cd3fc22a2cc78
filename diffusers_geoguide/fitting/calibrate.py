"""Calibrate sampling for a few step counts. Python and `geoguide calibrate` both come here."""

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..base.frozen import FrozenBase
from ..base.identity import describe_base
from ..checks import check_count
from ..data.samples import load_samples, open_samples
from ..data.sources import Source, source_name
from ..gaussians.privacy import with_copies_joined
from ..gaussians.subspaces import fit_gaussian
from ..hub.bases import Base, load_base
from ..hub.layout import PIPELINE_STUB
from ..models.scales import DataScales
from ..models.subspaces import MIN_CLASS_IMAGES, ClassSubspaces
from ..options import CalibrationOptions, DataOptions, FitOptions, own_fields
from ..pipelines.common import Pipeline
from ..pipelines.guided import GuidedPipeline
from ..pipelines.loading import own_pipeline
from ..pipelines.unguided import UnguidedPipeline
from ..process import Level
from ..sampling.batch import default_batch_size
from ..sampling.pictures import make_preview
from ..sampling.planning import plan_levels
from ..schedulers.ou import OUFlowScheduler
from ..signatures import takes
from ..training.run import TrainingRun
from .fine_paths import FinePaths
from .guided_steps import GuidedSteps
from .latents import for_denoiser
from .own_samples import affordable, draw_from_base

# The fine paths: their steps, their first level over `DataScales.noise`, and their last over `DataScales.std`.
FINE_STEPS, FINE_TOP, FINE_BOTTOM = 32, 4.0, 0.024
# The default contrast is this over the number of steps, so that it fades as they get fine.
CONTRAST = 1.5
GUIDED_PATHS = 80, 400
PREVIEW_IMAGES = 10


def _gaussian(
    base: FrozenBase, dataset: Source | None, run: TrainingRun[CalibrationOptions], generator: torch.Generator
) -> ClassSubspaces:
    options = run.options
    if dataset is None:
        data = draw_from_base(base, affordable(base.shape, 500, 4000), generator, options.progress)
    else:
        limit = FitOptions.max_images
        images = load_samples(*open_samples(dataset, options, limit), base.image_shape, limit, options)
        run.say(images.describe())
        check_count("the number of different images", len(with_copies_joined(images).rows.unique()), MIN_CLASS_IMAGES)
        data = for_denoiser(images, base, generator, options.progress)
    gaussian = fit_gaussian(data, FitOptions.rank, base.device, generator)
    name = None if dataset is None else source_name(dataset)
    gaussian.register_to_config(fitted_on={"base": describe_base(base, options.variant), "data": name})
    return gaussian


def _guided(
    pipeline: GuidedPipeline, options: CalibrationOptions, counts: list[int], generator: torch.Generator
) -> dict[str, dict[str, float]]:
    """From its own number of steps up, a fit has tuned the pipeline already."""
    shape, counts = pipeline.base.shape, [n for n in counts if n < pipeline.settings.num_inference_steps]
    if not counts:
        return {}
    noise = torch.randn(options.num_paths or affordable(shape, *GUIDED_PATHS), *shape, generator=generator)
    with tqdm(desc="Calibrating guidance", unit="try", disable=not options.progress) as bar:
        steps = GuidedSteps(pipeline, noise, bar.update)
        return {str(count): factors for count in counts if (factors := steps.fit(count)) is not None}


@dataclass(frozen=True)
class _Call(CalibrationOptions):
    base: Base
    dataset: Source | None = None


@takes(_Call, without=["label_column", "label_type"])
@torch.inference_mode(False)
@torch.no_grad()
def calibrate(base: Base, dataset: Source | None = None, **options: Any) -> Pipeline:
    """Return a pipeline that is tuned so that a few steps, unguided and with any guidance, end where many would.

    >>> pipe = calibrate("google/ddpm-cifar10-32", "uoft-cs/cifar10", num_inference_steps=[3, 5])

    Args:
        base: A pipeline, Hub id or folder. A fitted one keeps its guidance, and any other gives an `UnguidedPipeline`.
        dataset: Images for the Gaussian that sampling starts from, if `base` has none. By default its own samples.
    """
    run = TrainingRun(CalibrationOptions(**options), base, [PIPELINE_STUB])
    chosen, generator = run.options, torch.Generator().manual_seed(run.options.seed)
    if dataset is None:
        chosen.refuse(own_fields(DataOptions), "there is no data set")
    source: Any = own_pipeline(base, **chosen.loading)
    frozen = load_base(source or base, **chosen.loading).to(run.device)
    if getattr(source, "subspaces", None) is None:
        source = UnguidedPipeline(
            frozen.unet,
            frozen.scheduler,
            _gaussian(frozen.quickened(chosen.dtype), dataset, run, generator),
            vae=frozen.vae,
        )
    elif dataset is not None:
        raise ValueError("This pipeline has its Gaussian start already, so it needs no data. Leave the data set out.")
    elif not (isinstance(source.scheduler, OUFlowScheduler) and source.scheduler.is_default):
        raise ValueError(
            "A calibration serves only OUFlowScheduler with its default options, and this pipeline has another. Set "
            "`pipe.scheduler = OUFlowScheduler.from_config(pipe.scheduler.config).with_defaults()` first."
        )

    frozen = frozen.quickened(chosen.dtype)
    shape, scales = frozen.shape, DataScales.from_subspaces(source.subspaces)
    fine = frozen.scheduler.with_defaults()
    levels = plan_levels(
        fine, FINE_STEPS, run.device, sigma_max=FINE_TOP * scales.noise, sigma_min=FINE_BOTTOM * scales.std
    )
    noise = torch.randn(chosen.num_paths or affordable(shape, 48, 2000), *shape, generator=generator).to(run.device)
    counts = sorted(set(chosen.num_inference_steps))
    with tqdm(total=FINE_STEPS + sum(counts), desc="Calibrating", unit="step", disable=not chosen.progress) as bar:

        def denoise(x: Tensor, level: Level) -> Tensor:
            estimate = torch.cat(
                [frozen.denoise(part, level) for part in x.split(default_batch_size(shape, run.device))]
            )
            if not estimate.isfinite().all():
                raise FloatingPointError("The denoiser gave NaN or infinite values. Check its weights and precision.")
            bar.update()
            return fine.clip(estimate)

        paths = FinePaths(denoise, source.subspaces.select(None, run.device), noise, levels)
        fits = {
            str(n): asdict(paths.fit(n, CONTRAST / n if chosen.contrast is None else chosen.contrast)) for n in counts
        }

    calibrated = fine.with_defaults(calibration=(frozen.scheduler.config.calibration or {}) | fits)
    pipeline = source.from_pipe(source, scheduler=calibrated).to(run.device)
    if isinstance(pipeline, GuidedPipeline) and pipeline.is_fitted and pipeline.settings.method == pipeline.methods[0]:
        found = _guided(pipeline.from_pipe(pipeline, unet=frozen.unet), chosen, counts, generator)
        kept = {steps: old for steps, old in (pipeline.settings.calibration or {}).items() if int(steps) not in counts}
        pipeline.configure(calibration=kept | found or None)
    if run.folder is not None:
        pipeline.save_pretrained(run.folder)
        run.say(f"Calibrated for {', '.join(calibrated.config.calibration)} steps.")
        run.publish(pipeline, lambda: make_preview(pipeline, chosen.seed, PREVIEW_IMAGES))
    return pipeline

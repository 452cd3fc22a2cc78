"""Train a base. Python, `geoguide train` and `accelerate launch` all come here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from diffusers import FlowMatchEulerDiscreteScheduler, ModelMixin, SchedulerMixin
from PIL import Image
from torch import Tensor

from ..base.families import view
from ..base.identity import hub_origin, weights_digest
from ..data.columns import WHOLE_ROWS
from ..data.labelled import LabelledImages
from ..data.loading import load_labelled_images
from ..data.samples import Samples, ShuffledEpochs, load_samples, native_shape, open_samples
from ..data.sources import Source, source_name
from ..gaussians.subspaces import fit_gaussian
from ..hub.bases import Base
from ..hub.layout import PIPELINE_STUB, RECORD
from ..hub.save import check_folder
from ..models.scales import DataScales
from ..models.shapes import Shape
from ..models.sizing import image_size
from ..models.subspaces import ClassSubspaces
from ..options import FitOptions, TrainOptions
from ..pipelines.classifier_free import ClassifierFreeGuidancePipeline
from ..pipelines.common import Pipeline
from ..pipelines.trained import save_trained, saves_as_stock
from ..pipelines.transport import TransportPipeline
from ..pipelines.unguided import UnguidedPipeline
from ..sampling.pictures import make_preview
from ..schedulers.bridge import BridgeScheduler
from ..signatures import takes
from .loop import train
from .objectives.bridge import BridgeMatching
from .objectives.flow import FlowMatching
from .objectives.score import EDM_DATA_STD, ScoreMatching
from .recipes import loop_defaults, new_denoiser, new_scheduler, start_from
from .run import TrainingRun, seeded

PREVIEW_IMAGES = 30


def _read_data(source: Source, shape: Shape | None, options: TrainOptions) -> Samples:
    """In `shape`, or else in one that suits the data."""
    limit, seed = options.max_images, options.seed

    def choose_shape(dataset: Dataset, column: str) -> Shape:
        if column != WHOLE_ROWS:
            options.refuse(["ignore_columns"], "the data is not a table")
            if not options.class_conditional:
                options.refuse(["label_column"], "outside a table, labels are read only with `class_conditional`")
        # With labels, the rows are chosen by class, and may be any.
        found = shape or native_shape(dataset, column, None if options.class_conditional else limit, seed, options)
        if len(found) == 1:
            options.refuse(["resolution", "random_flip"], "the data are vectors")
        if shape or len(found) == 1:
            return found
        return Shape((found[0], *image_size(found[1:], options.resolution)), bands=found.bands)

    if options.class_conditional:
        return load_labelled_images(source, choose_shape, options, max_images=limit, seed=seed)
    dataset, column = open_samples(source, options, limit)
    return load_samples(dataset, column, choose_shape(dataset, column), limit, options)


def _objective(
    scheduler: SchedulerMixin, gaussian: ClassSubspaces | None, run: TrainingRun[TrainOptions]
) -> Callable[..., Tensor]:
    config, options = scheduler.config, run.options
    if isinstance(scheduler, FlowMatchEulerDiscreteScheduler):
        return FlowMatching(config.num_train_timesteps)
    if isinstance(scheduler, BridgeScheduler):
        return BridgeMatching(config.num_train_timesteps, config.diffusivity)
    sigmas = torch.from_numpy(scheduler.schedule.sigmas).to(run.device, torch.float32)
    data_std = EDM_DATA_STD if gaussian is None else DataScales.from_subspaces(gaussian).std
    return ScoreMatching(sigmas, config.prediction_type, options.noise_sampling, data_std, config.trained_lambda)


@dataclass(frozen=True)
class _Call(TrainOptions):
    dataset: Source
    base: Base | None = None


@takes(_Call)
@torch.inference_mode(False)
@torch.enable_grad()
def train_base(dataset: Source, base: Base | None = None, **options: Any) -> Pipeline:
    """Train a generative model, and return the pipeline that samples it in few steps.

    >>> pipe = train_base("photos", resolution=32, output_dir="my-base")

    Args:
        dataset: Images, vectors or a table: a Hub id, a folder, a file such as a CSV, a `datasets.Dataset`, a
            DataFrame, an array or `(X, y)`. No labels are needed, and a table's `label_column` is left out.
        base: A pipeline to start from, or its Hub id or folder. It is copied, not changed.
    """
    run = TrainingRun(TrainOptions(**options), base, [RECORD])
    chosen = run.options
    if base is None:
        chosen.refuse(["revision", "variant"], "there is no base to start from")
    with seeded(chosen.seed, run.device):
        start = None if base is None else start_from(base, chosen)
        unet, scheduler = (None, new_scheduler(chosen)) if start is None else (start.unet, start.scheduler)
        data = _read_data(dataset, None if start is None else start.image_shape, chosen)
        class_names, counts = (
            (data.class_names, data.class_counts.tolist()) if isinstance(data, LabelledImages) else ([], [])
        )
        origin, named = (None, None) if unet is None else (weights_digest(unet), hub_origin(unet))
        unet = new_denoiser(data, len(class_names), unet, chosen).to(run.device)
        unet.register_to_config(_name_or_path=None)  # It is no longer the model of that name.
    if run.folder is not None and not saves_as_stock(unet, scheduler):
        check_folder(run.folder, [PIPELINE_STUB])
    unseen = [index for index, count in enumerate(counts) if not count]
    if not data.shape.is_picture and chosen.objective == "diffusion":
        scheduler.register_to_config(clip_sample=False)
    new = view(unet, scheduler)
    run.say(f"{data.describe()} The {type(unet).__name__} has {unet.num_parameters():,} weights.")
    data = data.for_base(new)
    defaults = loop_defaults(new, len(data), base is not None, run)
    defaults["fisher_lambda"] = scheduler.config.get("trained_lambda")
    run.settle(defaults, data=data.digest(), base=origin)

    gaussian = None
    if chosen.objective == "diffusion" and (not class_names or chosen.noise_sampling == "edm"):
        generator = torch.Generator().manual_seed(chosen.seed)
        some = data.subset(torch.randperm(len(data), generator=generator)[: FitOptions.max_images])
        gaussian = fit_gaussian(some, FitOptions.rank, run.device, generator)
    objective = _objective(scheduler, gaussian, run)
    order = ShuffledEpochs(len(data), chosen.seed)

    def batch_loss(net: Callable[..., Any], stretch: slice) -> Tensor:
        indices, conditions = order[stretch], {}
        if isinstance(data, LabelledImages):
            dropped = torch.rand(len(indices)) < chosen.label_dropout
            conditions["class_labels"] = data.labels[indices].masked_fill(dropped, len(class_names)).to(run.device)
        return objective(net, data.samples(indices, run.device, chosen.random_flip), **conditions)

    def sampler(model: ModelMixin) -> Pipeline:
        if chosen.objective != "diffusion":
            return TransportPipeline(model, scheduler)
        if class_names:
            return ClassifierFreeGuidancePipeline(model, scheduler, dict(enumerate(class_names)), unseen_ids=unseen)
        assert gaussian is not None
        return UnguidedPipeline(model, scheduler, gaussian)

    def preview(model: ModelMixin) -> Image.Image:
        return make_preview(sampler(model), chosen.seed, PREVIEW_IMAGES)

    train(unet.to(memory_format=torch.channels_last), batch_loss, run, preview)
    pipeline = sampler(unet.to(memory_format=torch.contiguous_format))
    if run.folder is not None:
        classes = {"class_names": class_names, "unseen_ids": unseen}
        record = run.setup | classes | {"dataset": source_name(dataset), "pretrained": named}
        save_trained(pipeline, run.folder, record | {"num_processes": run.accelerator.num_processes} | run.cost())
        run.publish(pipeline, lambda: preview(unet))
    run.accelerator.wait_for_everyone()
    return pipeline

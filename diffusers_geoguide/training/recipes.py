"""What training a base starts from: its network, its scheduler, and the loop's defaults."""

import copy
import inspect
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, ModelMixin, SchedulerMixin

from ..base.families import view
from ..base.frozen import FrozenBase
from ..data.samples import Samples
from ..hub.bases import Base, load_base
from ..models.shapes import BANDS_KEY
from ..models.sizing import sized_unet
from ..models.vector import VectorDenoiser
from ..options import TrainOptions
from ..pipelines.trained import stock_scheduler
from ..schedulers.bridge import BridgeScheduler
from ..schedulers.ou import OUFlowScheduler
from .run import TrainingRun
from .units import bands_config, vector_config, widen

VECTOR_WIDTH = 128
# A longer run on few vectors learns to draw those very ones.
STEPS, STEPS_PER_VECTOR, FEWEST_STEPS = 3000, 2, 300


def new_scheduler(options: TrainOptions) -> SchedulerMixin:
    if options.objective == "flow_matching":
        return FlowMatchEulerDiscreteScheduler()
    if options.objective == "bridge":
        return BridgeScheduler(diffusivity=options.bridge_diffusivity)
    return OUFlowScheduler(
        beta_schedule=options.ddpm_beta_schedule or "squaredcos_cap_v2",
        prediction_type=options.prediction_type or "v_prediction",
        clip_sample=True,
        trained_lambda=options.fisher_lambda or 0.0,
    )


def start_from(base: Base, options: TrainOptions) -> FrozenBase:
    """A float32 copy of the base's denoiser, and its noise schedule without what was fitted to its old weights."""
    fixed = "objective", "prediction_type", "ddpm_beta_schedule", "model_width"
    options.refuse(fixed, "the pretrained base settles it")
    frozen = load_base(base, **options.loading)
    frozen.check_trainable()
    scheduler, size = frozen.scheduler, list(frozen.shape[1:])
    if options.resolution is not None and [options.resolution[0], options.resolution[-1]] != size:
        options.refuse(["resolution"], f"the pretrained base makes samples of size {tuple(size)}")
    config = stock_scheduler(scheduler.config).config
    weight = scheduler.config.trained_lambda if options.fisher_lambda is None else options.fisher_lambda
    scheduler = OUFlowScheduler.from_config(config, trained_lambda=weight)
    return view(copy.deepcopy(frozen.unet).float().requires_grad_(), scheduler)


def new_denoiser(data: Samples, classes: int, pretrained: ModelMixin | None, options: TrainOptions) -> ModelMixin:
    """With `classes`, it embeds each of them and then the null class."""
    embeddings = classes + 1 if classes else None
    if pretrained is not None:
        widen(pretrained, data)
        if not classes:
            return pretrained
        conditional = type(pretrained)(**{**model_arguments(pretrained), "num_class_embeds": embeddings})
        # The null class starts as the base. The others start far apart, since a low rate could not part them in time.
        table = conditional.class_embedding.weight.detach().index_fill(0, torch.tensor(classes), 0)
        conditional.load_state_dict(pretrained.state_dict() | {"class_embedding.weight": table})
        if BANDS_KEY in pretrained.config:
            conditional.register_to_config(**{BANDS_KEY: pretrained.config[BANDS_KEY]})
        return conditional
    shape = data.shape
    if len(shape) == 1:
        width = options.model_width or max(VECTOR_WIDTH, 2 * shape[0])
        return VectorDenoiser(width=width, num_class_embeds=embeddings, **vector_config(data))
    unet = sized_unet(shape, options.model_width, embeddings)
    if shape.bands:
        unet.register_to_config(**{BANDS_KEY: bands_config(data.store, shape.bands)})
    return unet


def model_arguments(model: ModelMixin) -> dict[str, Any]:
    """The keywords that build another model like `model`. A config may hold others, such as its moving average's."""
    names = inspect.signature(type(model)).parameters
    return {name: value for name, value in model.config.items() if name in names}


def loop_defaults(base: FrozenBase, count: int, pretrained: bool, run: TrainingRun[TrainOptions]) -> dict[str, Any]:
    """For `count` samples."""
    vectors, options, steps = len(base.shape) == 1, run.options, STEPS
    if vectors and run.checkpoint is not None:
        steps = run.checkpoint.record["setup"]["max_train_steps"]
    elif vectors:
        steps = min(max(STEPS_PER_VECTOR * count, FEWEST_STEPS), STEPS)
    # A wider layer adds up more of Adam's equal steps, so it takes a lower rate.
    width = base.width / (VECTOR_WIDTH if vectors else 32)
    interval = 0 if options.output_dir is None else 500
    return {
        "max_train_steps": steps,
        "train_batch_size": 256 if vectors else 32,
        "optimizer": "adamw" if vectors or pretrained else "muon",
        "learning_rate": 3e-3 / max(width, 1) ** 1.5 / (10 if pretrained else 1),
        "lr_scheduler": "linear",
        "adam_beta2": 0.99,
        "weight_decay": 0.01,
        "max_grad_norm": 1.0,
        "use_ema": True,
        "checkpointing_steps": interval,
        "preview_steps": interval,
    }

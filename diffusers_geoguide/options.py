"""The options of every command. Each is a keyword in Python and a flag of `geoguide`."""

import inspect
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Protocol, Self

from .checks import check_choice, check_count, check_interval, check_number, check_pixel_range, to_builtin

EXAMPLES = ("cifar10", "cifar10-linear")
DIGITS = "sklearn:digits"
DTYPES = ("float32", "float16", "bfloat16")
# The schedulers' own tables would import PyTorch.
SOLVER_NAMES = ("exponential", "ddim", "euler")
SPACING_NAMES = ("karras", "logarithmic", "fisher_rao", "uniform")
MAX_RANK = 512
DTYPE_HELP = "the precision to run the base in; by default bfloat16 where that is faster, and else its own"
PIXEL_RANGE_HELP = "the values of black and white in pictures of over 8 bits, such as 0 4095"
PREDICTION_TYPES = ("epsilon", "sample", "v_prediction")
BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")
LR_SCHEDULERS = ("linear", "cosine", "constant_with_warmup", "one_cycle")


class Converted[Given, Held](Protocol):
    """Tells type checkers that a field is given as one type and read as another."""

    def __set__(self, options: object, value: Given) -> None: ...
    def __get__(self, options: object, owner: object) -> Held: ...


def option(default: Any, description: str, flag_type: type = str, **flag: Any) -> Any:
    """A dataclass field that also says how it is read from the command line, and so how it is checked.

    `low` and `high` bound a number. Unless they say otherwise, a count starts at 1 and any other number at 0.
    """
    bounds = {name: flag.pop(name) for name in ("low", "high") if name in flag}
    return field(default=default, metadata={"flag": {"help": description, "type": flag_type, **flag}, "bounds": bounds})


def own_fields(options: type) -> list[str]:
    """The names of those that the class does not inherit."""
    return list(inspect.get_annotations(options))


def record_options(options: Any) -> dict[str, Any]:
    """The fields of `options` as JSON can hold them."""
    return json.loads(json.dumps(vars(options), default=str))


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Here and in the subclasses, `None` leaves the choice to the code that knows the data and the net."""

    output_dir: str | os.PathLike[str] | None = option(None, "the folder to write to", required=True)
    overwrite_output_dir: bool = option(False, "write even if the folder holds an earlier result", bool)
    seed: int = option(0, "the seed of all random draws", int, low=0)
    progress: bool = option(True, "show progress and results", bool)

    def __post_init__(self) -> None:
        for spec in fields(self):
            name, flag, value = spec.name, spec.metadata["flag"], to_builtin(getattr(self, spec.name))
            if value is None and spec.default is None:
                continue
            if "nargs" in flag:
                value = (
                    [*map(to_builtin, value)] if isinstance(value, Iterable) and not isinstance(value, str) else [value]
                )
                check_count(f"len({name})", len(value))
            object.__setattr__(self, name, value)
            for item in value if "nargs" in flag else [value]:
                if "choices" in flag:
                    check_choice(name, item, flag["choices"])
                elif flag["type"] in (int, float):
                    (check_count if flag["type"] is int else check_number)(name, item, **spec.metadata["bounds"])

    def with_defaults(self, **defaults: Any) -> Self:
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise if any of `names` is set, where it would have no effect."""
        defaults = {spec.name: spec.default for spec in fields(self)}
        if given := [name for name in names if getattr(self, name) != defaults[name]]:
            raise ValueError(f"`{given[0]}` does not apply, because {reason}. Leave it out.")


@dataclass(frozen=True, kw_only=True)
class SampleOptions(OutputOptions):
    class_label: list[str] | None = option(None, "class names or ids; with none, samples are unguided", nargs="+")
    eta: Any = option(None, "the strength of guidance, from 0; by default 1, and several sweep", float, nargs="+")
    num_images_per_label: int = option(16, "how many images of each class", int)
    num_inference_steps: int | None = option(None, "the number of steps; by default the pipeline's", int)
    batch_size: int | None = option(None, "how many images to generate at once", int)
    method: str | None = option(None, "the variant of guidance, from the pipeline's `methods`")
    blend: list[float] | None = option(None, "mix the classes, with one weight for each", float, nargs="+")
    negative_label: list[str] | None = option(None, "classes to steer away from", nargs="+")
    guidance_interval: list[float] | None = option(None, "the lowest and highest noise level to guide", float, nargs=2)
    guidance_rescale: float | None = option(None, "how far to undo the contrast of guidance", float, high=1)
    min_confidence: float | None = option(
        None, "draw a less sure image again; 0 for never, and by default the fit's choice", float, high=1
    )
    solver: str | None = option(None, "how to take a step; by default the scheduler's way", choices=SOLVER_NAMES)
    spacing: str | None = option(None, "where steps fall; by default the scheduler's way", choices=SPACING_NAMES)
    fisher_lambda: float | None = option(None, "divide the score by 1 + this; by default to suit the steps", float)

    def __post_init__(self) -> None:
        super().__post_init__()
        labels = self.class_label or []
        if not (labels or self.negative_label):
            guiding = "eta", "method", "blend", "guidance_interval", "guidance_rescale", "min_confidence"
            self.refuse(guiding, "there is no `class_label`")
        if self.blend is not None and not len(self.blend) == len(labels) == len(set(labels)):
            raise ValueError(
                f"--blend has {len(self.blend)} weights for {len(labels)} labels. Name and weigh each once."
            )
        if self.guidance_interval is not None:
            check_interval("guidance_interval", self.guidance_interval)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True, kw_only=True)
class EditOptions(SampleOptions):
    image: list[str] | None = option(None, "pictures, or folders of them", nargs="+", required=True)
    class_label: list[str] | None = option(None, "class names or ids; every image is made each of them", nargs="+")
    eta: Any = option(None, "how far to go: 0 leaves the image, and the default is 1", float)
    strength: float | None = option(None, "from 0 to 1: noise the image this far, and draw it again", float, high=1)
    mask_image: list[str] | None = option(None, "one mask, or one for each image; white is repainted", nargs="+")
    num_images_per_label: int = option(1, "how many edits of each image for each class", int)
    pixel_range: Sequence[float] | None = option(None, PIXEL_RANGE_HELP, float, nargs=2, low=-math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_range(self.pixel_range)
        if not self.class_label:
            self.refuse(["negative_label"], "there is no `class_label`")
        if not (self.class_label or self.mask_image or self.strength is not None):
            raise ValueError("Say what to do, with --class_label, --strength or --mask_image.")


@dataclass(frozen=True, kw_only=True)
class DataOptions(OutputOptions):
    dataset_config_name: str | None = option(None, "the config of a Hub data set")
    split: str | None = option(None, "the split of the data set to read, such as train")
    image_column: str | None = option(None, "the column of images or vectors, if there are several")
    label_column: Converted[str | Sequence[str] | None, list[str] | None] = option(
        None, "the column of labels, or 'folder'; a fit can take several", nargs="+", action="extend"
    )
    label_type: Converted[str | Sequence[str] | None, list[str] | None] = option(
        None, "what whole numbers are, for all label columns or for each", nargs="+", choices=("class", "number")
    )
    streaming: bool = option(False, "stream a Hub data set or Parquet files, and keep only what is used", bool)
    max_stream_rows: int | None = option(None, "where to stop reading a stream; by default where it ends", int)
    pixel_range: Sequence[float] | None = option(None, PIXEL_RANGE_HELP, float, nargs=2, low=-math.inf)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_range(self.pixel_range)
        if len(self.label_type or [""]) not in (1, len(self.label_column or ())):
            raise ValueError(f"`label_type` is {self.label_type}; give one, or one for each `label_column`.")

    def label_types(self, place: int) -> tuple[str | None, str | None]:
        """That of one label column, and that which it has if it is ambiguous: one for several settles only those."""
        types: list[Any] = self.label_type or [None]
        return (types[place], None) if place < len(types) == len(self.label_column or [""]) else (None, types[0])

    def refuse_several_labels(self, reason: str) -> None:
        if len(self.label_column or ()) > 1:
            raise ValueError(f"`label_column` is {self.label_column}, but {reason}. Name one.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(OutputOptions):
    """For runs that read a base and write a model."""

    revision: str | None = option(None, "the branch, tag or commit of a base on the Hub")
    variant: str | None = option(None, "the base's variant of weights, such as fp16")
    push_to_hub: bool = option(False, "upload the result's weights, configs and card", bool)
    hub_model_id: str | None = option(None, "the repository to push to; by default the output folder's name")
    hub_private_repo: bool = option(False, "keep the repository private", bool)
    hub_overwrite: bool = option(False, "push even if the repository holds another model", bool)
    hub_token: str | None = option(None, "the Hub token; by default the one that you logged in with")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_dir is None:
            self.refuse(["push_to_hub"], "there is no `output_dir`")
        if not self.push_to_hub:
            self.refuse(["hub_model_id", "hub_private_repo", "hub_overwrite"], "`push_to_hub` is not set")

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords to load the base with."""
        return {"revision": self.revision, "variant": self.variant, "token": self.hub_token}


@dataclass(frozen=True, kw_only=True)
class LoopOptions(ModelOptions):
    max_train_steps: int | None = option(None, "the number of updates", int)
    train_batch_size: int | None = option(None, "the batch size of each process", int)
    gradient_accumulation_steps: int = option(1, "how many batches each process adds up for an update", int)
    optimizer: str | None = option(None, "the optimizer of the hidden layers", choices=("muon", "adamw"))
    learning_rate: float | None = option(None, "the peak learning rate", float)
    lr_scheduler: str | None = option(None, "how the learning rate changes over the run", choices=LR_SCHEDULERS)
    lr_warmup_steps: int | None = option(None, "the updates over which the rate rises; by default 5%", int, low=0)
    adam_beta2: float | None = option(None, "the decay of AdamW's second moments", float, high=0.99999)
    weight_decay: float | None = option(None, "the decoupled weight decay", float)
    max_grad_norm: float | None = option(None, "the norm to clip gradients at, or 0 for none", float)
    mixed_precision: str | None = option(None, "by default as Accelerate is set up", choices=("no", "fp16", "bf16"))
    use_ema: bool | None = option(None, "keep a moving average of the weights, and export that", bool)
    ema_max_decay: float = option(0.9999, "the moving average's decay, once the run is long enough", float, high=1)
    report_to: Any = option(None, "one of Accelerate's trackers, such as tensorboard or wandb")
    logging_steps: int = option(50, "the updates between reports of the loss", int)
    preview_steps: int | None = option(None, "the updates between preview grids, or 0 for none", int, low=0)
    checkpointing_steps: int | None = option(None, "the updates between checkpoints, or 0 for none", int, low=0)
    checkpoints_total_limit: int | None = option(None, "how many checkpoints to keep; by default all", int)
    resume_from_checkpoint: str | None = option(None, "a checkpoint's folder, or 'latest'")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr_scheduler == "one_cycle":
            self.refuse(["lr_warmup_steps"], "one_cycle rises for 30% of the run")
        if self.output_dir is None:
            wanted = [name for name in ("checkpointing_steps", "preview_steps") if getattr(self, name)]
            wanted += ["resume_from_checkpoint"] * (self.resume_from_checkpoint == "latest")
            self.refuse(wanted, "there is no `output_dir`")


@dataclass(frozen=True, kw_only=True)
class TrainOptions(LoopOptions, DataOptions):
    objective: str = option("diffusion", "the kind of model", choices=("diffusion", "flow_matching", "bridge"))
    fisher_lambda: float | None = option(
        None, "the weight of a penalty on the score's size; by default the base's, or 0", float, high=10
    )
    noise_sampling: str = option("ddpm", "whose noise levels and loss weights to use", choices=("ddpm", "edm"))
    prediction_type: str | None = option(None, "what the network predicts", choices=PREDICTION_TYPES)
    ddpm_beta_schedule: str | None = option(None, "the noise levels of the timesteps", choices=BETA_SCHEDULES)
    bridge_diffusivity: float = option(0.5, "the variance of the noise under the 'bridge' objective", float)
    class_conditional: bool = option(False, "condition on the labels, for classifier-free guidance", bool)
    label_dropout: float = option(0.1, "the share of labels that a conditional model does not see", float, high=1)
    resolution: Converted[int | Sequence[int] | None, list[int] | None] = option(
        None, "the images' side, or their height and width", int, nargs="+"
    )
    model_width: int | None = option(None, "the channels of the first layer, a multiple of 8", int, low=8)
    random_flip: bool = option(False, "also learn from mirror images", bool)
    max_images: int | None = option(None, "how many images to use at most; by default all", int, low=2)
    ignore_columns: Converted[str | Sequence[str] | None, list[str] | None] = option(
        None, "the columns of a table to leave out, besides its `label_column`", nargs="+", action="extend"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective != "diffusion":
            diffusion = "fisher_lambda", "noise_sampling", "prediction_type", "ddpm_beta_schedule", "class_conditional"
            # A lambda of 0 asks for no penalty, and there is none.
            self.refuse(diffusion[self.fisher_lambda == 0 :], f"{self.objective} is not score matching")
        if self.objective != "bridge":
            self.refuse(["bridge_diffusivity"], f"the objective is {self.objective}")
        if self.class_conditional:
            self.refuse_several_labels("a conditional model takes one class")
        else:
            self.refuse(["label_dropout", "label_type"], "labels are read only with `class_conditional`")
        if not self.bridge_diffusivity:
            raise ValueError("`bridge_diffusivity` must be positive. With none, use objective='flow_matching'.")
        if not 0 < self.label_dropout < 1:
            raise ValueError("`label_dropout` must be above 0 and below 1, so that the null class is learned too.")
        if self.model_width is not None and self.model_width % 8:
            raise ValueError(f"`model_width` is {self.model_width}; it must be a multiple of 8.")
        if self.resolution is not None:
            check_count("len(resolution)", len(self.resolution), high=2)


@dataclass(frozen=True, kw_only=True)
class FitOptions(ModelOptions, DataOptions):
    concept: str | None = option(None, "a name for what all the pictures show, which then need no labels")
    max_images: int = option(20_000, "how many images to use at most, shared evenly between classes", int, low=2)
    rank: int = option(256, "how many principal directions the classes' Gaussians share", int, high=MAX_RANK)
    num_background: int | None = option(None, "how many of the base's samples stand in for other classes", int, low=0)
    num_trials: int | None = option(None, "how many samples to draw to choose the strength; 0 for none", int, low=0)
    dtype: str | None = option(None, DTYPE_HELP, choices=DTYPES)
    guidance_only: bool = option(False, "save the guidance without its base", bool)
    num_replay: int | None = option(None, "how many images of each old class to generate when adding", int, low=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.concept is not None:
            if not isinstance(self.concept, str) or not self.concept.strip():
                raise ValueError(f"`concept` is {self.concept!r}; it must be a name, such as 'horse'.")
            self.refuse(["label_type"], "a concept has no labels")
            if self.num_background == 0:
                raise ValueError("`num_background` is 0, but a concept is learned against the base's own samples.")


@dataclass(frozen=True, kw_only=True)
class NetOptions(LoopOptions, FitOptions):
    net: str | None = option(
        None,
        "the guiding network's input: the denoiser's activations, or the image",
        choices=("features", "standalone"),
    )
    objective: str = option("margin", "the guiding network's loss", choices=("margin", "equation_17"))
    kappa: float = option(1.0, "the weight of the gradient term in the 'equation_17' objective", float)
    taps: Sequence[str] | None = option(None, "the denoiser's blocks to read, such as mid_block", nargs="+")
    num_draws: int | None = option(None, "how many noised images to read activations from", int, low=2)
    random_flip: bool = option(False, "also learn from mirror images, if mirroring keeps the class", bool)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective != "equation_17":
            self.refuse(["kappa"], f"the objective is {self.objective}")
        if self.objective == "equation_17" and self.net == "features":
            raise ValueError("equation_17 differentiates the net in its input twice over; use net='standalone'.")


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(ModelOptions, DataOptions):
    num_inference_steps: Converted[int | Sequence[int], list[int]] = option(
        (3, 5, 10), "the step counts to calibrate", int, nargs="+", high=20
    )
    num_paths: int | None = option(None, "how many sampling paths to fit on; by default 48 or more", int, low=2)
    dtype: str | None = option(None, DTYPE_HELP, choices=DTYPES)
    contrast: float | None = option(None, "how much to sharpen the early steps; by default 1.5 / steps", float, high=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse(["label_column", "label_type"], "calibration reads no labels")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(DataOptions):
    eta: Converted[float | Sequence[float], list[float]] = option(
        1.0, "one or more strengths of guidance; 0 is none", float, nargs="+"
    )
    num_samples: int = option(500, "how many images to generate for each eta", int, low=2)
    num_reference: int = option(5000, "how many real images to compare with at most", int, low=2)
    num_inference_steps: int | None = option(None, "the number of steps; by default the pipeline's", int)
    method: str | None = option(None, "the variant of guidance, from the pipeline's `methods`")
    min_confidence: float | None = option(
        None, "draw a sample again below this confidence, or 0 for never; by default the pipeline's", float, high=1
    )
    compare_unguided: bool = option(True, "draw unguided samples to compare with, if no eta is 0", bool)
    batch_size: int | None = option(None, "how many images each process generates at once", int)
    feature_model: str = option("facebook/dinov2-small", "a vision transformer's Hub id or folder, or 'inception'")
    cache_dir: str | os.PathLike[str] | None = option(None, "where to keep the real images' features")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_several_labels("one attribute is judged at a time")

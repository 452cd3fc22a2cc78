"""The options of `geoguide generate`. It imports no PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..checks import check_interval
from ..options import DTYPES, Converted, DataOptions, ModelOptions, SampleOptions, option, own_fields

# The keywords that are passed on to the pipeline's call.
CALL_OPTIONS = "eta", "num_inference_steps", "method", "guidance_interval", "guidance_rescale", "min_confidence"


def _as_in_sample(name: str) -> Any:
    spec = next(spec for spec in fields(SampleOptions) if spec.name == name)
    flag = dict(spec.metadata["flag"])
    return option(spec.default, flag.pop("help"), flag.pop("type"), **flag, **spec.metadata["bounds"])


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ModelOptions, DataOptions):
    num_images_per_label: Converted[int | Sequence[int] | Mapping[str, int] | None, list[int] | None] = option(
        None,
        "how many rows of each class, or a count for each; by default what the data's classes lack",
        int,
        nargs="+",
    )
    class_label: Converted[str | int | Sequence[str | int] | None, list[Any] | None] = option(
        None, "class names or ids, or values such as contrast=0.3; by default all classes", nargs="+"
    )
    eta: float = option(1.0, "the strength of guidance, where 0 is none", float)
    num_inference_steps: int | None = _as_in_sample("num_inference_steps")
    method: str | None = _as_in_sample("method")
    guidance_interval: Sequence[float] | None = _as_in_sample("guidance_interval")
    guidance_rescale: float | None = _as_in_sample("guidance_rescale")
    min_confidence: float | None = _as_in_sample("min_confidence")
    batch_size: int | None = option(None, "how many images each process generates at once", int)
    dtype: str | None = option(
        None, "the denoiser's precision; by default that of a resumed run, or else the pipeline's", choices=DTYPES
    )
    push_to_hub: bool = option(False, "upload the data set and its card", bool)
    hub_overwrite: bool = option(False, "push even if the repository holds another data set", bool)
    push_copies: bool = option(False, "push in public even if rows nearly copy the data", bool)

    def __post_init__(self) -> None:
        if isinstance(self.class_label, Mapping):
            raise ValueError(f"`class_label` is {self.class_label}, but a row has one class. Give a list of names.")
        if isinstance(asked := self.num_images_per_label, Mapping):
            self.refuse(["class_label"], "`num_images_per_label` names the classes")
            vars(self).update(class_label=[*asked], num_images_per_label=[*asked.values()])
        super().__post_init__()
        counts, labels = self.num_images_per_label or [], self.class_label or []
        if len(counts) > 1 and len(counts) != len(labels):
            raise ValueError(
                f"`num_images_per_label` has {len(counts)} counts, and `class_label` names {len(labels)} classes. "
                "Give one count for all, or one for each class that you name."
            )
        if self.guidance_interval is not None:
            check_interval("guidance_interval", self.guidance_interval)
        if not self.push_to_hub:
            self.refuse(["push_copies"], "`push_to_hub` is not set")
        self.refuse_several_labels("a generated row has one label")

    def check_data(self, is_given: bool) -> None:
        if not is_given:
            if self.num_images_per_label is None:
                raise ValueError(
                    "Say what to make: give `num_images_per_label`, or a `dataset` (--dataset_name) to balance."
                )
            self.refuse([*own_fields(DataOptions), "push_copies"], "no `dataset` is given")
        elif self.num_images_per_label is not None:
            self.refuse(["label_type"], "labels are read only to balance data, and a count is given")
        elif "number" in (self.label_type or ()):
            raise ValueError("`label_type` is 'number', and only classes can be balanced. Give `num_images_per_label`.")

    @property
    def call(self) -> dict[str, Any]:
        return {name: value for name in CALL_OPTIONS if (value := getattr(self, name)) is not None}

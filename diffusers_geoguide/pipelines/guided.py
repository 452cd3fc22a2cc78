"""The call that every guided pipeline shares."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, fields, make_dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..checks import check_choice, check_count, check_number, check_request, to_builtin
from ..guidance.base import Combined, Guidance, Interval, saturate
from ..guidance.confidence import confidence
from ..guidance.limits import Limits
from ..guidance.linear import LinearSettings
from ..guidance.manifold import GeGMSettings
from ..guidance.pacing import paced
from ..guidance.settings import LinearTermSettings, OwnTermSettings
from ..labels.classes import Classes, Labels, as_list
from ..labels.target import Target
from ..models.scales import DataScales
from ..process import Level
from ..sampling.batch import TAPPED_COST, GuidedOutput, Progress, in_batches
from ..sampling.loop import from_noise, sample
from ..sampling.planning import plan_from_gaussian, plan_levels
from ..sampling.redraws import Check
from ..schedulers.pace import Pace
from .common import Pipeline
from .fitted import checked, reads_features

# Every setting of the package's methods, with its usual default.
KNOWN_SETTINGS = {spec.name: spec for kind in (LinearSettings, GeGMSettings) for spec in fields(kind)}
# With fewer steps than its own a call is in a hurry, and draws again only what is more likely wrong than right.
HURRIED_CONFIDENCE = 0.5
# The pipeline that this thread is calling, and the settings of that call.
_SETTINGS: ContextVar[tuple[object, Any]] = ContextVar("settings", default=(None, None))

Callback = Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Any] | None]


class GuidedPipeline(Pipeline):
    """A subclass names its components and classes, and lists its guidance terms."""

    # The default method, then the paper's own equation if there is one.
    methods: ClassVar[tuple[str, ...]]
    settings_class: ClassVar[Any] = OwnTermSettings
    # Its fields. A subclass can add another method's by name.
    setting_names: ClassVar[tuple[str, ...]] = tuple(spec.name for spec in fields(OwnTermSettings))

    def __init_subclass__(cls) -> None:
        own = tuple(spec.name for spec in fields(cls.settings_class))
        if "settings_class" in vars(cls) and "setting_names" not in vars(cls):
            cls.setting_names = own
        if added := [name for name in dict.fromkeys(cls.setting_names) if name not in own]:
            if unknown := set(added) - KNOWN_SETTINGS.keys():
                raise TypeError(f"No method has the settings {sorted(unknown)}. Define them in a `settings_class`.")
            specs = [(name, KNOWN_SETTINGS[name].type, copy.copy(KNOWN_SETTINGS[name])) for name in added]
            cls.settings_class = make_dataclass("Settings", specs, bases=(cls.settings_class,), frozen=True)

    def __init__(self, settings: dict[str, Any] | None, format_version: int, **components: Any) -> None:
        super().__init__(format_version, **checked(components) if self.is_fitted else components)
        scales = DataScales.from_subspaces(self.subspaces) if self.is_fitted else DataScales.from_shape(self.base.shape)
        defaults = asdict(self.settings_class.from_scales(scales, self._default_method()))
        if self.is_fitted:
            tuned = (self.subspaces.config.fitted_on or {}).get("tuned", {}).get(self.methods[0], {})
            defaults |= {name: value for name, value in tuned.items() if name in defaults}
        self.register_to_config(settings=defaults)
        for name in settings or {}:  # A saved pipeline may hold other methods' too, which it never read.
            check_choice("setting", name, defaults | KNOWN_SETTINGS)
        self._change_settings({name: value for name, value in (settings or {}).items() if name in defaults})

    @property
    def is_fitted(self) -> bool:
        """Whether it starts from class `subspaces` that were fitted on labelled images."""
        return issubclass(self.settings_class, LinearTermSettings)

    @property
    def classes(self) -> Classes:
        """A subclass with no `subspaces` gives its own."""
        return Classes.of_subspaces(self.subspaces.config)

    @property
    def memory_cost(self) -> int:  # type: ignore[override]
        return TAPPED_COST * self.unet.dtype.itemsize // 4 if reads_features(self.components) else 1

    def _default_method(self) -> str:
        return self.methods[0]

    def guidance_terms(self, target: Target, gain: float) -> list[Guidance]:
        """The default method for one batch, at `gain` times its fitted strength. The first is nearest the network."""
        raise NotImplementedError

    def _paper_term(self, target: Target, eta: float) -> Guidance:
        raise NotImplementedError

    def _logits(self, samples: Tensor) -> Tensor:
        """What the guidance takes clean `samples` for: `[batch, classes]`, and last any logit for none of them."""
        return self.subspaces.mixture(samples.device)(samples, self.settings.check_sigma).log_densities()

    def _sureness(self, logits: Tensor, target: Target, by_weight: bool) -> Tensor:
        return confidence(logits / self.settings.check_temperature, target, by_weight)

    def _confidence(self, samples: Tensor, target: Target, by_weight: bool = False) -> Tensor:
        return self._sureness(self._logits(samples), target, by_weight)

    def _check(self, target: Target, minimum: float) -> Check | None:
        check_number("min_confidence", minimum, high=1)
        settings = self.settings
        if self.is_fitted and settings.check_sigma is not None:
            return Check(lambda samples, rows: self._confidence(samples, target[rows]), minimum, settings.max_redraws)
        if minimum:
            raise ValueError(
                f"`min_confidence` is {minimum}, but this {type(self).__name__} has no confidence, which a fit "
                "calibrates on held-out images. Fit guidance with this release's `geoguide fit`, or leave it out."
            )
        return None

    def _windowed(self, term: Guidance) -> Guidance:
        return Interval(term, self.settings.guided_sigma_min, self.settings.guided_sigma_max)

    @property
    def class_names(self) -> list[str]:
        """The name of each class, in the order of their ids. A null class is left out, and so are numbers."""
        classes = self.classes
        return [name for index, name in enumerate(classes.names[: classes.num_classes]) if index != classes.null_id]

    @property
    def settings(self) -> Any:
        """The saved defaults, which `configure` changes. Inside a call, they are as they suit its number of steps."""
        pipeline, settings = _SETTINGS.get()
        return settings if pipeline is self else self._saved_settings()

    def _saved_settings(self) -> Any:
        return self.settings_class(**self.config["settings"])

    @contextmanager
    def _using(self, settings: Any) -> Iterator[None]:
        token = _SETTINGS.set((self, settings))
        try:
            yield
        finally:
            _SETTINGS.reset(token)

    def configure(self, **changes: Any) -> Self:
        """Change those fields of `settings` that `setting_names` lists, for later calls and saves."""
        for name in changes:
            check_choice("setting", name, self.setting_names)
        self._change_settings(changes)
        return self

    def _change_settings(self, changes: dict[str, Any]) -> None:
        settings = self.settings_class(**self.config["settings"] | {n: to_builtin(v) for n, v in changes.items()})
        check_choice("method", settings.method, self.methods)
        self.register_to_config(settings=asdict(settings))

    def check_call(self, method: str | None, num_inference_steps: int | None) -> tuple[str, int]:
        """A call's method and step count, with `None` taken from `settings`."""
        method = self.settings.method if method is None else method
        steps = self.settings.num_inference_steps if num_inference_steps is None else num_inference_steps
        check_choice("method", method, self.methods)
        check_count("num_inference_steps", steps, high=self.scheduler.config.num_train_timesteps)
        return method, steps

    def _prepare(
        self, target: Target, eta: float, method: str, steps: int, pace: Pace | None
    ) -> tuple[list[Level], list[Guidance], list[Guidance]]:
        """One batch's levels, what it does whatever the label, and its guidance terms."""
        device = target.class_ids.device
        if method == self.methods[0]:
            if self.is_fitted:
                levels, start = plan_from_gaussian(
                    self.scheduler, self.subspaces, self.settings, steps, device, not eta, pace
                )
            else:
                levels, start = plan_levels(self.scheduler, steps, device), []
            return levels, start, self.guidance_terms(target, saturate(eta)) if eta else []
        levels = plan_levels(self.scheduler, steps, device)
        if any(a.sigma <= b.sigma for a, b in pairwise(levels)):
            raise ValueError(f"{method} needs one network call a step, which {type(self.scheduler).__name__} exceeds.")
        return levels, [], [self._paper_term(target, eta)] if eta else []

    @torch.inference_mode(False)
    @torch.no_grad()
    def __call__(
        self,
        class_label: Labels | None,
        eta: float = 1.0,
        *,
        num_inference_steps: int | None = None,
        num_images_per_label: int = 1,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        callback_on_step_end: Callback | None = None,
        return_dict: bool = True,
        method: str | None = None,
        negative_label: Labels | None = None,
        guidance_interval: Sequence[float] | None = None,
        guidance_rescale: float = 0.0,
        max_batch_size: int | None = None,
        min_confidence: float | None = None,
    ) -> GuidedOutput | tuple[Any]:
        """Generate images of the given classes.

        Args:
            class_label: An id, a name, a blend such as `{"horse": 2, "deer": 1}`, or a sequence of these. With
                several attributes, `{"colour": "red", "shape": "round"}` asks for them together, and
                `{"contrast": 0.3}` asks for a number's value. `None` with a lone concept as `negative_label` asks for
                anything else.
            eta: 0 is unguided and 1 is the fitted strength; above that it levels off. One of the paper's own
                equations takes its absolute value instead.
            num_inference_steps: By default `settings.num_inference_steps`.
            num_images_per_label: Each label's images are adjacent in the output.
            generator: One generator, or one for each image.
            latents: The standard normal draw to start from, `[images, channels, height, width]`.
            output_type: `"pil"`; `"np"` (channels last) or `"pt"`, in [0, 1]; or `"latent"`, the raw samples.
                Vectors, bands and tables come in the data's units; in place of `"pil"`, as an array or a DataFrame.
            callback_on_step_end: Called with the pipeline, the step's index, its timestep and a dict of `"latents"`
                and `"denoised"`. It may return a dict with new `"latents"`.
            return_dict: Whether to return a `GuidedOutput` rather than a tuple of the images alone.
            method: One of `methods`; by default `settings.method`.
            negative_label: A class or classes that every image is steered away from.
            guidance_interval: `(low, high)`, the noise levels outside which nothing guides.
            guidance_rescale: From 0 to 1, how far each guided estimate returns to the unguided one's contrast.
            max_batch_size: How many images to make at once; by default `default_batch_size`, which bounds the memory.
                The callback, and a universal pipeline's loss, see each batch in turn.
            min_confidence: A less sure image is drawn again, up to `settings.max_redraws` times, and the surest is
                kept. 0 turns that off. By default `settings.min_confidence`; but 0 at `eta=0`, with `latents` or a
                callback, and for the paper's own equations; and at most 0.5 with fewer steps than the pipeline's.

        Returns:
            `images` in the order of the labels, and their `confidence`: for each, the probability that it shows what
            was asked for. That is `None` unless the guidance was fitted on labelled images.

        Example:
            >>> horse, ship = pipe(["horse", "ship"], eta=1.0).images
        """
        method, steps = self.check_call(method, num_inference_steps)
        eta = to_builtin(eta)
        check_request("num_images_per_label", num_images_per_label, len(as_list(class_label)), self.image_shape)
        check_number("eta", eta)
        limits = Limits(guidance_interval, guidance_rescale)
        target = self.classes.target(class_label, negative_label, num_images_per_label, self._execution_device)
        settings, pace, is_own = self._saved_settings(), None, self.is_fitted and method == self.methods[0]
        if is_own and getattr(self.scheduler, "is_default", False):
            settings, pace = paced(settings, steps)
        if min_confidence is None:
            is_plain = is_own and eta and latents is None and callback_on_step_end is None
            min_confidence = settings.min_confidence if is_plain else 0.0
            if pace is not None and steps < settings.num_inference_steps:
                min_confidence = min(min_confidence, HURRIED_CONFIDENCE)
        check = self._check(target, to_builtin(min_confidence))
        callback = partial(callback_on_step_end, self) if callback_on_step_end else None

        def sample_batch(rows: Tensor, noise: Tensor, generator: Any, progress: Progress) -> Tensor:
            levels, start, terms = self._prepare(target[rows], float(eta), method, steps, pace)
            guidance = Combined([*start, limits.apply(terms)])
            x = from_noise(guidance, levels, noise)
            return sample(self.base, guidance, levels, x, generator, progress, callback)

        with self._calling(), self._using(settings):
            return in_batches(
                self, sample_batch, len(target), max_batch_size, generator, latents, output_type, return_dict, check
            )

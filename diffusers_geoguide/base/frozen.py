"""A frozen base: its denoiser, its scheduler and any autoencoder, behind one interface."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, Self

import torch
from diffusers import DDPMScheduler
from torch import Tensor

from ..models.precision import GradientScale, has_bfloat16
from ..models.shapes import Shape
from ..process import (
    PURE_NOISE,
    Level,
    NoiseSchedule,
    denoised_to_output,
    output_to_denoised,
    per_sample,
    shrink_score,
    signal_scale,
    unshrink_score,
)
from .modes import GROUP_OFFLOAD, Network, weight_hooks
from .taps import join_features, tapped

LARGE_NETWORK = 5e9  # parameters times pixels; a smaller one gains little from bfloat16


class FrozenBase:
    """A view of a pipeline's components, which changes none of the networks. Each call or fit makes its own.

    A subclass says what differs in its family. `null_class` is the label that turns a network's conditioning off.
    """

    units: tuple[Any, Any] = 0.5, 0.5  # `data = offset + scale * sample`. As data, images run from 0 to 1.
    size_step = 1  # The network works on multiples of this size.

    def __init__(self, unet: Any, scheduler: Any, vae: Any = None, null_class: int | None = None) -> None:
        self.unet, self.scheduler, self.vae, self.null_class = unet, scheduler, vae, null_class
        self._tapped: Callable[..., Any] | None = None

    def with_scheduler(self, scheduler: Any) -> Self:
        return type(self)(self.unet, scheduler, self.vae, self.null_class)

    def to(self, device: torch.device) -> Self:
        """This moves the networks themselves."""
        return type(self)(self.unet.to(device), self.scheduler, self.vae and self.vae.to(device), self.null_class)

    def quickened(self, dtype: str | None = None) -> Self:
        """With a copy of the denoiser in `dtype`. By default that is bfloat16 where it is faster, or else no copy."""
        if dtype is None:
            is_large = self.unet.num_parameters() * math.prod(self.shape[1:]) >= LARGE_NETWORK
            is_plain = self.dtype == torch.float32 and not self.network.is_hooked
            dtype = "bfloat16" if is_large and is_plain and has_bfloat16(self.device) else self.precision
        if dtype == self.precision:
            return self
        unet = torch.nn.Module.to(copy.deepcopy(self.unet), getattr(torch, dtype))
        unet.to(memory_format=torch.channels_last)
        return type(self)(unet, self.scheduler, self.vae, self.null_class)

    @property
    def precision(self) -> str:
        """The name of `dtype`, as options and records spell it."""
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def network(self) -> Network:
        return Network(self.unet)

    @property
    def device(self) -> torch.device:
        return self.unet.device

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.unet.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """`(channels, height, width)` of the samples that it denoises, or `(size,)` for vectors."""
        size = self.unet.config.sample_size
        if size is None:
            raise ValueError("The base's `sample_size` is not set. Use `unet.register_to_config(sample_size=...)`.")
        return (self.unet.config.in_channels, *((size, size) if isinstance(size, int) else size))

    @property
    def image_shape(self) -> Shape:
        """The shape of what it draws, once decoded."""
        if self.vae is None:
            return Shape(self.shape)
        factor = 2 ** (len(self.vae.config.block_out_channels) - 1)
        return Shape((self.vae.config.in_channels, *(side * factor for side in self.shape[1:])))

    @property
    def width(self) -> int:
        """The channels of the network's first layer."""
        return self.unet.config.block_out_channels[0]

    @property
    def prediction_type(self) -> str:
        return self.scheduler.config["prediction_type"]

    @property
    def trained_lambda(self) -> float:
        return self.scheduler.config.get("trained_lambda", 0.0)

    def default_taps(self) -> list[str]:
        """The blocks whose activations know most about the class."""
        return []

    def early_taps(self) -> list[str]:
        """Those that know most about plain quantities, such as contrast."""
        return []

    def check(self) -> None:
        """Refuse a network that cannot be called at its own size, or at every timestep of the scheduler."""
        if any(side % self.size_step for side in self.shape[1:]):
            raise ValueError(
                f"The denoiser's `sample_size` is {'x'.join(map(str, self.shape[1:]))}, but it can only work on "
                f"multiples of {self.size_step}. Set the size that it was trained at, with "
                "`unet.register_to_config(sample_size=...)` or in config.json."
            )
        is_offloaded = self.network.is_hooked and GROUP_OFFLOAD in weight_hooks(self.unet)
        if is_offloaded and not self.unet._supports_group_offloading:
            raise ValueError(f"A {type(self.unet).__name__} does not work under group offload. Use model offload.")

    def check_trainable(self) -> None:
        if self.vae is not None:
            raise ValueError("Training goes on only from a diffusion UNet on pixels, not a latent model.")
        if weight_hooks(self.unet):
            raise ValueError("Training cannot go on under layerwise casting, which rounds each update away.")
        if self.unet.config.get("out_channels", self.shape[0]) != self.shape[0]:
            raise ValueError("This base also predicts its variance, which further training here would leave stale.")

    def check_has_density(self) -> None:
        if self.vae is not None:
            raise ValueError("This base is a latent model, which has no density of images to measure.")

    def _inputs(self, x: Tensor, sigma: Any, timestep: Tensor) -> tuple[Tensor, Tensor]:
        """The state and the time that the network reads for the noisy sample `x`."""
        return x * signal_scale(sigma), timestep

    def _time(self, timestep: Tensor, batch_size: int) -> Tensor:
        """In the form that the network takes."""
        return timestep

    def run(self, state: Tensor, timestep: Tensor, **conditions: Any) -> Tensor:
        """Call the network in its own precision, and answer in that of `state`."""
        if self.null_class is not None:
            conditions.setdefault("class_labels", state.new_full((len(state),), self.null_class, dtype=torch.long))
        scale, timestep = GradientScale(), self._time(timestep, len(state))
        with self.network.running() if self._tapped is None else nullcontext(self._tapped) as unet:
            return scale.output(unet(scale.input(state).to(self.dtype), timestep, **conditions).sample.to(state.dtype))

    def predict(self, x: Tensor, sigma: Any, timestep: Tensor, **conditions: Any) -> Tensor:
        """The raw output. `sigma` is a number, or a tensor that broadcasts against `x`."""
        return self.run(*self._inputs(x, sigma, timestep), **conditions)

    def denoise(self, x: Tensor, level: Level, **conditions: Any) -> Tensor:
        """The denoised estimate under the true score: any Fisher weight that it was trained with is taken out."""
        if self.trained_lambda and level.sigma > PURE_NOISE:
            # Taking the weight out multiplies the network's error by `sigma`, and the state is the same noise anyway.
            timestep = float(NoiseSchedule(self.scheduler.alphas_cumprod).sigma_to_timestep(PURE_NOISE))
            x = x * (signal_scale(level.sigma) / signal_scale(PURE_NOISE))
            level = Level(PURE_NOISE, level.sigma_next, x.new_full((), timestep))
        output, channels = self.predict(x, level.sigma, level.timestep, **conditions), x.shape[1]
        self._learned_variance = output[:, channels:].detach()
        denoised = output_to_denoised(output[:, :channels], x, level.sigma, self.prediction_type)
        return unshrink_score(denoised, x, self.trained_lambda)

    def to_output(self, denoised: Tensor, x: Tensor, level: Level, shrunk: bool) -> Tensor:
        """What the scheduler would have got from the last call, had its estimate been `denoised`.

        With `shrunk`, its score is over `1 + trained_lambda`, as the network's is. Stock schedulers need the true one.
        """
        denoised = shrink_score(denoised, x, self.trained_lambda if shrunk else 0.0)
        prediction = denoised_to_output(denoised, x, level.sigma, self.scheduler.config["prediction_type"])
        learned = isinstance(self.scheduler, DDPMScheduler) and self.scheduler.variance_type.startswith("learned")
        return torch.cat([prediction, self._learned_variance], dim=1) if learned else prediction

    def _save_memory(self, twin: Any, taps: Sequence[str]) -> None:
        """Have this private copy keep less for the gradient of its `taps`."""

    @contextmanager
    def tapped(self, taps: Sequence[str], grid: int, *, stop: bool = False) -> Iterator[dict[str, Tensor]]:
        """Lend the activations of the one call that the block makes, as `taps.tapped` does."""
        with self.network.running(private=True) as unet, tapped(unet, taps, grid, stop=stop) as features:
            if not (stop or self.network.is_hooked):
                self._save_memory(unet, taps)
            self._tapped = unet if stop else self.network.as_compiled(unet)  # A graph cannot end at an exception.
            try:
                yield features
            finally:
                self._tapped = None

    @torch.no_grad()
    def features(self, x: Tensor, sigmas: Tensor, timesteps: Tensor, taps: Sequence[str], grid: int) -> Tensor:
        """Those of noisy samples, each at its own level, from a pass that ends at the last tap."""
        with self.tapped(taps, grid, stop=True) as read:
            self.predict(x, per_sample(sigmas, x), timesteps)
        return join_features(read, taps)

    def encode(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """From [-1, 1] to a KL autoencoder's mean, or with a `generator` a draw; or a VQ one's unquantized latents."""
        if self.vae is None:
            return images
        with Network(self.vae).running() as vae:
            encoded = vae.encode(images.to(vae.dtype))
        if "latent_dist" not in encoded:
            latents = encoded.latents
        else:
            latents = encoded.latent_dist.mode() if generator is None else encoded.latent_dist.sample(generator)
        return self._finite(latents.float()) * self.vae.config.scaling_factor

    def decode(self, samples: Tensor) -> Tensor:
        """To the data's units, in which pictures run from 0 to 1."""
        if self.vae is not None:
            with Network(self.vae).running() as vae:
                samples = self._finite(vae.decode((samples / vae.config.scaling_factor).to(vae.dtype)).sample.float())
        offset, scale = (torch.as_tensor(part).to(samples) for part in self.units)
        return (offset + scale * samples).clamp(0, 1)

    def _finite(self, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise FloatingPointError(f"The autoencoder gave NaN or infinite values in {self.vae.dtype}.")
        return values

"""The pipelines that take no label."""

from typing import Any

import torch
from diffusers import ImagePipelineOutput, ModelMixin, SchedulerMixin
from torch import Tensor

from ..checks import check_choice, check_count
from ..formats import FORMAT_VERSION, check_format_version
from ..guidance.base import Combined
from ..models.denoiser import NetworkDenoiser
from ..models.scales import DataScales
from ..models.subspaces import ClassSubspaces
from .batch import OUTPUT_TYPES, batches, draw_noise, to_output
from .loop import sample
from .planning import plan_from_gaussian
from .saving import SavedPipeline
from .settings import Settings


class LabelFreePipeline(SavedPipeline):
    """The call that they share. A subclass says how noise becomes samples."""

    default_steps: int

    def __init__(self, format_version: int, **components: Any) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_modules(**components)
        self.register_to_config(format_version=FORMAT_VERSION)

    def _sample(self, noise: Tensor, steps: int, generator: Any) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def __call__(
        self,
        batch_size: int = 1,
        *,
        num_inference_steps: int | None = None,
        generator: torch.Generator | list[torch.Generator] | None = None,
        latents: Tensor | None = None,
        output_type: str = "pil",
        return_dict: bool = True,
        max_batch_size: int | None = None,
    ) -> ImagePipelineOutput | tuple[Any]:
        """Generate `batch_size` samples. The other arguments are those of a guided pipeline."""
        steps = self.default_steps if num_inference_steps is None else num_inference_steps
        check_count("batch_size", batch_size)
        check_count("num_inference_steps", steps, high=self.scheduler.config.num_train_timesteps)
        check_choice("output_type", output_type, OUTPUT_TYPES)
        size = self.default_batch_size if max_batch_size is None else max_batch_size
        check_count("max_batch_size", size)
        noise = draw_noise(self.unet, batch_size, latents, generator, self._execution_device)
        parts = [self._sample(noise[rows], steps, own) for rows, own in batches(batch_size, generator, size)]
        output = to_output(parts, self.unet, self.vae, output_type, return_dict)
        self.maybe_free_model_hooks()
        return output


class UnguidedPipeline(LabelFreePipeline):
    """Samples a diffusion model in few steps, from the Gaussian of its data. Made by `train_base` and `calibrate`."""

    default_steps = 10

    def __init__(
        self,
        unet: ModelMixin,
        scheduler: SchedulerMixin,
        subspaces: ClassSubspaces,
        format_version: int = FORMAT_VERSION,
        vae: ModelMixin | None = None,
    ) -> None:
        super().__init__(format_version, unet=unet, vae=vae, scheduler=scheduler, subspaces=subspaces)

    def _sample(self, noise: Tensor, steps: int, generator: Any) -> Tensor:
        settings = Settings.from_scales(DataScales.from_subspaces(self.subspaces), "")
        levels, start = plan_from_gaussian(self.scheduler, self.subspaces, settings, steps, noise.device, unguided=True)
        denoiser = NetworkDenoiser(self.unet, self.scheduler)
        return sample(denoiser, self.scheduler, Combined(start), levels, noise, generator, self.progress_bar)

"""The two ends of any pipeline's call: the noise it starts from, and the form of its samples."""

from typing import Any

import torch
from diffusers import ImagePipelineOutput, ModelMixin
from diffusers.utils import numpy_to_pil
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..checks import check_generators
from ..models.autoencoder import decode
from ..models.denoiser import data_units, sample_shape

OUTPUT_TYPES = ("pil", "np", "pt", "latent")


def draw_noise(unet: ModelMixin, count: int, latents: Tensor | None, generator: Any, device: torch.device) -> Tensor:
    """In float32 whatever the network's precision, so that a seed means one image."""
    check_generators(generator, count)
    shape = (count, *sample_shape(unet))
    if latents is None:
        return randn_tensor(shape, generator=generator, device=device, dtype=torch.float32)
    if latents.shape != shape:
        raise ValueError(f"`latents` has shape {tuple(latents.shape)}; this call and this base need {shape}.")
    return latents.to(device, torch.float32)


def _convert(samples: Tensor, unet: ModelMixin, output_type: str) -> Any:
    if output_type == "latent":
        return samples
    offset, scale = (part.to(samples) for part in data_units(unet))
    data = offset + scale * samples
    if data.ndim == 2:
        return data if output_type == "pt" else data.cpu().numpy()
    images = data.clamp(0, 1)
    if output_type == "pt":
        return images
    array = images.movedim(1, -1).cpu().numpy()
    return array if output_type == "np" else numpy_to_pil(array)


def to_output(
    samples: Tensor, unet: ModelMixin, vae: ModelMixin | None, output_type: str, return_dict: bool
) -> ImagePipelineOutput | tuple[Any]:
    if vae is not None and output_type != "latent":
        samples = decode(vae, samples)
    images = _convert(samples, unet, output_type)
    return ImagePipelineOutput(images=images) if return_dict else (images,)

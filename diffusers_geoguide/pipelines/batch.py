"""A batch of samples: its size, the noise it starts from, and the forms it is returned in."""

import math
from collections.abc import Sequence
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
# On a CPU, a default batch holds about this many values: 32 images of 32x32 in colour.
BATCH_VALUES, ACCELERATOR_GAIN, MAX_IMAGES = 32 * 3 * 32 * 32, 8, 256
# A gradient keeps the denoiser's activations: those up to its last tap, or all of them.
TAPPED_COST, BACKWARD_COST = 4, 8


def default_batch_size(shape: Sequence[int], device: torch.device, cost: int = 1) -> int:
    """`cost` is the memory of a sample, over that of a plain forward pass."""
    size = BATCH_VALUES * (1 if device.type == "cpu" else ACCELERATOR_GAIN) // (math.prod(shape) * cost)
    return max(1, size if len(shape) == 1 else min(size, MAX_IMAGES))


def draw_noise(unet: ModelMixin, count: int, latents: Tensor | None, generator: Any, device: torch.device) -> Tensor:
    """In float32 whatever the network's precision, so that a seed means one image."""
    check_generators(generator, count)
    shape = (count, *sample_shape(unet))
    if latents is None:
        return randn_tensor(shape, generator=generator, device=device, dtype=torch.float32)
    if latents.shape != shape:
        raise ValueError(f"`latents` has shape {tuple(latents.shape)}; this call and this base need {shape}.")
    return latents.to(device, torch.float32)


def to_uint8(images: Tensor) -> Tensor:
    """From [0, 1]."""
    return images.mul(255).round().byte()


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
    parts: Sequence[Tensor], unet: ModelMixin, vae: ModelMixin | None, output_type: str, return_dict: bool
) -> ImagePipelineOutput | tuple[Any]:
    if vae is not None and output_type != "latent":
        parts = [decode(vae, samples) for samples in parts]
    images = _convert(torch.cat(list(parts)), unet, output_type)
    return ImagePipelineOutput(images=images) if return_dict else (images,)

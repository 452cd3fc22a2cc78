"""Between images in [-1, 1] and a latent base's samples, scaled as `LDMPipeline` and `DiTPipeline` scale them."""

import torch
from diffusers import ModelMixin
from torch import Tensor

from .denoiser import sample_shape


def image_shape(unet: ModelMixin, vae: ModelMixin | None) -> tuple[int, ...]:
    """The shape of what a base draws, once decoded."""
    if vae is None:
        return sample_shape(unet)
    factor = 2 ** (len(vae.config.block_out_channels) - 1)
    return (vae.config.in_channels, *(side * factor for side in sample_shape(unet)[1:]))


def latent_channels(vae: ModelMixin) -> int:
    return vae.config.get("vq_embed_dim") or vae.config.latent_channels


def encode(vae: ModelMixin, images: Tensor, generator: torch.Generator) -> Tensor:
    """A draw from a KL autoencoder's posterior, or a VQ one's latents before they are quantized."""
    encoded = vae.encode(images.to(vae.dtype))
    latents = encoded.latent_dist.sample(generator) if "latent_dist" in encoded else encoded.latents
    return latents.float() * vae.config.scaling_factor


def decode(vae: ModelMixin, samples: Tensor) -> Tensor:
    images = vae.decode((samples / vae.config.scaling_factor).to(vae.dtype)).sample.float()
    if not images.isfinite().all():
        raise FloatingPointError(f"The autoencoder gave NaN or infinite values. Check its precision ({vae.dtype}).")
    return images

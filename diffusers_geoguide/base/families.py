"""Tell which family a base belongs to, and whether it can be guided. Nothing else asks what kind of network it is."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler

from ..models.shapes import BANDS_KEY
from ..schedulers.bridge import BridgeScheduler
from ..schedulers.ou import OUFlowScheduler
from .autoencoder import with_trained_scale
from .bands import BandsBase
from .dit import DiTBase
from .flow import FlowBase, flow_as_diffusion
from .frozen import FrozenBase
from .modes import uncompiled, why_unreadable
from .unet import UNetBase
from .vectors import VectorBase


@cache
def _as_flow(family: Any) -> type[FrozenBase]:
    return type(f"Flow{family.__name__}", (FlowBase, family), {})


def view(unet: Any, scheduler: Any, vae: Any = None, null_class: int | None = None) -> FrozenBase:
    """These components as they are."""
    family: Any = UNetBase
    if hasattr(unet, "units"):
        family = VectorBase
    elif hasattr(unet, "transformer_blocks"):
        family = DiTBase
    elif BANDS_KEY in getattr(unet, "config", ()):
        family = BandsBase
    return (_as_flow(family) if scheduler.config.get("flow_matching") else family)(unet, scheduler, vae, null_class)


def read_base(parts: Mapping[str, Any]) -> FrozenBase:
    """A base to fit on: the networks among `parts`, and a new scheduler of ours for their noise levels."""
    unet, scheduler, vae = uncompiled(parts["unet"]), parts["scheduler"], uncompiled(parts.get("vae"))
    shape, config = view(unet, scheduler).shape, unet.config
    if reason := why_unreadable(unet) or (vae and why_unreadable(vae)):
        raise ValueError(
            f"This base's weights are {reason}. Pass it without that, and save memory on the pipeline that you get."
        )
    if isinstance(scheduler, BridgeScheduler):
        raise ValueError("This base is a Schrödinger bridge, which has no score of the data to guide.")
    if config.get("num_class_embeds") or config.get("class_embed_type"):
        raise ValueError("This base is class-conditional. Guide it with ClassifierFreeGuidancePipeline.")
    written = config.get("out_channels") or shape[0]
    channels = shape[0] if vae is None else vae.config.get("vq_embed_dim") or vae.config.latent_channels
    if written not in (shape[0], 2 * shape[0]) or channels != shape[0]:
        raise ValueError(
            f"This base's denoiser reads {shape[0]} channels and writes {written}, for samples of {channels}. A base "
            "that is conditioned on another image cannot be guided."
        )
    if isinstance(scheduler, FlowMatchEulerDiscreteScheduler) and not scheduler.config.invert_sigmas:
        is_bounded = view(unet, scheduler).image_shape.is_picture and vae is None
        scheduler = flow_as_diffusion(scheduler.config.num_train_timesteps, is_bounded)
    base = view(unet.eval(), OUFlowScheduler.from_config(scheduler.config), vae and with_trained_scale(vae.eval()))
    base.check()
    return base

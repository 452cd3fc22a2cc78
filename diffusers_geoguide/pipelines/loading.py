"""Load a base, a saved pipeline of any kind, or the guidance that ships with the package."""

import os
from pathlib import Path
from typing import Any, TypeAlias

import torch
from diffusers import DiffusionPipeline

from ..checks import check_choice
from ..options import EXAMPLES
from ..schedulers.ou import OUFlowScheduler
from .base import GuidedPipeline
from .classifier import ClassifierGuidancePipeline
from .classifier_free import ClassifierFreeGuidancePipeline
from .gegm import GeGMPipeline
from .linear import LinearGuidancePipeline
from .saving import SavedPipeline, saved_class
from .trained import RECORD_FILE, load_trained
from .transport import TransportPipeline
from .unguided import UnguidedPipeline
from .universal import UniversalGuidancePipeline

Base: TypeAlias = str | os.PathLike[str] | DiffusionPipeline

PIPELINES: dict[str, type[SavedPipeline]] = {
    pipeline.__name__: pipeline
    for pipeline in (
        GeGMPipeline,
        LinearGuidancePipeline,
        ClassifierGuidancePipeline,
        ClassifierFreeGuidancePipeline,
        UniversalGuidancePipeline,
        UnguidedPipeline,
        TransportPipeline,
    )
}

EXAMPLE_FOLDER = Path(__file__).parents[1] / "bundled" / "cifar10"
EXAMPLE_BASE = "google/ddpm-cifar10-32"
# The manifold net reads this revision's activations, and would misread any other's.
EXAMPLE_REVISION = "267b167dc01f0e4e61923ea244e8b988f84deb80"


def is_ours(folder: str | os.PathLike[str]) -> bool:
    """Whether this package saved or trained what is in `folder`."""
    folder = Path(folder).expanduser()
    name = saved_class(folder)
    return name in PIPELINES or (name is not None and (folder / RECORD_FILE).is_file())


@torch.inference_mode(False)
def load_base(base: Base, **kwargs: Any) -> tuple[Any, OUFlowScheduler]:
    """The denoiser of an unconditional pixel-space pipeline, and a scheduler for its noise levels."""
    if isinstance(base, str | os.PathLike):
        load = load_pipeline if is_ours(base) else DiffusionPipeline.from_pretrained
        base = load(os.path.expanduser(base), use_safetensors=True, **kwargs)
    if not isinstance(base, DiffusionPipeline):
        raise TypeError(f"`base` is a {type(base).__name__}; give a Hub id, a folder or a pipeline.")
    if not isinstance(base, SavedPipeline) and set(base.components) != {"unet", "scheduler"}:
        raise ValueError(
            f"{type(base).__name__} has the components {sorted(base.components)}. The base must work on pixels with "
            "a `unet` and a `scheduler` alone, as DDPMPipeline does."
        )
    if isinstance(base, TransportPipeline):
        raise ValueError("This base is a flow-matching model or a bridge. Only a diffusion model can be used here.")
    if base.unet.config.get("num_class_embeds") or base.unet.config.get("class_embed_type"):
        raise ValueError("This base is class-conditional. Guide it with ClassifierFreeGuidancePipeline.")
    return base.unet.eval(), OUFlowScheduler.from_config(base.scheduler.config)


@torch.inference_mode(False)
def load_pipeline(folder: str | os.PathLike[str], **kwargs: Any) -> SavedPipeline:
    """The pipeline that was saved or trained in `folder`, whatever its class. `kwargs` go to `from_pretrained`."""
    folder = Path(folder).expanduser()
    name = saved_class(folder)
    if name is None:
        raise FileNotFoundError(f"{folder} is not a folder with a saved pipeline. Make one with `geoguide fit`.")
    if not is_ours(folder):
        raise ValueError(
            f"{folder} holds a {name}, which has no class guidance. Fit some with `geoguide fit`, or prepare it for "
            "unguided sampling with `geoguide calibrate`."
        )
    return (PIPELINES[name].from_pretrained if name in PIPELINES else load_trained)(folder, **kwargs)


def load_example(name: str = "cifar10", *, dtype: torch.dtype = torch.float32) -> GuidedPipeline:
    """Bundled CIFAR-10 guidance on its base from the Hub: `"cifar10"` is GeGM, `"cifar10-linear"` is linear."""
    check_choice("name", name, EXAMPLES)
    unet, _ = load_base(EXAMPLE_BASE, revision=EXAMPLE_REVISION, dtype=dtype)
    gegm = GeGMPipeline.from_pretrained(EXAMPLE_FOLDER, unet=unet, dtype=dtype)
    return gegm if name == "cifar10" else LinearGuidancePipeline(unet, gegm.scheduler, gegm.subspaces)

"""A batch of samples: its size, the noise it starts from, and the forms it is returned in."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers import ImagePipelineOutput
from diffusers.utils import numpy_to_pil
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from ..checks import check_choice, check_count, check_generators
from ..models.columns import to_frame
from ..models.shapes import Shape
from .redraws import Check

Progress = Callable[[Iterable[Any]], Iterable[Any]]
Decode = Callable[[Tensor, Tensor], Tensor]  # from samples, and their rows in the request

OUTPUT_TYPES = ("pil", "np", "pt", "latent")
# On a CPU, a default batch holds about this many values: 32 images of 32x32 in colour.
BATCH_VALUES, ACCELERATOR_GAIN, MAX_IMAGES = 32 * 3 * 32 * 32, 8, 256
# A gradient keeps the denoiser's activations: those up to its last tap, or all of them.
TAPPED_COST, BACKWARD_COST = 4, 8


@dataclass
class GuidedOutput(ImagePipelineOutput):
    """`images`, and for each the probability that it shows what was asked for, if the pipeline can tell."""

    confidence: np.ndarray | None = None


def default_batch_size(shape: Sequence[int], device: torch.device, cost: int = 1) -> int:
    """`cost` is the memory of a sample, over that of a plain forward pass.

    It is a power of two, as requests often are, so that they leave no small batch over.
    """
    fitting = BATCH_VALUES * (1 if device.type == "cpu" else ACCELERATOR_GAIN) / (math.prod(shape) * cost)
    size = 2 ** max(0, round(math.log2(fitting)))
    return size if len(shape) == 1 else min(size, MAX_IMAGES)


def _draw_noise(shape: tuple[int, ...], latents: Tensor | None, generator: Any, device: torch.device) -> Tensor:
    """In float32 whatever the network's precision, so that a seed means one image."""
    if latents is None:
        return randn_tensor(shape, generator=generator, device=device, dtype=torch.float32)
    if latents.shape != shape:
        raise ValueError(f"`latents` has shape {tuple(latents.shape)}; this call and this base need {shape}.")
    return latents.to(device, torch.float32)


def to_uint8(images: Tensor) -> Tensor:
    """From [0, 1]."""
    return images.mul(255).round().byte()


def _format(samples: Tensor, size: int, decode: Decode, output_type: str, shape: Shape) -> Any:
    """The samples are converted a batch at a time, so that no working copy of them all is made."""
    if output_type == "latent":
        return samples
    parts = map(decode, samples.split(size), torch.arange(len(samples)).split(size), strict=False)
    if output_type == "pt":
        return torch.cat(list(parts))
    arrays = (part.movedim(1, -1).cpu().numpy() for part in parts)
    if output_type == "pil" and shape.is_picture:
        return [picture for array in arrays for picture in numpy_to_pil(array)]
    values = np.concatenate([array.astype(shape.bands.dtype) if shape.bands else array for array in arrays])
    return to_frame(values, shape.columns) if output_type == "pil" and shape.columns else values


def in_batches(
    pipeline: Any,
    sample: Callable[[Tensor, Tensor, Any, Progress], Tensor],
    count: int,
    max_batch_size: int | None,
    generator: torch.Generator | list[torch.Generator] | None,
    latents: Tensor | None,
    output_type: str,
    return_dict: bool,
    check: Check | None = None,
    decode: Decode | None = None,
) -> GuidedOutput | tuple[Any]:
    """Make a request's output. `sample` takes a batch's rows, noise and generators, and a wrapper for its steps."""
    size = pipeline.default_batch_size if max_batch_size is None else max_batch_size
    check_count("max_batch_size", size)
    check_choice("output_type", output_type, OUTPUT_TYPES)
    check_generators(generator, count)

    def draw(rows: Tensor, latents: Tensor | None = None) -> Tensor:
        def own(chosen: Tensor) -> Any:
            return [generator[row] for row in chosen.tolist()] if isinstance(generator, list) else generator

        noise = _draw_noise((len(rows), *pipeline.base.shape), latents, own(rows), pipeline._execution_device)
        # There is one bar: of the steps, or of the batches if there are several.
        outer, inner = (pipeline.progress_bar, iter) if len(rows) > size else (iter, pipeline.progress_bar)
        samples = torch.empty_like(noise)
        for start in outer(range(0, len(rows), size)):
            part = slice(start, start + size)
            samples[part] = sample(rows[part], noise[part], own(rows[part]), inner)
        return samples

    samples = draw(torch.arange(count), latents)
    is_checked = check is not None and (return_dict or torch.as_tensor(check.minimum).any())
    confidence = check.apply(samples, draw, size) if check and is_checked else None
    base = pipeline.base
    images = _format(samples, size, decode or (lambda part, _: base.decode(part)), output_type, base.image_shape)
    return GuidedOutput(images, None if confidence is None else confidence.numpy()) if return_dict else (images,)

"""A new denoiser, sized to the data."""

import math
from collections.abc import Sequence

from diffusers import UNet2DModel
from diffusers.models.resnet import ResnetBlock2D
from torch import nn

# Larger images are scaled down to this side unless a resolution is asked for, and no side may exceed the limit.
DEFAULT_SIDE, MAX_SIDE = 64, 512
# The UNet halves an image until its shorter side is at most this.
LOWEST_SIDE = 8


def _halvings(size: Sequence[int]) -> int:
    return max(1, math.ceil(math.log2(min(size) / LOWEST_SIDE)))


def _nearest_valid(size: Sequence[float]) -> tuple[int, ...]:
    rounded = [max(4, round(side)) for side in size]
    step = 2 ** _halvings(rounded)
    return tuple(step * round(side / step) for side in rounded)


def image_size(native: Sequence[int], resolution: Sequence[int] | None) -> tuple[int, ...]:
    """The `(height, width)` to train at: `resolution`, or else the valid size that is nearest the images' own."""
    if resolution is None:
        return _nearest_valid([side * min(1, DEFAULT_SIDE / max(native)) for side in native])
    size = resolution[0], resolution[-1]
    if max(size) > MAX_SIDE:
        raise ValueError(f"`resolution` is {max(size)}; the limit is {MAX_SIDE}.")
    if size != (valid := _nearest_valid(size)):
        raise ValueError(
            f"A UNet cannot halve {size[0]}x{size[1]} images evenly. The nearest valid `resolution` is "
            f"{valid[0]} {valid[1]}."
        )
    return size


def sized_unet(shape: Sequence[int], width: int | None, num_class_embeds: int | None) -> UNet2DModel:
    """For samples of `shape`, with `width` channels at full size and attention only at the lowest."""
    channels, *size = shape
    levels = _halvings(size) + 1
    width = width or (32 if min(size) <= 32 else 64)
    unet = UNet2DModel(
        sample_size=size[0] if size[0] == size[1] else tuple(size),
        in_channels=channels,
        out_channels=channels,
        block_out_channels=tuple(width * (1 if level == 0 else 2 if level < 3 else 4) for level in range(levels)),
        down_block_types=("DownBlock2D",) * levels,
        up_block_types=("UpBlock2D",) * levels,
        layers_per_block=1 if min(size) <= 32 else 2,
        norm_num_groups=8,
        attention_head_dim=width,
        num_class_embeds=num_class_embeds,
    )
    # Each residual block starts as its shortcut, which lets training take a high rate from the start.
    for last in [unet.conv_out, *(block.conv2 for block in unet.modules() if isinstance(block, ResnetBlock2D))]:
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)
    return unet

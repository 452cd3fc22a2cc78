"""Read a frozen denoiser's activations. A tap is the name of a block; its features are its channels' means.

With a `grid` above 1 the means are taken in each of `grid**2` parts of the picture, and so keep some position.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn

# The tap on the network's input, whose means are always taken on this grid. They say where things are.
SAMPLE, SAMPLE_GRID = "sample", 4


class _TapsRead(Exception):
    """Ends a forward pass that is wanted only for its features."""


def _windows(side: int, count: int) -> list[slice]:
    return [slice(index * side // count, -(-(index + 1) * side // count)) for index in range(count)]


def _pool(output: Tensor, grid: int) -> Tensor:
    """From `[batch, channels, height, width]`, or a transformer's `[batch, tokens, channels]`, cut in bands."""
    maps, cells = (output.mT.unsqueeze(3), (grid**2, 1)) if output.ndim == 3 else (output, (grid, grid))
    maps = maps.float()
    if not any(side % count for side, count in zip(maps.shape[2:], cells, strict=True)):
        return nn.functional.adaptive_avg_pool2d(maps, cells).flatten(1)
    # The same overlapping windows, which an Apple GPU's own pooling refuses.
    rows, columns = map(_windows, maps.shape[2:], cells, strict=False)
    return torch.stack([maps[:, :, row, column].mean((2, 3)) for row in rows for column in columns], dim=2).flatten(1)


@contextmanager
def tapped(unet: nn.Module, taps: Sequence[str], grid: int, *, stop: bool = False) -> Iterator[dict[str, Tensor]]:
    """Collect each tap's features, `[batch, channels * grid**2]`, from one forward pass of a private `unet`.

    Autograd stops recording after the last tap. With `stop`, the pass itself ends there.
    """
    features: dict[str, Tensor] = {}

    def read(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            raise ValueError(f"Block {name!r} cannot be tapped: it does not return one feature map.")
        features[name] = _pool(output, grid)
        if len(features) == len(taps):
            if stop:
                raise _TapsRead
            torch.set_grad_enabled(False)

    def read_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        features[SAMPLE] = _pool(inputs[0], SAMPLE_GRID)

    with ExitStack() as stack, suppress(_TapsRead):
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        for name in taps:
            if name == SAMPLE:
                stack.enter_context(unet.register_forward_pre_hook(read_input))
            else:
                stack.enter_context(unet.get_submodule(name).register_forward_hook(partial(read, name)))
        yield features


def join_features(features: dict[str, Tensor], taps: Sequence[str]) -> Tensor:
    if missing := [name for name in taps if name not in features]:
        raise ValueError(f"Blocks {missing} cannot be tapped: the denoiser does not call them.")
    return torch.cat([features[name] for name in taps], dim=1)

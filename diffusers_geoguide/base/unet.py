"""A `UNet2DModel`, or a network of the user's that is called as one."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from diffusers import UNet2DModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .frozen import FrozenBase
from .modes import uncompiled

RECOMPUTED_PIXELS = 128 * 128


class UNetBase(FrozenBase):
    @property
    def size_step(self) -> int:  # type: ignore[override]
        is_stock = isinstance(uncompiled(self.unet), UNet2DModel)
        return 2 ** (len(self.unet.config.block_out_channels) - 1) if is_stock else 1

    @property
    def _embedding(self) -> str:
        """Only a `"positional"` one is defined at every level: `"learned"` is a table, and `"fourier"` takes a log."""
        return self.unet.config.get("time_embedding_type", "positional")

    def _time(self, timestep: Tensor, batch_size: int) -> Tensor:
        if self._embedding == "learned":
            return timestep.float().round().long()
        return timestep.clamp(min=1) if self._embedding == "fourier" else timestep

    def _resnets(self, block: str) -> list[str]:
        return [name for name, _ in self.unet.named_modules() if name.rpartition(".")[0] == f"{block}.resnets"]

    def default_taps(self) -> list[str]:
        """Those of the two lowest resolutions."""
        down, up = (len(getattr(self.unet, name, ())) for name in ("down_blocks", "up_blocks"))
        taps = [name for index in range(max(down - 2, 0), down) for name in self._resnets(f"down_blocks.{index}")[-1:]]
        taps += ["mid_block"] if "mid_block" in dict(self.unet.named_modules()) else []
        # Of three levels, the middle one's way up would double the cost of a gradient, for about a point of accuracy.
        rising = 1 if up == 3 else min(up, 2)
        return taps + [name for index in range(rising) for name in self._resnets(f"up_blocks.{index}")]

    def early_taps(self) -> list[str]:
        return [name for index in range(2) for name in self._resnets(f"down_blocks.{index}")]

    def _save_memory(self, twin: Any, taps: Sequence[str]) -> None:
        """The blocks at high resolution hold nearly all of it, so the backward pass computes their insides again."""
        for index, block in enumerate(getattr(twin, "down_blocks", ())):
            is_tapped = any(f"{tap}.".startswith(f"down_blocks.{index}.") for tap in taps)
            if math.prod(self.shape[1:]) >= RECOMPUTED_PIXELS * 4**index and not is_tapped:
                for part in getattr(block, "resnets", ()):
                    part.forward = partial(
                        checkpoint, type(part).forward, part, use_reentrant=False, preserve_rng_state=False
                    )

    def check(self) -> None:
        super().check()
        own, needed = self.unet.config.get("num_train_timesteps"), self.scheduler.config.num_train_timesteps
        if self._embedding == "learned" and own < needed:
            raise ValueError(
                f"The denoiser's learned time embedding has {own} timesteps, and the scheduler has {needed}. Use the "
                "scheduler that it was trained with."
            )

    def check_trainable(self) -> None:
        super().check_trainable()
        if self._embedding == "fourier":
            raise ValueError("This base's fourier time embedding is undefined at timestep 0, so it cannot be trained.")

    def check_has_density(self) -> None:
        super().check_has_density()
        if self._embedding != "positional":
            raise ValueError(
                f"This base's {self._embedding} time embedding is not defined at every noise level, and the flow "
                "passes through them all. Only a base with a positional one can be measured."
            )

"""Activation steering as in NA-RFM (Wang, Belkin and Wang, arXiv 2602.11395).

A recursive feature machine finds one direction for each class in a block's activations at low noise. Sampling adds it
there, and amplifies the change that this makes, as classifier-free guidance does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from diffusers_geoguide import Guidance
from diffusers_geoguide.base.frozen import FrozenBase
from diffusers_geoguide.data.labelled import LabelledImages
from diffusers_geoguide.guidance.base import Denoiser
from diffusers_geoguide.labels.target import Target
from diffusers_geoguide.process import Level, per_sample

SIGMA, RANK, ROUNDS, RIDGE, DIRECTIONS = 0.21, 1024, 3, 1e-3, 3


def _read(base: FrozenBase, block: str, images: LabelledImages) -> Tensor:
    outputs: list[Tensor] = []
    timestep, sigma = (part[0] for part in base.scheduler.schedule.snap(torch.tensor([SIGMA])))
    with base.unet.get_submodule(block).register_forward_hook(lambda *call: outputs.append(call[2].float())):
        for rows in torch.arange(len(images)).split(128):
            clean = images.samples(rows, base.device)
            base.predict(clean + sigma * torch.randn_like(clean), float(sigma), timestep.to(base.device))
    return torch.cat(outputs)


def _direction(points: Tensor, is_member: Tensor) -> Tensor:
    """Kernel regression of `is_member`, in the metric of its own gradients' average outer product, a few times over."""
    root, targets = torch.eye(points.shape[1]).to(points), is_member.float() - is_member.float().mean()
    for _ in range(ROUNDS):
        mapped = points @ root
        distances = torch.cdist(mapped, mapped).fill_diagonal_(0)
        kernel = (-distances / distances.mean()).exp()
        weights = torch.linalg.solve(kernel + RIDGE * torch.eye(len(points)).to(points), targets)
        pulls = (kernel * weights / distances).nan_to_num(0, 0, 0)
        gradients = (pulls @ mapped - pulls.sum(1, keepdim=True) * mapped) @ root.T
        gradients -= gradients.mean(0)
        values, vectors = torch.linalg.eigh((gradients.T @ gradients).double())
        root = (vectors * (values / values[-1]).clamp(min=0).sqrt()).float()
    leading = vectors[:, -DIRECTIONS:].float()
    return leading @ (values[-DIRECTIONS:].float() * (targets @ points @ leading).sign())


@torch.no_grad()
def find_directions(base: FrozenBase, block: str, images: LabelledImages) -> Tensor:
    """Of unit length, `[classes, channels, height, width]`."""
    activations = _read(base, block, images)
    flat = activations.flatten(1) - activations.flatten(1).mean(0)
    basis = torch.svd_lowrank(flat, min(RANK, len(flat) // 4))[2]
    points, labels = flat @ basis, images.labels.to(flat.device)
    found = torch.stack([basis @ _direction(points, labels == label) for label in range(len(images.class_names))])
    return nn.functional.normalize(found).view(-1, *activations.shape[1:])


@dataclass
class Steering(Guidance):
    block: nn.Module
    directions: Tensor
    target: Target
    strength: float
    amplification: float

    def _steer(self, block: nn.Module, inputs: object, output: Tensor) -> Tensor:
        size = per_sample(output.float().flatten(1).norm(dim=1), output)
        return output + (self.strength * size * self.directions[self.target.columns[0]]).to(output)

    def denoise(self, denoiser: Denoiser, x: Tensor, level: Level) -> Tensor:
        with self.block.register_forward_hook(self._steer):
            steered = denoiser(x, level)
        return steered if self.amplification == 1 else denoiser(x, level).lerp(steered, self.amplification)

"""Fine-tune a class embedding for classifier-free guidance, with DiffFit's few other weights (arXiv 2304.06648)."""

import time

import torch
from diffusers import UNet2DModel
from torch import nn

from diffusers_geoguide.base.frozen import FrozenBase
from diffusers_geoguide.data.labelled import LabelledImages
from diffusers_geoguide.process import output_to_denoised, per_sample, signal_scale, unshrink_score
from diffusers_geoguide.training.recipes import model_arguments

LABEL_DROPOUT = 0.1
LOG_SIGMA_STD = 0.9
# The rates of the biases, the norms and the blocks' scales, and of the projections of the time, over the embedding's.
SCALE_RATE, PROJECTION_RATE = 0.02, 0.002


class _Scaled(nn.Module):
    """A residual branch's last layer, with a learned factor on each channel."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.layer, self.scale = layer, nn.Parameter(torch.ones(layer.out_channels, 1, 1))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.layer(hidden) * self.scale.to(hidden.dtype)

    def merged(self) -> nn.Conv2d:
        """The same in one layer, so that sampling pays nothing for it."""
        assert self.layer.bias is not None
        self.layer.weight.data *= self.scale.data[..., None]
        self.layer.bias.data *= self.scale.data.flatten()
        return self.layer


def fine_tune(
    base: FrozenBase, images: LabelledImages, rate: float, batch_size: int, level: float, flips: bool, seconds: float
) -> UNet2DModel:
    """A conditional copy of the UNet, whose null class is last, trained for `seconds` about this noise `level`."""
    null, device = len(images.class_names), base.device
    unet = UNet2DModel(**model_arguments(base.unet) | {"num_class_embeds": null + 1})
    table = torch.zeros_like(unet.class_embedding.weight)
    unet.load_state_dict(base.unet.state_dict() | {"class_embedding.weight": table})
    blocks = [block for block in unet.modules() if hasattr(block, "conv2")]
    for block in blocks:
        block.conv2 = _Scaled(block.conv2)
    weights = dict(unet.to(device).requires_grad_(False).named_parameters())
    groups = {
        1.0: [unet.class_embedding.weight],
        SCALE_RATE: [weight for name, weight in weights.items() if weight.ndim == 1 or name.endswith("scale")],
        PROJECTION_RATE: [weight for name, weight in weights.items() if name.endswith("time_emb_proj.weight")],
    }
    optimizer = torch.optim.Adam([{"params": [w.requires_grad_() for w in group]} for group in groups.values()])
    started = time.monotonic()
    while (share := (time.monotonic() - started) / seconds) < 1:
        for group, factor in zip(optimizer.param_groups, groups, strict=True):
            group["lr"] = rate * factor * min(20 * share + 0.05, 1 - share)
        rows, wanted = torch.randint(len(images), (batch_size,)), LOG_SIGMA_STD * torch.randn(batch_size)
        labels = images.labels[rows].masked_fill(torch.rand(batch_size) < LABEL_DROPOUT, null).to(device)
        timesteps, sigmas = (s.to(device) for s in base.scheduler.schedule.snap(wanted.exp() * level))
        clean = images.samples(rows, device, flips)
        sigma = per_sample(sigmas, clean)
        x = clean + sigma * torch.randn_like(clean)
        with torch.autocast(device.type, base.dtype, enabled=base.dtype != torch.float32):
            output = unet(x * signal_scale(sigma), timesteps, labels).sample.float()
        denoised = unshrink_score(output_to_denoised(output, x, sigma, base.prediction_type), x, base.trained_lambda)
        ((denoised - clean).square() * (1 + 1 / sigma)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for block in blocks:
        block.conv2 = block.conv2.merged()
    return unet.type(base.dtype).eval()

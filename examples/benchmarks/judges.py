"""Features to judge by: DINOv2's, a ResNet's, or those of a small net that is trained here on real images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from diffusers_geoguide import Evaluator
from diffusers_geoguide.data.labelled import LabelledImages
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.options import DataOptions

STEPS, BATCH_SIZE = 1200, 64


def train_features(images: LabelledImages) -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for before, after in (images.shape[0], 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(after), nn.ReLU()]
    features = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(128), nn.ReLU())
    net = nn.Sequential(features, nn.Linear(128, len(images.class_names)))

    def loss(rows: Tensor) -> Tensor:
        return nn.functional.cross_entropy(net(images.pixels(rows) / 255), images.labels[rows])

    loss(torch.arange(2))  # This gives the lazy layer its size.
    optimizer = torch.optim.AdamW(net.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    for rows in torch.randint(len(images), (STEPS, BATCH_SIZE)):
        loss(rows).backward()
        optimizer.step()
        rates.step()
        optimizer.zero_grad()
    return features.eval()


class ResNetFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained("microsoft/resnet-50", use_safetensors=True)

    def forward(self, images: Tensor) -> Tensor:
        mean, std = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        resized = nn.functional.interpolate(images, (224, 224), mode="bicubic", antialias=True).clamp(0, 1)
        return self.model((resized - mean) / std).pooler_output.flatten(1)


def make_evaluator(dataset: str, shape: Sequence[int], judge: str, num_reference: int, **options: Any) -> Evaluator:
    """It knows all of the data's classes. `judge` is "dinov2", "resnet" or "small"."""
    real = load_labelled_images(dataset, shape, DataOptions(), max_images=60_000 if judge == "small" else 100, seed=0)
    extractor = train_features(real) if judge == "small" else ResNetFeatures() if judge == "resnet" else None
    return Evaluator(dataset, real.class_names, shape, extractor, num_reference=num_reference, **options)

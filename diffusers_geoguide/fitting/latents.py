"""Data as a base's denoiser sees it: in its units, or encoded by its autoencoder."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..base.frozen import FrozenBase
from ..data.samples import Samples
from ..data.store import Store
from ..sampling.batch import default_batch_size, to_uint8


@torch.no_grad()
def for_denoiser[Data: Samples](data: Data, base: FrozenBase, generator: torch.Generator, progress: bool) -> Data:
    if base.vae is None:
        return data.for_base(base)
    images = Samples(store=data.store, rows=torch.arange(len(data.store)))
    batches = images.rows.split(default_batch_size(images.shape, base.device))
    shown = tqdm(batches, "Encoding", unit="batch", disable=not progress)
    latents = (base.encode(images.samples(rows, base.device), generator).cpu().numpy() for rows in shown)
    store = Store((len(images), *base.shape), np.float32, latents)
    return replace(data, store=store).in_units(0.0, 1.0)


def as_data(samples: Tensor, base: FrozenBase) -> Samples:
    """The denoiser's own samples, stored as `for_denoiser` stores real ones."""
    rows = torch.arange(len(samples))
    if base.vae is not None:
        return Samples(store=Store.of(samples.cpu().numpy()), rows=rows).in_units(0.0, 1.0)
    data = base.decode(samples)
    store = to_uint8(data) if base.image_shape.is_picture else data
    return Samples(store=Store.of(store.cpu().numpy()), rows=rows).for_base(base)

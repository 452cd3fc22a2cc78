"""From pictures in any form to features, shared between processes, and cached for the reference set."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import broadcast_object_list, gather_object
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..checks import to_builtin
from ..data.frames import match_columns
from ..data.labelled import LabelledImages
from ..distributed import process_state
from ..models.shapes import Shape
from ..pictures.decoding import decode
from ..pictures.depth import Scale
from ..pictures.notes import Notes
from ..pictures.reading import read_images, to_picture
from ..sampling.batch import to_uint8
from .extractors import Extractor

BATCH_SIZE = 32


def as_vectors(vectors: Any, shape: Sequence[int]) -> NDArray:
    """float64 `[vectors, size]` from an array, a tensor, a table or a sequence of rows."""
    if isinstance(vectors, pd.DataFrame):
        names, table = [column.name for column in Shape.of(shape).columns], vectors.rename(columns=str)
        vectors = (table[match_columns(names, list(table))] if names else table).to_numpy(object).tolist()
    expected = f"give an array or a tensor of shape (count, {shape[0]})"
    try:
        values = torch.stack([torch.as_tensor(to_builtin(row), dtype=torch.float64) for row in vectors]).numpy()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The reference holds vectors, so {expected}. {error}") from error
    if values.shape[1:] != tuple(shape):
        raise ValueError(f"The vectors have shape {values.shape}; {expected}.")
    if not np.isfinite(values).all():
        raise ValueError("The vectors hold NaN or infinite values; give finite ones.")
    return values


def _needs_range(records: Sequence[Any], pixel_range: Sequence[float]) -> bool:
    """Samples are usually 8-bit files, which have their own scale even where the real pictures need a range."""
    scale = Scale(pixel_range)
    for record in records:
        with suppress(Exception):  # `read_images` names every fault.
            to_picture(decode(record, None), scale)
        if scale.seen:
            return True
    return False


def as_pixels(images: Any, shape: Sequence[int], pixel_range: Sequence[float] | None = None) -> Tensor:
    """uint8 `[images, *shape]` from paths, PIL images, an array (channels last) or a tensor (channels first)."""
    if not isinstance(images, Tensor | np.ndarray) and isinstance(images[0], Tensor | np.ndarray):
        images = torch.stack(list(images)) if isinstance(images[0], Tensor) else np.stack(images)
    if isinstance(images, np.ndarray):
        images = torch.tensor(images[..., None] if images.ndim == 3 else images).movedim(-1, 1)
    bands = Shape.of(shape).bands
    if bands and not isinstance(images, Tensor):
        raise ValueError("The reference holds arrays of bands, so give an array or a tensor, in the data's units.")
    if not isinstance(images, Tensor):
        paths = (os.fspath(image) if isinstance(image, os.PathLike) else image for image in images)
        records = [{"path": path, "bytes": None} if isinstance(path, str) else path for path in paths]
        span = pixel_range if pixel_range and _needs_range(records, pixel_range) else None
        return torch.from_numpy(np.stack([*read_images(enumerate(records), shape, span, Notes())]))
    if images.shape[1:] != tuple(shape):
        raise ValueError(f"The images have shape {tuple(images.shape[1:])}, and the reference has {tuple(shape)}.")
    if bands:
        if not images.double().isfinite().all():
            raise ValueError("The images hold NaN or infinite values; give finite ones.")
        return bands.to_bytes(images.cpu().double())
    if images.dtype == torch.uint8:
        return images.cpu()
    if not (images.is_floating_point() and images.min() >= 0 and images.max() <= 1):
        raise ValueError(
            f"These {images.dtype} images run from {images.min()} to {images.max()}; give uint8 or [0, 1]."
        )
    return to_uint8(images.float()).cpu()


class ByThreeBands(torch.nn.Module):
    """An extractor of pictures, shown the bands three at a time so that none is passed over."""

    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.extractor = extractor

    def forward(self, images: Tensor) -> Tensor:
        count = images.shape[1]
        groups = torch.arange(count + -count % 3).clamp(max=count - 1).split(3)
        return torch.cat([self.extractor(images[:, group]) for group in groups], dim=1)


def own_share(count: int) -> range:
    """This process's part of `count` items. The parts are adjacent, so gathering them keeps the order."""
    state = process_state()
    return range(
        count * state.process_index // state.num_processes, count * (state.process_index + 1) // state.num_processes
    )


@torch.no_grad()
def extract(extractor: Extractor, pixels: Callable[[Tensor], Tensor], count: int, progress: bool) -> Tensor:
    """The features of `count` images, which `pixels(indices)` reads, on every process."""
    share, device, parts = own_share(count), process_state().device, []
    with tqdm(total=len(share), desc="Extracting features", unit="image", disable=not progress) as bar:
        for start in range(0, len(share), BATCH_SIZE):
            batch = pixels(torch.tensor(share[start : start + BATCH_SIZE]))
            features = torch.as_tensor(extractor(batch.to(device) / 255))
            if features.ndim != 2 or len(features) != len(batch):
                raise ValueError(f"The extractor gave shape {tuple(features.shape)}; expected ({len(batch)}, size).")
            parts.append(features.to("cpu", torch.float32, copy=True))  # A view would keep all that it was cut from.
            bar.update(len(batch))
    features = torch.cat(gather_object(parts))
    if not features.isfinite().all():
        raise FloatingPointError("The extractor gave NaN or infinite features.")
    return features


def reference_features(extractor: Extractor, name: str, images: LabelledImages, cache: Path, progress: bool) -> Tensor:
    """As `extract`, cached by the pixels. A name cannot vouch for weights, so a few images are always read afresh."""
    digest = hashlib.sha256(f"{name} {images.shape}{images.shape.bands or ''} {images.store.digest()}".encode())
    path = cache / f"{digest.hexdigest()}.safetensors"
    bands = images.shape.bands

    def pixels(indices: Tensor) -> Tensor:
        return bands.to_bytes(images.pixels(indices)) if bands else images.pixels(indices)

    fresh = extract(extractor, pixels, min(8, len(images)), progress=False)
    main = process_state().is_main_process
    (cached,) = broadcast_object_list([load_file(path)["features"] if main and path.is_file() else None])
    if (
        cached is not None
        and cached.shape[1] == fresh.shape[1]
        and (cached[: len(fresh)] - fresh).norm() <= 1e-3 * fresh.norm()
    ):
        return cached
    features = extract(extractor, pixels, len(images), progress)
    if main:
        with tempfile.TemporaryDirectory(dir=cache) as staging:
            save_file({"features": features}, Path(staging, path.name))
            Path(staging, path.name).replace(path)
    return features

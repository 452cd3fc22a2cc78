"""Arrays of images whose values are measurements, and keep their bands and their units."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from ..models.shapes import Bands, Shape
from ..pictures.decoding import from_array
from ..pictures.notes import Notes


def leads_with_bands(shape: Sequence[int]) -> bool:
    """Whether an image of three axes is evidently `(bands, height, width)`."""
    return shape[0] != shape[1] == shape[2] > 4 or shape[0] <= 4 < min(shape[1:])


def as_array(entry: Any, notes: Notes) -> NDArray | None:
    """`[height, width, bands]`, if a data set's `entry` is an array and not a picture's file."""
    if isinstance(entry, dict) and (entry["bytes"] or b"").startswith(b"\x93NUMPY"):
        entry = np.load(io.BytesIO(entry["bytes"]), allow_pickle=False)
    if not isinstance(entry, np.ndarray) or entry.ndim not in (2, 3) or entry.dtype.kind not in "buif":
        return None
    is_turned = entry.ndim == 3 and not notes.are_arrays and leads_with_bands(entry.shape)
    return np.moveaxis(entry, 0, -1) if is_turned else np.atleast_3d(entry)


def array_shape(image: NDArray, notes: Notes, has_range: bool) -> Shape | None:
    """That of a base for images like this one, or `None` if they are read as grey or colour pictures are."""
    height, width, count = image.shape
    if not notes.are_arrays:  # Lists keep no type, so a data set's column holds pictures if it can.
        try:
            from_array(image)
            return None
        except ValueError:
            pass
    elif count in (1, 3) and (has_range or image.dtype.name in ("uint8", "bool")):
        return None
    is_picture = count == 4 and image.dtype == np.uint8
    return Shape((count, height, width), bands=None if is_picture else Bands(image.dtype.name))


def _resized(image: NDArray, size: Sequence[int]) -> NDArray:
    """`[bands, height, width]`, scaled to cover `size` and cropped about the centre. No value leaves its range."""
    planes, own = np.moveaxis(image, -1, 0), image.shape[:2]
    zoom = max(size[0] / own[0], size[1] / own[1])
    if zoom != 1:
        cover = [max(side, round(zoom * before)) for side, before in zip(size, own, strict=True)]
        values = torch.from_numpy(planes.astype(np.float64))[None]
        planes = interpolate(values, cover, mode="bilinear", antialias=True)[0].numpy()
    top, left = (planes.shape[1] - size[0]) // 2, (planes.shape[2] - size[1]) // 2
    return planes[:, top : top + size[0], left : left + size[1]]


def with_four_bands(entry: Any, shape: Sequence[int], notes: Notes) -> Any:
    """An 8-bit array of four bands as a picture of `shape`, whether or not the last is alpha. Others stay as given."""
    image = as_array(entry, notes) if shape[0] == 4 else None
    if image is None or image.shape[2] != 4 or image.dtype != np.uint8:
        return entry
    return Image.fromarray(np.moveaxis(_resized(image, shape[1:]), 0, -1).round().astype(np.uint8))


def read_bands(entries: Iterable[tuple[int, Any]], shape: Shape, notes: Notes) -> Iterator[NDArray]:
    """The values of each numbered entry, in `shape`."""
    assert shape.bands is not None
    bands, count, outside = shape.bands, 0, 0
    for row, entry in entries:
        image = as_array(entry, notes)
        if image is None or image.shape[2] != shape[0]:
            held = "is not an array" if image is None else f"has {image.shape[2]} bands, as {image.shape}"
            raise ValueError(f"The base makes arrays of {shape[0]} bands, and image {row} {held}. Give such arrays.")
        if not np.isfinite(image).all():
            raise ValueError(f"Image {row} holds NaN or infinite values. Fill them in, or leave such images out.")
        count += 1
        outside += bool(bands.low and np.mean((image < np.array(bands.low)) | (image > np.array(bands.high))) > 0.5)
        yield _resized(image, shape[1:])
    if outside > count / 2:
        span = f"{min(bands.low):g} to {max(bands.high):g}"
        notes.say(f"Most values lie outside the range that the base was trained on, {span}. Check their units.", True)

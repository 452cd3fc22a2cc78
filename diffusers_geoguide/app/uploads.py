"""A visitor's picture and brush strokes, at the base's size."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from ..pictures.given import read_given
from ..sampling.pictures import to_pil

FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
MAX_PIXELS, CANVAS_SIDE = 64_000_000, 512


def read_upload(path: str | None, shape: Sequence[int]) -> Image.Image:
    """As an edit reads it: upright, scaled and cropped."""
    if path is None:
        raise ValueError("There is no picture to edit. Upload one first.")
    too_large = f"That picture has over {MAX_PIXELS // 10**6} million pixels. Upload a smaller copy."
    try:
        with Image.open(path, formats=FORMATS) as header:
            if header.width * header.height > MAX_PIXELS:
                raise ValueError(too_large)
            header.load()
    except Image.DecompressionBombError as error:
        raise ValueError(too_large) from error
    except (OSError, SyntaxError) as error:
        raise ValueError(f"That file is damaged, or is not one of these: {', '.join(FORMATS)}.") from error
    return to_pil(read_given(path, None, shape).pixels[0])


def to_canvas(picture: Image.Image) -> Image.Image:
    """Large enough to paint on, with each pixel a sharp square."""
    zoom = max(1, CANVAS_SIDE // max(picture.size))
    return picture.resize((zoom * picture.width, zoom * picture.height), Image.Resampling.NEAREST)


def strokes_to_mask(layers: Sequence[Image.Image], shape: Sequence[int]) -> Image.Image:
    """White at each pixel that a stroke touches. A stroke is what is not clear, whatever its colour."""
    painted = np.any([np.asarray(layer.getchannel("A")) > 0 for layer in layers], axis=0)
    if not painted.any():
        raise ValueError("Nothing is painted. Brush over the part to repaint first.")
    masks = read_given(Image.new("L", (shape[2], shape[1])), Image.fromarray(painted), shape).masks
    assert masks is not None
    return to_pil(masks[0].byte() * 255)

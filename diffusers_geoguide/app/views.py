"""Results as HTML. Each image is the PNG of its exact pixels, which the browser enlarges."""

import base64
import io
import re
from collections.abc import Iterable
from html import escape

from PIL import Image

from .calls import Drawn
from .choices import describe


def tile(image: Image.Image, name: str, title: str, *details: str) -> str:
    """A click saves the image as `name`.png."""
    image.save(buffer := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    lines = "".join(f"<span>{escape(line)}</span>" for line in details)
    return (
        f'<figure><a href="{url}" download="{escape(name)}.png" title="Save as a PNG">'
        f'<img src="{url}" alt="{escape(title)}"></a><figcaption><b>{escape(title)}</b>{lines}</figcaption></figure>'
    )


def _name(drawn: Drawn) -> str:
    return re.sub(r"[^\w.]+", "-", f"{describe(drawn.label)[:40]} eta {drawn.eta:g} seed {drawn.seed}").strip("-.")


def _percent(confidence: float) -> str:
    return f"{min(confidence, 0.999):.1%}"  # It is never certain, so it is not rounded up to that.


def sample_tile(drawn: Drawn) -> str:
    sure = [] if drawn.confidence is None else [f"confidence {_percent(drawn.confidence)}"]
    return tile(drawn.image, _name(drawn), describe(drawn.label), *sure, f"seed {drawn.seed}")


def sweep_tile(drawn: Drawn) -> str:
    sure = [] if drawn.confidence is None else [_percent(drawn.confidence)]
    return tile(drawn.image, _name(drawn), f"eta {drawn.eta:g}", *sure)


def grid(tiles: Iterable[str], kind: str, heading: str = "") -> str:
    """`kind` is its class in `style.css`."""
    return (f"<h3>{escape(heading)}</h3>" if heading else "") + f'<div class="tiles {kind}">{"".join(tiles)}</div>'


def hint(text: str) -> str:
    return f'<p class="hint">{escape(text)}</p>'


def problem(text: str) -> str:
    return f'<p class="problem" role="alert">{escape(text)}</p>'

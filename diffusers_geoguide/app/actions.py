"""What each button does: check the request, make one call, and show it."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from PIL import Image

from ..checks import check_count, check_number
from ..pictures.sizing import MODES
from ..pipelines.guided import GuidedPipeline
from ..pipelines.universal import UniversalGuidancePipeline
from . import views
from .calls import Call, Drawn, Seed
from .choices import Chosen, Label, check_total, describe, to_labels
from .uploads import read_upload, strokes_to_mask

MAX_ETA, SWEEP_STEPS = 3, 5
# A request makes at most this many images, and fewer if they are large; but always enough for one sweep.
MAX_IMAGES, MAX_PIXELS = 32, 32 * 128 * 128

# Told the share of a round that is done, and what the round is.
Report = Callable[[float, str], object]


class Result(NamedTuple):
    html: str
    code: str


class Request(NamedTuple):
    """The controls that all the buttons share."""

    chosen: Chosen
    eta: float = 1.0
    seed: str | None = "0"
    report: Report = lambda *_: None


@dataclass(frozen=True)
class Actions:
    """`setup` is the Python that loads `pipeline` as `pipe`. No request leaves a trace, so none affects another."""

    pipeline: GuidedPipeline
    setup: str

    def __post_init__(self) -> None:
        pipeline = self.pipeline
        if not isinstance(pipeline, GuidedPipeline) or isinstance(pipeline, UniversalGuidancePipeline):
            raise ValueError(
                f"This {type(pipeline).__name__} has no saved class guidance. Fit some with `geoguide fit`."
            )
        if not (shape := pipeline.image_shape).is_picture or shape[0] not in MODES:
            raise ValueError(
                f"The app shows grey or colour pictures, and this model draws arrays of shape {tuple(shape)}. "
                "Use `geoguide sample`."
            )

    @property
    def limit(self) -> int:
        return max(SWEEP_STEPS, min(MAX_IMAGES, MAX_PIXELS // math.prod(self.pipeline.image_shape[1:])))

    def _read(self, request: Request, repeats: int) -> tuple[list[Label], float, Seed]:
        check_number("eta", request.eta, high=MAX_ETA)
        labels = to_labels(request.chosen, self.limit)
        check_total(len(labels) * repeats, self.limit)
        return labels, float(request.eta), Seed.parse(request.seed)

    def _run(self, call: Call, report: Report) -> list[Drawn]:
        rounds = count()

        def progress_bar(steps: Iterable[Any]) -> Iterator[Any]:
            """The pipeline starts a bar for each eta, and another for each round of redraws."""
            number, steps = next(rounds), list(steps)
            is_redraw = number >= len(call.etas)
            for index, step in enumerate(steps):
                if is_redraw:
                    report(index / len(steps), "Drawing doubtful images again")
                else:
                    report((number + index / len(steps)) / len(call.etas), "Drawing")
                yield step

        own = copy.copy(self.pipeline)
        own.progress_bar = progress_bar
        return call.run(own)

    def _result(self, html: str, call: Call) -> Result:
        return Result(html, f"{self.setup}\n\n{call.code()}\n")

    def sample(self, request: Request, repeats: int) -> Result:
        check_count("images of each", repeats)
        labels, eta, seed = self._read(request, repeats)
        rows = [label for label in labels for _ in range(repeats)]
        call = Call(rows, seed.onwards(len(rows)), [eta])
        return self._result(views.grid(map(views.sample_tile, self._run(call, request.report)), "samples"), call)

    def sweep(self, request: Request) -> Result:
        """With no redraws, which would swap the noise."""
        labels, eta, seed = self._read(request, SWEEP_STEPS)
        if not eta:
            raise ValueError("A sweep runs from 0 up to eta, and eta is 0. Raise it first.")
        etas = [round(eta * step / (SWEEP_STEPS - 1), 6) for step in range(SWEEP_STEPS)]
        call = Call(labels, [seed] * len(labels), etas, {"min_confidence": 0})
        tiles = [views.sweep_tile(drawn) for drawn in self._run(call, request.report)]
        rows = (
            views.grid(tiles[row :: len(labels)], "sweep", f"{describe(label)}, seed {seed}")
            for row, label in enumerate(labels)
        )
        return self._result("".join(rows), call)

    def edit(self, request: Request, path: str | None, layers: Sequence[Image.Image] | None = None) -> Result:
        """Repaint the strokes on `layers`; or without those, change the picture's class."""
        labels, eta, seed = self._read(request, 1)
        pictures = {"image": read_upload(path, self.pipeline.image_shape)}
        tiles = [views.tile(pictures["image"], "image", "before")]
        if layers is not None:
            pictures["mask_image"] = strokes_to_mask(layers, self.pipeline.image_shape)
            tiles.append(views.tile(pictures["mask_image"], "mask_image", "mask"))
        call = Call(labels, seed.onwards(len(labels)), [eta], pictures=pictures)
        tiles += map(views.sample_tile, self._run(call, request.report))
        return self._result(views.grid(tiles, "edits"), call)

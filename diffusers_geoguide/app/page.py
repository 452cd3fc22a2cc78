"""The Gradio page: its controls, their wiring, and its server."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
import torch

from ..labels.names import ClassNames
from ..pipelines.editing import EditingPipeline
from . import views
from .actions import MAX_ETA, Actions, Request, Result
from .choices import CLASSES, offered
from .uploads import read_upload, to_canvas

CHANGE, REPAINT = "Change its class", "Repaint a part"
UPLOAD_HINT = "Upload a picture to see it before and after."
MAX_WAITING, MAX_UPLOAD, UPLOAD_SECONDS = 16, "25mb", 3600
FONTS = gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "sans-serif"  # Gradio serves it itself.
PLAIN_ERRORS = ValueError, OSError, FloatingPointError, torch.OutOfMemoryError

Values = Mapping[Any, Any]  # by component


class Controls:
    """The choices, eta and the seed, which every tab reads."""

    def __init__(self, classes: ClassNames) -> None:
        self.menus = {
            name: gr.Dropdown(values, value=values[:1], multiselect=True, label="Classes" if name == CLASSES else name)
            for name, values in offered(classes).items()
        }
        self.sliders = {name: self._slider(name, *span) for name, span in classes.ranges.items()}
        self.eta = gr.Slider(0, MAX_ETA, 1, step=0.05, label="eta", info="0 is unguided, and 1 the fitted strength.")
        self.seed = gr.Textbox("0", label="Seed", placeholder="random", info="An image's seed draws it again.")
        numbers = [part for pair in self.sliders.values() for part in pair]
        self.components = {*self.menus.values(), *numbers, self.eta, self.seed}

    @staticmethod
    def _slider(name: str, low: float, high: float) -> tuple[gr.Checkbox, gr.Slider]:
        """In round steps, within the fitted range."""
        digits = 2 - math.floor(math.log10(high - low))
        step = 10.0**-digits
        first, last = math.ceil(low / step), math.floor(high / step)
        low, high, middle = (round(steps * step, digits) for steps in (first, last, (first + last) // 2))
        is_set, slider = gr.Checkbox(True, label=f"Set {name}"), gr.Slider(low, high, middle, step=step, label=name)
        is_set.change(lambda on: gr.update(interactive=on), is_set, slider, show_progress="hidden")
        return is_set, slider

    def read(self, values: Values, progress: gr.Progress) -> Request:
        chosen = {name: values[menu] for name, menu in self.menus.items()}
        chosen |= {name: [values[slider]] for name, (is_set, slider) in self.sliders.items() if values[is_set]}
        return Request(chosen, values[self.eta], values[self.seed], progress)

    def add_button(
        self, name: str, hint: str, act: Callable[[Request, Values], Result], *inputs: Any
    ) -> tuple[gr.HTML, gr.Code]:
        """A button that calls `act`, with its result and the result's code below it."""
        button = gr.Button(name, variant="primary")
        shown = gr.HTML(views.hint(hint), elem_classes="result", padding=False)
        with gr.Accordion("The Python that repeats this", open=False):
            code = gr.Code(language="python", show_label=False, interactive=False, wrap_lines=True, lines=1)

        def click(values: Values, progress: gr.Progress = gr.Progress()) -> tuple[str, str]:
            try:
                return act(self.read(values, progress), values)
            except PLAIN_ERRORS as error:
                return views.problem(str(error)), ""

        # The buttons share one worker, so requests take turns.
        wiring = {"api_name": name.lower(), "concurrency_id": "model", "show_progress_on": shown}
        button.click(click, {*self.components, *inputs}, [shown, code], **wiring)
        return shown, code


def _edit_tab(actions: Actions, controls: Controls) -> None:
    upload = gr.File(label="Picture", file_types=["image"], height=130, elem_classes="upload")
    kind = gr.Radio([CHANGE, REPAINT], value=CHANGE, label="Kind of edit", show_label=False)
    canvas = gr.ImageEditor(
        label="Brush to repaint",
        type="pil",
        format="png",
        sources=(),
        transforms=(),
        layers=False,
        buttons=[],
        brush=gr.Brush(default_size=40, colors=["#e11d8f"], color_mode="fixed"),
        height=380,
        interactive=True,
        visible=False,
    )

    def edit(request: Request, values: Values) -> Result:
        layers = (values[canvas] or {}).get("layers", [])
        return actions.edit(request, values[upload], layers if values[kind] == REPAINT else None)

    def show(path: str | None, kind: str) -> tuple[Any, str, str]:
        """What the model will be given."""
        try:
            picture = read_upload(path, actions.pipeline.image_shape)
        except PLAIN_ERRORS as error:
            return (
                gr.update(value=None, visible=False),
                views.problem(str(error)) if path else views.hint(UPLOAD_HINT),
                "",
            )
        before = views.grid([views.tile(picture, "image", "before")], "edits")
        return gr.update(value=to_canvas(picture), visible=kind == REPAINT), before, ""

    shown, code = controls.add_button("Edit", UPLOAD_HINT, edit, upload, kind, canvas)
    gr.on(
        [upload.change, kind.change, canvas.clear], show, [upload, kind], [canvas, shown, code], show_progress="hidden"
    )


def build(actions: Actions, name: str) -> gr.Blocks:
    """`name` is the model's."""
    height, width = actions.pipeline.image_shape[1:]
    with gr.Blocks(title="GeoGuide", analytics_enabled=False, delete_cache=(600, UPLOAD_SECONDS)) as page:
        about = f"{escape(name)} · {width}&times;{height} pixels · Click an image to save it."
        gr.HTML(f"<h1>GeoGuide</h1><p>{about}</p>", elem_classes="heading", padding=False)
        with gr.Row():
            with gr.Column(scale=1, min_width=280):
                controls = Controls(actions.pipeline.classes)
            with gr.Column(scale=3, min_width=300), gr.Tabs():
                with gr.Tab("Samples"):
                    repeats = gr.Slider(1, actions.limit, 4, step=1, precision=0, label="Images of each")
                    hint = "Choose what to draw, and press Draw."
                    controls.add_button(
                        "Draw", hint, lambda asked, values: actions.sample(asked, values[repeats]), repeats
                    )
                with gr.Tab("Sweep of eta"):
                    hint = "See one seed, and its confidence, as guidance rises from 0 to your eta."
                    controls.add_button("Sweep", hint, lambda asked, _: actions.sweep(asked))
                if isinstance(actions.pipeline, EditingPipeline):
                    with gr.Tab("Your picture"):
                        _edit_tab(actions, controls)
    return page.queue(max_size=MAX_WAITING, default_concurrency_limit=1, api_open=False)


@contextmanager
def serving(page: gr.Blocks, server_name: str, server_port: int | None) -> Iterator[str]:
    """Yields the page's address. Whatever Gradio's environment variables say, there is no public link."""
    _, url, _ = page.launch(
        server_name=server_name,
        server_port=server_port,
        share=False,
        mcp_server=False,
        ssr_mode=False,
        enable_monitoring=False,
        run_history=False,
        max_file_size=MAX_UPLOAD,
        theme=gr.themes.Default(primary_hue="indigo", neutral_hue="slate", font=FONTS).set(
            body_text_color_subdued="*neutral_500"
        ),
        css_paths=Path(__file__).with_name("style.css"),
        footer_links=[],
        quiet=True,
        prevent_thread_lock=True,
    )
    try:
        yield url
    finally:
        page.close(verbose=False)

"""Serve a web page to try guidance in: samples, sweeps of eta and edits."""

import argparse
from importlib.util import find_spec
from typing import Any

from ..checks import check_count
from ..hub.layout import local_folder
from .common import add_pipeline, load


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="a folder or a Hub id; by default the bundled example")
    add_pipeline(parser)
    parser.add_argument(
        "--server_name", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine alone)"
    )
    parser.add_argument("--server_port", type=int, help="by default the first free one from 7860")


def setup_code(pipeline: Any, folder: str | None, example: str, dtype: str | None, **loading: str | None) -> str:
    """Python that gives what `load` gave, on its device and in its precision."""
    function = "load_example" if folder is None else "load_pipeline"
    arguments = [repr(folder or example), *(f"{name}={value!r}" for name, value in loading.items() if value)]
    arguments += [f"dtype=torch.{dtype}"] if dtype else []
    is_quickened = dtype is None and pipeline.base.precision == "bfloat16"
    return (
        f"import torch\nfrom diffusers_geoguide import {function}\n\n"
        f"pipe = {function}({', '.join(arguments)}).to({str(pipeline.device)!r})\n"
        f"pipe.unet{'.bfloat16()' if is_quickened else ''}.to(memory_format=torch.channels_last)"
    )


def run(model: str | None, server_name: str, server_port: int | None, **loading: Any) -> None:
    if model is not None and loading["folder"] is not None:
        raise ValueError(f"Both {model} and {loading['folder']} are named. The app shows one model.")
    if server_port is not None:
        check_count("server_port", server_port, high=65535)
    if (folder := loading["folder"] or model) is not None:
        local_folder(folder)
    if find_spec("gradio") is None:
        raise ValueError('The app needs Gradio, which is in the extra `app`. In a clone, run: pip install ".[app]"')
    loading["folder"] = folder
    pipeline = load(**loading)

    from ..app.actions import Actions
    from ..app.page import build, serving

    page = build(Actions(pipeline, setup_code(pipeline, **loading)), folder or loading["example"])
    with serving(page, server_name, server_port) as url:
        print(f"The app is at {url}. Ctrl+C stops it.", flush=True)
        page.block_thread()

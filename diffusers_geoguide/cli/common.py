"""The flags, early checks and loading that the commands share."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from ..hub.layout import MODEL_FILES, local_folder
from ..locations import check_data_exists
from ..options import DTYPE_HELP, DTYPES, EXAMPLES, OutputOptions
from ..outputs import check_unused

LOADING_FLAGS = ("folder", "example", "dtype", "revision", "variant")


def add_options(parser: argparse.ArgumentParser, options: type, skip: Sequence[str] = ()) -> None:
    """A flag for each field of the dataclass `options`. Flags that are not given stay out of the namespace."""
    for field in fields(options):
        if field.name not in skip:
            flag: dict[str, Any] = {**field.metadata["flag"], "default": argparse.SUPPRESS}
            flag["help"] = flag["help"].replace("%", "%%")
            if flag["type"] is bool:
                del flag["type"]
                flag["action"] = "store_true" if field.default is False else argparse.BooleanOptionalAction
            elif field.default is not None:
                flag["help"] += f" (default: {field.default})"
            parser.add_argument(f"--{field.name}", **flag)


def _folder(text: str) -> Path:
    if not Path(text).expanduser().is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def add_data(parser: argparse.ArgumentParser, required: bool = True) -> None:
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument(
        "--dataset_name",
        dest="dataset",
        help="a Hub id, a folder, a .csv, .parquet, .npz or .npy file, or sklearn:digits",
    )
    source.add_argument(
        "--train_data_dir", dest="dataset", type=_folder, help="images; for labels, a subfolder a class"
    )


def add_pipeline(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--pretrained_model_name_or_path", dest="folder", help="a folder or a Hub id")
    source.add_argument("--example", choices=EXAMPLES, default=EXAMPLES[0], help="bundled guidance (default: cifar10)")
    parser.add_argument("--revision", help="the branch, tag or commit on the Hub")
    parser.add_argument("--variant", help="the variant of the weights, such as fp16")
    parser.add_argument("--dtype", choices=DTYPES, help=DTYPE_HELP)


def check_places(
    model: str | None, data: str | None, options: OutputOptions, results: Sequence[str] = MODEL_FILES
) -> None:
    """What a run would refuse only after the imports."""
    if data is not None:
        check_data_exists(data)
    if model is not None and not any(Path(model).expanduser().glob("*")):  # A base may have no index.
        local_folder(model)
    is_main = os.environ.get("RANK", "0") == "0"  # No other process writes.
    if is_main and options.output_dir and not getattr(options, "resume_from_checkpoint", None):
        check_unused(options.output_dir, options.overwrite_output_dir, *results)


def load(folder: str | None, example: str, dtype: str | None, **loading: str | None) -> Any:
    if folder is None and any(loading.values()):
        raise ValueError("--revision and --variant need a --pretrained_model_name_or_path.")

    import torch

    from ..distributed import process_state
    from ..pipelines.loading import load_example, load_pipeline

    kind = getattr(torch, dtype or "float32")
    pipeline = load_example(example, dtype=kind) if folder is None else load_pipeline(folder, dtype=kind, **loading)
    pipeline.unet.to(memory_format=torch.channels_last)
    pipeline.to(process_state().device)
    versions = (getattr(part, "config", {}).get("format_version") for part in pipeline.components.values())
    # What was saved in format 1 keeps the samples that its seeds gave.
    if dtype is None and all(version != 1 for version in versions):
        pipeline.unet = pipeline.base.quickened().unet
    return pipeline

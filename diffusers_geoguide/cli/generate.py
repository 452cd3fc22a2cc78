"""Write a labelled data set, or the rows that balance one."""

import argparse
import os
from dataclasses import replace
from typing import Any

from ..generating.layout import check_destination, recorded_precision
from ..generating.options import GenerateOptions
from ..hub.layout import EXAMPLE_FOLDER, fitted_classes, local_folder
from ..labels.names import ClassNames
from ..options import SampleOptions
from .common import LOADING_FLAGS, add_data, add_options, add_pipeline, check_places, load
from .labels import read_labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    add_data(parser, required=False)
    add_options(parser, GenerateOptions, skip=LOADING_FLAGS)


def _names(classes: ClassNames, texts: list[str]) -> list[str]:
    """Each is a label of its own, whatever its attribute."""
    return read_labels(replace(classes, attributes=()), SampleOptions(class_label=texts))[0]


def run(dataset: str | None, output_dir: str, dtype: str | None, **flags: Any) -> None:
    loading = {name: flags.pop(name) for name in LOADING_FLAGS if name != "dtype"}
    options = GenerateOptions(output_dir=output_dir, **flags)
    options.check_data(dataset is not None)
    check_places(loading["folder"], dataset, options, results=())
    if os.environ.get("RANK", "0") == "0":
        check_destination(output_dir, options.overwrite_output_dir, dataset)
    saved = EXAMPLE_FOLDER if loading["folder"] is None else local_folder(loading["folder"])
    if options.class_label and saved and (classes := fitted_classes(saved)):
        _names(classes, options.class_label)

    from accelerate.utils import broadcast_object_list

    from ..distributed import process_state
    from ..generating.generate import generate_dataset

    process_state()
    # Only a new run chooses its precision to suit the machine.
    (dtype,) = broadcast_object_list(
        [dtype or (None if options.overwrite_output_dir else recorded_precision(output_dir))]
    )
    if loading["folder"] is not None:
        loading["token"] = options.hub_token
    pipeline = load(**loading, dtype=dtype and "float32")
    if options.class_label and hasattr(pipeline, "classes"):
        flags["class_label"] = _names(pipeline.classes, options.class_label)
    generate_dataset(pipeline, output_dir, dataset, dtype=dtype, **flags)

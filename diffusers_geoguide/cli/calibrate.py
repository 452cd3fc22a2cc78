"""Fit sampling, guided or not, to a few step counts."""

import argparse
from typing import Any

from ..options import CalibrationOptions
from .common import add_data, add_options, check_places


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pretrained_model_name_or_path", dest="base", required=True, help="a Hub id or folder")
    add_data(parser, required=False)
    add_options(parser, CalibrationOptions, skip=["label_column", "label_type"])


def run(base: str, dataset: str | None, **options: Any) -> None:
    check_places(base, dataset, CalibrationOptions(**options))

    from ..fitting.calibrate import calibrate

    calibrate(base, dataset, **options)

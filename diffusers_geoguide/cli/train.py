"""Train a base on images, vectors or a table; no labels are needed."""

import argparse
from typing import Any

from ..options import TrainOptions
from .common import add_data, add_options, check_places


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--pretrained_model_name_or_path", dest="base", help="a base to start from, if any")
    add_data(parser)
    add_options(parser, TrainOptions)


def run(base: str | None, dataset: str, **options: Any) -> None:
    check_places(base, dataset, TrainOptions(**options))

    from ..training.train_base import train_base

    train_base(dataset, base, **options)

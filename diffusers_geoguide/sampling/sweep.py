"""The same seeds at several values of `eta`, in a grid that names its rows and columns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

ROWS, CELL, DPI = 40, 1.0, 96  # the most rows, and the side of a picture in inches


def save_sweep(path: Path, columns: Mapping[float, Sequence[Image.Image]], labels: Sequence[Any]) -> None:
    """`columns` has the pictures of `labels` for each `eta`."""
    figure = Figure(figsize=(CELL * (len(columns) + 1.5), CELL * len(labels) + 0.3), dpi=DPI, layout="compressed")
    cells = figure.subplots(len(labels), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (eta, pictures) in zip(cells.T, columns.items(), strict=True):
        column[0].set_title(f"eta {eta:g}", fontsize="medium")
        for axes, picture in zip(column, pictures, strict=True):
            axes.imshow(picture.convert("RGB"), interpolation="nearest")
            axes.set_frame_on(False)
    for axes, label in zip(cells[:, 0], labels, strict=True):
        caption = label if isinstance(label, str) else "\n".join(label or ())
        axes.set_ylabel(caption, rotation=0, ha="right", va="center", parse_math=False)
    figure.savefig(path, bbox_inches="tight")

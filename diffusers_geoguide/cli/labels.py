"""The classes that a command's flags name."""

from itertools import product
from typing import Any

from ..hub.layout import EXAMPLE_FOLDER, fitted_classes, local_folder
from ..labels.names import ClassNames
from ..options import SampleOptions


def read_labels(classes: ClassNames, options: SampleOptions) -> tuple[list[Any], list[str]]:
    """The labels to ask for, and the classes to avoid."""

    def to_name(text: str) -> str:
        if classes.number_in(text):
            return text
        is_id = text.isdecimal() and not any(name.isdecimal() for name in classes.names)
        return classes.names[classes.to_id(int(text) if is_id else text)]

    if options.negative_label and not options.class_label and len(classes.names) > 1:
        raise ValueError("There is no `class_label`, and only a lone concept can be avoided without one. Name a class.")
    names = [to_name(text) for text in options.class_label or ()]
    labels: list[Any] = names if options.blend is None else [dict(zip(names, options.blend, strict=True))]
    if classes.attributes and options.blend is None:  # Each combination of one value for each attribute.
        groups = ([name for name in names if name.startswith(f"{attribute}=")] for attribute in classes.attributes)
        labels = [dict.fromkeys(values, 1.0) for values in product(*filter(None, groups))]
    return labels if names else [None], [to_name(text) for text in options.negative_label or ()]


def check_labels(source: str | None, options: SampleOptions) -> None:
    """A misspelt class need not wait for the imports, or for a base to download."""
    folder = EXAMPLE_FOLDER if source is None else local_folder(source)
    if folder and (classes := fitted_classes(folder)):
        read_labels(classes, options)

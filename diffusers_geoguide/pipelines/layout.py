"""The files of a saved folder, and what is changed in them after diffusers has written them."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from .bases import list_components

PACKAGE = __name__.partition(".")[0]

INDEX, RECORD, FIT_RECORD = "model_index.json", "training.json", "fit.json"
CARD, PREVIEW = "README.md", "preview.png"
PIPELINE_STUB, COMPONENT_STUB = "pipeline.py", f"{PACKAGE}.py"
# Keys of the index. diffusers passes over any that start with an underscore.
GUIDANCE_ONLY, TRAINED, HAS_GAUSSIAN = "_guidance_only", "_trained_by_geoguide", "_has_gaussian"
BASE_PARTS = ("unet", "vae")


WEIGHTS = re.compile(r"[^.]+(\.safetensors\.index)?(\.(?P<variant>[^.]+?))?(-\d+-of-\d+)?\.(?(1)json|safetensors)")


def component_folders(index: dict[str, Any]) -> list[str]:
    names = [*list_components(index), *["subspaces"] * (HAS_GAUSSIAN in index)]
    return [name for name in names if not (index.get(GUIDANCE_ONLY) and name in BASE_PARTS)]


def variants(paths: Iterable[str]) -> dict[str, str | None]:
    """The files of weights among `paths`, each with its variant."""
    matches = ((path, WEIGHTS.fullmatch(path.rpartition("/")[2])) for path in paths)
    return {path: match["variant"] for path, match in matches if match}


def list_files(folder: Path, names: Collection[str]) -> list[str]:
    """The configs, weights and stubs of the components `names`, relative to `folder`."""
    kinds = "*.json", "*.safetensors", COMPONENT_STUB
    return [f"{name}/{path.name}" for name in names for kind in kinds for path in (folder / name).glob(kind)]


def read_configs(folder: Path, names: Collection[str]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in names if (path := folder / name / "config.json").is_file()}


def is_same_model(before: dict[str, bytes], after: dict[str, bytes]) -> bool:
    """By the components' configs, but for keys that differ between releases of a library."""
    pairs = ((json.loads(before[name]), json.loads(after[name])) for name in before.keys() & after.keys())
    return all(old[key] == new[key] for old, new in pairs for key in old.keys() & new.keys() if key[0] != "_")


def _rewrite(path: Path, additions: dict[str, Any]) -> dict[str, Any]:
    config = json.loads(path.read_bytes()) | additions
    config.pop("_name_or_path", None)  # It is a path on the user's machine.
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return config


def finish_folder(folder: Path, **marks: bool) -> None:
    """Add the `marks` that are set to the index, and take local paths out of every config."""
    index = _rewrite(folder / INDEX, {name: True for name, value in marks.items() if value})
    for name in list_components(index):
        if (folder / name / "config.json").is_file():
            _rewrite(folder / name / "config.json", {})


def write_stubs(folder: Path) -> None:
    """One-line modules that lead plain `DiffusionPipeline.from_pretrained` to the installed package."""
    index = json.loads((folder / INDEX).read_bytes())
    (folder / PIPELINE_STUB).write_text(f"from {PACKAGE} import {index['_class_name']}  # noqa: F401\n")
    for name, (library, _) in list_components(index).items():
        if library == PACKAGE:
            (folder / name / COMPONENT_STUB).write_text(f"from {PACKAGE} import __getattr__  # noqa: F401\n")

"""Folders with one subfolder for each class.

The `imagefolder` builder of `datasets` takes any name with "train" or "test" in it for a split, which loses classes
and files, so these folders are read here.
"""

import re
from pathlib import Path

import PIL.Image
from datasets import Dataset, DatasetDict, Features, Image, Value

SPLIT_NAMES = {"train", "test", "val", "valid", "validation"}
SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|eval)(ing|set|id|idation|uation)?(?![a-z])")


def _is_output(folder: Path) -> bool:
    """Whether a run wrote here. Its previews are not data."""
    return (folder / "model_index.json").is_file() or any(folder.glob("previews/step-*.png"))


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder`, in a fixed order, without hidden ones and the output folders of runs."""
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            files.append(path)
        elif not _is_output(path):
            files += visible_files(path)
    return files


def image_files(folder: Path) -> list[Path]:
    formats = PIL.Image.registered_extensions()
    # Pillow also registers documents, videos and data files, which it cannot decode by itself.
    pictures = PIL.Image.OPEN.keys() - {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
    return [path for path in visible_files(folder) if formats.get(path.suffix.lower()) in pictures]


def _first_folder(path: Path, root: Path) -> str | None:
    parts = path.relative_to(root).parts
    return parts[0] if len(parts) > 1 else None


def _read_classes(root: Path, files: list[Path]) -> Dataset:
    """Images that lie beside the class folders are unlabelled."""
    columns = {"image": [str(path) for path in files], "label": [_first_folder(path, root) for path in files]}
    return Dataset.from_dict(columns, Features(image=Image(), label=Value("string")))


def read_image_folder(root: Path, min_classes: int) -> DatasetDict:
    """`root/<class>/...`, or `root/<split>/<class>/...`. With no `min_classes`, class folders may be missing."""
    files, labelled = image_files(root), min_classes > 0
    if not files and not labelled:
        raise ValueError(f"{root} holds no images.")
    groups: dict[str, list[Path]] = {}
    for path in files:
        if name := _first_folder(path, root):
            groups.setdefault(name, []).append(path)
    splits = {name: paths for name, paths in groups.items() if name.lower() in SPLIT_NAMES}
    inner = {name: {_first_folder(path, root / name) for path in paths} - {None} for name, paths in groups.items()}
    nested = [name for name in groups if len(inner[name]) > 1]
    # `train/` is a class among `bus/` and `car/`, and a split when it holds classes and stands alone or beside a split.
    holds_classes = bool(splits.keys() & nested) and (len(splits) > 1 or len(groups) == 1)
    only_splits = len(splits) > 1 and sum(map(len, splits.values())) == len(files)
    if holds_classes or (only_splits and not labelled):
        return DatasetDict({name.lower(): _read_classes(root / name, paths) for name, paths in splits.items()})
    if not labelled:
        if len(named := [name for name in groups if SPLIT_WORD.search(name.lower())]) > 1:
            raise ValueError(f"In {root}, {named} look like splits. Give the one folder to train on.")
        return DatasetDict(train=_read_classes(root, files))
    if doubtful := [name for name in nested if SPLIT_WORD.search(name.lower())]:
        raise ValueError(
            f"Cannot tell whether {root / doubtful[0]} is a split or a class, since it has subfolders of images. If it "
            "is a split, give that folder itself. If it is a class, move its images out of the subfolders."
        )
    if len(groups) < min_classes or all(SPLIT_WORD.search(name.lower()) for name in groups):
        raise ValueError(
            f"{root} holds {len(files)} images, but not {min_classes} or more class folders. Lay them out as\n"
            f"  {root}/cat/1.png, {root}/dog/2.png, ...\nor as\n  {root}/train/cat/1.png, {root}/test/cat/3.png, ..."
        )
    return DatasetDict(train=_read_classes(root, files))

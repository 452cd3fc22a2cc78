"""Splits and classes from the names of folders.

The `imagefolder` builder of `datasets` takes any name with "train" or "test" in it for a split, which loses classes
and files, so these folders are read here.
"""

import re
from collections.abc import Collection
from pathlib import Path

from ..pictures.notes import some
from .words import FILLER_WORDS, SPLIT_NAMES, SPLIT_WORD, words

# The class of each picture, in each split.
type Layout = dict[str, dict[str, str | None]]

FOLDER = "folder"  # the name under which the class folders are offered as a column
# Among more folders than this, `train` and `test` are only words.
MAX_BESIDE_SPLITS = 20
PART = re.compile(
    r"(.*[^a-z])?(part|shard|batch|chunk|fold|folder|split|subset|vol|volume|archive|images?|imgs?|data)[ ._-]*\d+"
    r"([ ._-]*of[ ._-]*\d+)?|(.*[^a-z])?(part|shard|batch|chunk|subset)([ ._-]+([a-z]|[ivx]+)|(?-i:(?<=[a-z])[A-Z]))"
    r"|\d{3}(apple|canon|nikon|media|msdcf|andro)",
    re.IGNORECASE,
)


def _folder_at(file: str, depth: int) -> str | None:
    folders = file.split("/")[:-1]
    return folders[depth] if depth < len(folders) else None


def _classes(files: list[str], depth: int) -> dict[str, str | None]:
    """The classes are the folders at `depth`. Images that lie beside those are unlabelled."""
    return {file: _folder_at(file, depth) for file in files}


def _likely_splits(names: Collection[str]) -> list[str]:
    """Splits differ by that word alone, as `seg_train` and `seg_test` do, and `freight train` and `test tube` don't."""
    found_in = {name: found[1] for name in names if (found := SPLIT_WORD.search(name.lower()))}
    if len(found_in) == len(names) and len(set(found_in.values())) > 1:
        return list(names)
    alike: dict[frozenset[str], list[str]] = {}
    for name in found_in:
        rest = frozenset(re.findall(r"[^\W\d_]+", SPLIT_WORD.sub("", name.lower()))) - FILLER_WORDS
        if rest or len(names) <= MAX_BESIDE_SPLITS:
            alike.setdefault(rest, []).append(name)
    if len(alike.get(frozenset(), ())) == len(names):  # Such as `training/` alone.
        return list(names)
    return [name for group in alike.values() if len({found_in[name] for name in group}) > 1 for name in group]


def check_not_parts(root: Path, layout: Layout) -> None:
    names = sorted({name for classes in layout.values() for name in classes.values() if name})
    numbered = all(re.fullmatch(r"\d{4,}", name) for name in names) and any(name[0] == "0" for name in names)
    if parts := names if numbered else [name for name in names if PART.fullmatch(name)]:
        raise ValueError(
            f"In {root}, the folders {some(parts)} look like parts or shards of one collection, not like classes. Add "
            f"a table of each picture's label. If they are classes, set `label_column` (--label_column) to {FOLDER!r}."
        )


def read_layout(root: Path, files: list[str], min_classes: int, depth: int = 0) -> Layout:
    """From images in `root/<class>/` or `root/<split>/<class>/`. With no `min_classes`, classes may be missing."""
    labelled = min_classes > 0
    if not files and not labelled:
        raise ValueError(f"{root} holds no images.")
    groups: dict[str, list[str]] = {}
    for file in files:
        if name := _folder_at(file, depth):
            groups.setdefault(name, []).append(file)
    splits = {name: paths for name, paths in groups.items() if name.lower() in SPLIT_NAMES}
    inner = {name: {_folder_at(file, depth + 1) for file in paths} - {None} for name, paths in groups.items()}
    nested = [name for name in groups if len(inner[name]) > 1]
    if labelled and len(groups) == len(nested) == 1 and set(words(nested[0]) or [""]) <= FILLER_WORDS:
        return read_layout(root / nested[0], groups[nested[0]], min_classes, depth + 1)  # `images/` only wraps them.
    # `train/` is a class among `bus/` and `car/`, and a split when it holds classes and stands alone or beside a split.
    holds_classes = bool(splits.keys() & nested) and (len(splits) > 1 or len(groups) == 1)
    only_splits = len(splits) > 1 and sum(map(len, splits.values())) == len(files)
    all_hold_folders = bool(groups) and all(name in splits and inner[name] for name in groups)
    if holds_classes or (all_hold_folders if labelled else only_splits):
        return {name.lower(): _classes(paths, depth + 1) for name, paths in splits.items()}
    likely = _likely_splits(groups)
    if not labelled:
        if len(likely) > 1:
            raise ValueError(f"In {root}, {likely} look like splits. Give the one folder to train on.")
        return {"train": _classes(files, depth)}
    if doubtful := [name for name in nested if SPLIT_WORD.search(name.lower())]:
        raise ValueError(
            f"Cannot tell whether {root / doubtful[0]} is a split or a class, since it has subfolders of images. If it "
            "is a split, give that folder itself. If it is a class, move its images out of the subfolders."
        )
    if len(groups) < min_classes or len(likely) == len(groups):
        raise ValueError(
            f"{root} holds {len(files)} images, but not {min_classes} or more class folders. Lay them out as\n"
            f"  {root}/cat/1.png, {root}/dog/2.png, ...\nor as\n  {root}/train/cat/1.png, {root}/test/cat/3.png, ...\n"
            "or add a table, such as labels.csv, of each picture's file name and label. If they all show one thing, "
            "name it with `concept` (--concept)."
        )
    if likely:
        raise ValueError(f"In {root}, {likely} look like splits. Give the folder of the classes, or rename these.")
    return {"train": _classes(files, depth)}

"""Data that comes as arrays: vectors, images, `(X, y)`, scikit-learn's digits, .npz archives and MNIST's IDX files."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from numpy.typing import NDArray

from ..options import DataOptions
from ..pictures.notes import Notes, notes_of, with_notes
from .bands import leads_with_bands
from .frames import read_frame, to_arrow
from .words import plain, split_in, words

IDX_FILE = re.compile(r"(.*)[-_.](images|labels)[-_.]idx[13][-_.]ubyte(\.gz)?", re.IGNORECASE)
IMAGE_KEYS = {"x", "image", "images", "img", "imgs", "data", "pixels"}
LABEL_KEYS = {"y", "label", "labels", "target", "targets"}


def _to_numpy(values: Any) -> NDArray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def _as_npy(array: NDArray) -> dict:
    np.save(content := io.BytesIO(), array)
    return {"bytes": content.getvalue(), "path": None}


def read_array(values: Any) -> Dataset:
    """A table, vectors or images. Their bands come last, or in a tensor first, unless the shape shows otherwise."""
    if isinstance(values, pd.DataFrame) or (array := _to_numpy(values)).dtype.names:
        return read_frame(pd.DataFrame(values))
    if array.ndim == 2 and array.dtype.kind not in "buif":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The array holds more than numbers: {error}. Leave such columns out.") from error
    if array.ndim not in (2, 3, 4) or array.dtype.kind not in "buif" or 0 in array.shape[1:]:
        raise ValueError(
            f"The array holds {array.dtype} and has shape {array.shape}. Give numbers: vectors as (rows, size), or "
            "images as (count, height, width) or (count, height, width, bands)."
        )
    if array.ndim == 2:
        return Dataset.from_dict({"vector": array.astype(np.result_type(array.dtype, np.float32))})
    if array.ndim == 4:
        shape, is_tensor = array.shape[1:], isinstance(values, torch.Tensor)
        if not leads_with_bands(shape[::-1]) if is_tensor else leads_with_bands(shape):
            array = np.moveaxis(array, 1, -1)
    dataset = Dataset.from_dict({"image": [*map(_as_npy, array)]}, Features(image=Image()))
    return with_notes(dataset, Notes(are_arrays=True))


def _one_label_each(labels: NDArray, count: int, name: str, kind: str) -> NDArray:
    """From a column, or from one-hot rows."""
    if labels.shape[:1] != (count,):
        raise ValueError(f"{name} has shape {labels.shape}, and there are {count} {kind}s.")
    labels = labels.reshape(count, -1)
    if labels.shape[1] == 1:
        return labels[:, 0].astype(str) if labels.dtype.kind == "S" else labels[:, 0]
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
        raise ValueError(
            f"{name} is multi-label, with {labels.shape[1]} labels for each {kind}. Use one of its columns as the "
            "labels."
        )
    return labels.argmax(1)


def read_pair(pair: tuple, options: DataOptions) -> Dataset:
    """`(X, y)`, paired by position. Labels with no name of their own take that of `label_column`."""
    if len(pair) != 2:
        raise ValueError(f"`dataset` is a tuple of {len(pair)}; give `(X, y)`, the samples and their labels.")
    dataset, labels = read_array(pair[0]), pair[1]
    notes, name = notes_of(dataset), getattr(labels, "name", None)
    if not isinstance(labels, pd.DataFrame):
        given = [column for column in options.label_column or () if column not in dataset.features]
        if not given and not isinstance(name, str) and "label" in dataset.features:
            raise ValueError("`X` has a column named 'label'. Give `y` another name, with `label_column`.")
        values = labels.to_numpy(object, na_value=None) if isinstance(labels, pd.Series) else _to_numpy(labels)
        name = given[0] if given else name if isinstance(name, str) else "label"
        labels = pd.DataFrame({name: _one_label_each(values, len(dataset), "`y`", "sample")})
    if len(labels) != len(dataset):
        raise ValueError(f"`y` has {len(labels)} rows, and there are {len(dataset)} samples.")
    notes.label_columns = [*map(str, labels.columns)]
    for name, column in labels.items():
        if str(name) in dataset.features:
            if dataset[str(name)][:] != to_arrow(column).to_pylist():
                raise ValueError(f"`X` and `y` have different columns that are both named {name!r}. Rename one.")
            dataset = dataset.remove_columns(str(name))
        dataset = dataset.add_column(str(name), to_arrow(column))
    return with_notes(dataset, notes)


def _grey_images(pixels: NDArray[np.uint8], labels: NDArray) -> Dataset:
    features = Features(image=Image(), label=ClassLabel(num_classes=int(labels.max()) + 1))
    # Uncompressed, since these files are only read back.
    header = f"P5 {pixels.shape[2]} {pixels.shape[1]} 255\n".encode()
    images = [{"bytes": header + image.tobytes(), "path": None} for image in pixels]
    return Dataset.from_dict({"image": images, "label": labels}, features)


def read_digits() -> Dataset:
    """The 1,797 handwritten digits of 8x8 pixels that come with scikit-learn."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return _grey_images(np.round(digits.images * 255 / 16).astype(np.uint8), digits.target)


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape.tolist())
    except (EOFError, ValueError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as an IDX file: {error}") from error


def _read_idx_split(files: dict[str, Path]) -> Dataset:
    if len(files) < 2:
        raise ValueError(f"{min(files.values())} needs a file of {min({'images', 'labels'} - files.keys())} beside it.")
    images, labels = _read_idx(files["images"], 3), _read_idx(files["labels"], 1)
    if len(images) != len(labels):
        raise ValueError(f"{files['images']} has {len(images)} images, and {files['labels']} {len(labels)} labels.")
    return _grey_images(images, labels)


def read_idx_folder(root: Path) -> DatasetDict:
    """The splits that `root` has, which may be none."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted(root.iterdir()):
        if (match := IDX_FILE.fullmatch(path.name)) and path.is_file() and not path.name.startswith("."):
            found.setdefault(match[1].lower(), {})[match[2].lower()] = path
    splits = {name: split_in(name.replace("t10k", "test")) or name for name in found}
    if len(set(splits.values())) < len(splits):  # EMNIST has several sets, each with its splits.
        splits = {name: name for name in found}
    return DatasetDict({splits[name]: _read_idx_split(files) for name, files in found.items()})


def find_idx_folder(root: Path, files: list[str]) -> Path:
    """Where among `files` the IDX files are, such as in torchvision's `MNIST/raw`, or else `root`."""
    folders = {(root / file).parent for file in files if IDX_FILE.fullmatch(Path(file).name)}
    if len(folders) > 1 and root not in folders:
        raise ValueError(f"There are IDX files in each of {sorted(map(str, folders))}. Give one of these folders.")
    return folders.pop() if len(folders) == 1 else root


def _load_npz(path: Path, key: str) -> NDArray:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return archive[key]
    except (ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot read {key!r} in {path} as an array of numbers or text: {error}") from error


def _role(key: str) -> str:
    """An array's name without its split."""
    return re.sub("|".join(filter(split_in, words(key))), "", plain(key), count=1)


def _named(keys: list[str], names: set[str], unnamed: str) -> list[str]:
    return [key for key in keys if key == unnamed or names.intersection(words(key))]


def _image_keys(keys: list[str], given: str | None) -> list[str]:
    if asked := [key for key in keys if given and _role(key) == _role(given)]:
        return asked
    return [key for key in _named(keys, IMAGE_KEYS, "arr_0") if not LABEL_KEYS.intersection(words(key))]


def _only(path: Path, found: list[str], option: str, keys: list[str]) -> str:
    if len(found) != 1:
        raise ValueError(f"Cannot tell which array of {path} to use. Set `{option}` (--{option}) to one of {keys}.")
    return found[0]


def _label_keys(path: Path, keys: list[str], given: str, count: int) -> list[str]:
    if asked := [key for key in keys if given and _role(key) == _role(given)]:
        return asked
    found = _named(keys, LABEL_KEYS, "arr_1") if given in ("", "label") else []
    found = [key for key in found if "names" not in words(key)] or found
    return [key for key in found if len(found) == 1 or _load_npz(path, key).shape[:1] == (count,)]


def _read_npz_split(path: Path, keys: list[str], options: DataOptions, labelled: bool) -> Dataset:
    arrays = {key: _load_npz(path, key) for key in _image_keys(keys, options.image_column)}
    found = [key for key in arrays if arrays[key].ndim >= min(3, max(array.ndim for array in arrays.values()))]
    key = _only(path, [key for key in found if _role(key) in IMAGE_KEYS] or found, "image_column", keys)
    array, keys = arrays[key], [other for other in keys if other != key]
    notes = notes_of(dataset := read_array(array))
    if options.image_column:
        dataset = dataset.rename_columns({dataset.column_names[0]: options.image_column})
    for column in dict.fromkeys(options.label_column or [""]) if labelled else ():
        # A test split may have no labels, and is then passed over.
        if (found := _label_keys(path, keys, column, len(array))) or (keys and split_in(key) in (None, "train")):
            name = _only(path, found, "label_column", keys)
            labels = _one_label_each(_load_npz(path, name), len(array), f"In {path}, {name!r}", "image")
            dataset = dataset.add_column(column or "label", labels.tolist())
    return with_notes(dataset, notes)


def read_npz(path: Path, options: DataOptions, labelled: bool) -> dict[str, Callable[[], Dataset]]:
    """Each split of arrays named as `train_images` and `train_labels`, or as `x_train` and `y_train`."""
    try:
        with zipfile.ZipFile(path) as archive:
            keys = [name.removesuffix(".npy") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise ValueError(f"Cannot read {path} as an .npz archive: {error}") from error
    if not (images := _image_keys(keys, options.image_column)):
        raise ValueError(f"{path} holds {keys}. Name its arrays `images` and `labels`, or `x_train` and `y_train`.")
    splits = {key: split_in(key) or "train" for key in keys}
    return {
        split: partial(_read_npz_split, path, [key for key in keys if splits[key] == split], options, labelled)
        for split in dict.fromkeys(splits[key] for key in images)
    }

"""Data that comes as arrays: vectors, scikit-learn's digits, and the IDX files of MNIST and Fashion-MNIST."""

import gzip
from pathlib import Path

import numpy as np
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image
from numpy.typing import ArrayLike, NDArray

IDX_IMAGES = "{}-images-idx3-ubyte.gz"
IDX_LABELS = "{}-labels-idx1-ubyte.gz"
IDX_SPLITS = {"train": "train", "test": "t10k"}


def read_vectors(values: ArrayLike) -> Dataset:
    array = np.asarray(values, dtype=np.float32)
    if array.ndim != 2:
        raise ValueError(f"The array has shape {array.shape}; vectors are (rows, size). Give images as a `Dataset`.")
    return Dataset.from_dict({"vector": array})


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
        content = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(content, ">u4", dimensions, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
    except (EOFError, ValueError, gzip.BadGzipFile) as error:
        raise ValueError(f"Cannot read {path} as an IDX file: {error}") from error


def read_idx_folder(root: Path) -> DatasetDict:
    """The splits that `root` has, which may be none."""
    return DatasetDict(
        {
            split: _grey_images(
                _read_idx(root / IDX_IMAGES.format(name), 3), _read_idx(root / IDX_LABELS.format(name), 1)
            )
            for split, name in IDX_SPLITS.items()
            if (root / IDX_IMAGES.format(name)).is_file()
        }
    )

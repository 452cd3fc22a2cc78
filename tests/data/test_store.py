"""Rows on disk: the right ones come back, and memory does not grow with their number."""

import gc
import hashlib
import tempfile
import tracemalloc

import numpy as np
import psutil
import pyarrow
import pytest
import torch
from datasets import Dataset, Features, Image, IterableDataset, Value
from PIL import Image as Picture

from diffusers_geoguide.data import store
from diffusers_geoguide.data.arrow import FileDataset, read_values
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.data.sources import open_split
from diffusers_geoguide.data.store import Store
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.pictures import reading as pictures

QUIET = DataOptions(progress=False)


@pytest.mark.parametrize("seed", range(5))
def test_a_store_reads_as_the_array_that_it_was_written_from(seed, monkeypatch):
    monkeypatch.setattr(store, "BYTES_AT_ONCE", 100)
    random = np.random.default_rng(seed)
    array = random.normal(size=(37, *random.integers(1, 5, size=3))).astype(np.float32).transpose(0, 3, 1, 2)
    rows = random.integers(37, size=50)
    for parts in array, np.array_split(array.astype(np.float64), 4):
        stored = Store(array.shape, np.float32, parts)
        np.testing.assert_array_equal(stored.read(rows.tolist()), array[rows])
        np.testing.assert_array_equal(np.concatenate(list(stored.batches())), array)
        assert stored.digest() == hashlib.sha256(array.tobytes()).hexdigest()


def test_data_that_the_disk_cannot_hold_is_refused_before_any_is_read():
    with pytest.raises(OSError, match="TMPDIR"):
        Store((10**12, 3, 32, 32), np.uint8, iter(pytest.fail, None))


@pytest.mark.parametrize("count", [0, 1, 300, 2500])
def test_rows_are_found_across_files_and_record_batches(tmp_path, count):
    Dataset.from_dict({"other": [0] * 2500, "row": range(2500)}).save_to_disk(tmp_path, num_shards=2)
    data = open_split(tmp_path, QUIET, ["train"], 0, None, 0)
    rows = np.sort(np.random.default_rng(count).permutation(2500)[:count])
    assert isinstance(data, FileDataset) and list(read_values(data, "row", rows)) == rows.tolist()
    reversed_ = open_split(data.sort("row", reverse=True), QUIET, ["train"], 0, None, 0)
    assert list(read_values(reversed_, "row", rows)) == (2499 - rows).tolist()


def test_a_stream_leaves_no_file_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    rows = [{"image": Picture.new("L", (2, 2)), "label": row % 2} for row in range(4)]
    images = load_labelled_images(
        IterableDataset.from_generator(lambda: iter(rows)), (1, 2, 2), QUIET, max_images=4, seed=0
    )
    gc.collect()
    assert len(images) == 4 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["stream", "folder", "saved"])
def test_resident_memory_does_not_grow_with_the_images(tmp_path, kind, monkeypatch):
    count, shape = 4000, (3, 96, 96)
    Picture.new("RGB", shape[1:]).save(tmp_path / "black.bmp")
    content = (tmp_path / "black.bmp").read_bytes()

    def rows():
        return ({"image": {"bytes": content, "path": None}, "label": row % 2} for row in range(count))

    features, source = Features(image=Image(), label=Value("int64")), tmp_path / "data"
    if kind == "stream":
        source = IterableDataset.from_generator(rows, features)
    elif kind == "saved":
        Dataset.from_generator(rows, features, cache_dir=str(tmp_path / "cache")).save_to_disk(source)
    else:
        for row in range(count):
            (source / str(row % 2)).mkdir(parents=True, exist_ok=True)
            (source / str(row % 2) / f"{row}.bmp").hardlink_to(tmp_path / "black.bmp")
    process, resident, to_pixels = psutil.Process(), [], pictures.to_pixels

    def watched(*arguments):
        resident.append(process.memory_info().rss)
        return to_pixels(*arguments)

    monkeypatch.setattr(pictures, "to_pixels", watched)
    images = load_labelled_images(source, shape, QUIET, max_images=count, seed=0)
    for batch in torch.arange(count).split(32):
        images.pixels(batch)
    assert max(*resident, process.memory_info().rss) - resident[0] < 0.25 * count * np.prod(shape)


@pytest.mark.parametrize("kind", ["stream", "folder"])
def test_allocated_memory_does_not_grow_with_the_images(tmp_path, kind):
    noise = Picture.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8))

    def peak(count):
        source = IterableDataset.from_generator(lambda: ({"image": noise, "label": row % 2} for row in range(count)))
        if kind == "folder":
            source = tmp_path / str(count)
            for row in range(count):
                (source / str(row % 2)).mkdir(parents=True, exist_ok=True)
                noise.save(source / str(row % 2) / f"{row}.bmp")
        held = pyarrow.total_allocated_bytes()
        tracemalloc.start()
        images = load_labelled_images(source, (3, 96, 96), QUIET, max_images=count, seed=0)
        used = tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - held
        tracemalloc.stop()
        assert len(images) == count and isinstance(images.store, Store)
        return used

    few, many = peak(100), peak(600)
    assert many - few < 0.1 * 500 * 3 * 96 * 96

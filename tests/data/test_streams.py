"""Streams and Parquet files."""

import numpy as np
import pytest
from datasets import ClassLabel, Features, Image, IterableDataset
from PIL import Image as Picture
from toys import stored

from diffusers_geoguide import train_base
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.options import DataOptions


def load(source, limit=1000, shape=(1, 2, 2), **options):
    return load_labelled_images(source, shape, DataOptions(progress=False, **options), max_images=limit, seed=0)


def numbered(labels, features=None, read=None):
    """Each image's grey level is its row's number."""

    def rows():
        for index, label in enumerate(labels):
            (read if read is not None else []).append(index)
            yield {"image": Picture.new("L", (2, 2), index), "label": label}

    return IterableDataset.from_generator(rows, features=features)


def test_a_stream_that_is_sorted_by_class_loses_no_class():
    images = load(numbered(["cat"] * 150 + [None] * 7 + ["dog"] * 90 + ["ant"] * 3), limit=43)
    assert (images.class_names, images.class_counts.tolist()) == (["ant", "cat", "dog"], [3, 20, 20])
    rows = stored(images)[:, 0, 0, 0]
    assert images.labels.tolist() == np.select([rows < 150, rows < 247], [1, 2], 0).tolist()
    assert images.num_unlabelled == 7 and rows[images.labels == 1].max() > 100


def test_a_stream_ends_early_once_every_class_has_its_share_or_when_told():
    read, features = [], Features(image=Image(), label=ClassLabel(names=["b", "a"]))
    images = load(numbered([0, 1] * 100, features, read), limit=10)
    assert (images.class_names, images.class_counts.tolist()) == (["b", "a"], [5, 5]) and stored(images).max() == 9
    assert stored(load(numbered([0, 1] * 100), max_stream_rows=8)).max() == 7


def test_missing_attributes_do_not_end_a_stream_early():
    pairs = [(0, 0), (0, 1), (0, None), (None, 0)] * 20 + [(1, 0), (1, 1)] * 20
    features = Features(image=Image(), a=ClassLabel(names=["cat", "fox"]), b=ClassLabel(names=["x", "y"]))
    rows = [{"image": Picture.new("L", (2, 2)), "a": a, "b": b} for a, b in pairs]
    images = load(IterableDataset.from_generator(lambda: iter(rows), features), 24, label_column=["a", "b"])
    assert images.class_counts[images.class_names.index("a=fox")] == 8


def test_a_base_trains_on_a_stream(capsys):
    train_base(numbered([0] * 200), max_images=20, model_width=8, max_train_steps=1)
    assert "20 images" in capsys.readouterr().out


@pytest.mark.parametrize("streaming", [False, True])
def test_parquet_files_and_folders(dataset, tmp_path, streaming):
    dataset.to_parquet(tmp_path / "my photos" / "train.parquet")
    for source in tmp_path / "my photos", tmp_path / "my photos" / "train.parquet":
        assert load(source, shape=(1, 8, 8), streaming=streaming).digest() == load(dataset, shape=(1, 8, 8)).digest()
    folder = (tmp_path / "my photos").rename(tmp_path / "photos [1]")
    assert len(load(folder / "train.parquet", streaming=streaming)) == len(dataset)
    with pytest.raises(ValueError, match="Rename the folder"):
        load(folder, streaming=streaming)


@pytest.mark.parametrize("typed", [False, True])
def test_only_the_wanted_classes_share_a_streams_limit(typed):
    features = Features(image=Image(), label=ClassLabel(names=list("abcde"))) if typed else None
    stream, options = numbered(list(range(5) if typed else "abcde") * 50, features), DataOptions(progress=False)
    images = load_labelled_images(stream, (1, 2, 2), options, max_images=40, seed=0, class_names=["d", "b"])
    assert images.class_counts.tolist() == [20, 20] and set(stored(images)[images.labels == 0].ravel() % 5) == {3}
    with pytest.raises(ValueError, match=r"only \['a', 'b', 'c', 'd', 'e'\]"):
        load_labelled_images(stream, (1, 2, 2), options, max_images=40, seed=0, class_names=["d", "x"])


def test_a_stream_with_no_labels_says_so():
    features = Features(image=Image(), label=ClassLabel(names=["a", "b"]))
    with pytest.raises(ValueError, match="at least two classes"):
        load(numbered([-1] * 5, features))

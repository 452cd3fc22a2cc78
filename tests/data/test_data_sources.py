"""Archives, Parquet files, the Hub, and the choice of split."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset, DatasetDict, IterableDatasetDict, load_dataset
from hub_server import TOKEN
from readers import load, members, shaded, table, unlabelled, write
from toys import NAMES, stored

from diffusers_geoguide import Evaluator
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.locations import is_path
from diffusers_geoguide.options import FitOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:diffusers_geoguide")
LEVELS = np.arange(40, 44, dtype=np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
EXPECTED = {"0": [40, 42], "1": [41, 43]}


def test_every_kind_of_source_gives_the_same_tensors(dataset, tmp_path):
    dataset.save_to_disk(tmp_path / "arrow")
    dataset.to_parquet(tmp_path / "parquet" / "train-00000-of-00001.parquet")
    expected = load(dataset)
    for source in (
        tmp_path / "arrow",
        str(tmp_path / "parquet"),
        DatasetDict(train=dataset),
        dataset.with_format("torch"),
    ):
        images = load(source)
        assert images.class_names == NAMES and torch.equal(images.labels, expected.labels)
        np.testing.assert_array_equal(stored(images), stored(expected))
    shuffled = dataset.shuffle(seed=0).select(range(50))
    assert load(shuffled).labels.tolist() == list(shuffled["label"])
    np.testing.assert_array_equal(stored(load(shuffled))[7, 0], np.asarray(shuffled[7]["image"]))


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(str(tmp_path / "missing"))
    assert is_path("data/photos/missing") and not any(map(is_path, ["me/photos", "hf://datasets/me/photos"]))


def test_figures_beside_parquet_files_are_not_the_data(dataset, tmp_path):
    dataset.to_parquet(write(tmp_path, "figures/1.png", "logos/2.png") / "data" / "train-00000-of-00001.parquet")
    assert load(tmp_path).digest() == load(dataset).digest()
    (tmp_path / "data" / "train-00000-of-00001.parquet").rename(tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="both as files and in"):
        load(tmp_path)
    Dataset.from_dict({"image": [b"plain bytes"]}).to_parquet(tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="both as files and in"):
        load(tmp_path)
    (tmp_path / "data.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"Cannot read .*data\.parquet"):
        load(tmp_path)


@pytest.mark.parametrize("form", [str, Path.read_bytes, lambda path: {"path": str(path)}])
def test_a_column_may_hold_paths_or_bytes(tmp_path, form):
    expected = load(write(tmp_path / "photos", "cat/1.png", "dog/1.png")).digest()
    data = Dataset.from_dict({"image": [*map(form, sorted(tmp_path.rglob("*.png")))], "label": ["cat", "dog"]})
    data.to_parquet(tmp_path / "data.parquet")
    for source in data, tmp_path / "data.parquet", data.to_iterable_dataset():
        assert load(source).digest() == expected


@pytest.mark.parametrize("option", [{"streaming": True}, {"dataset_config_name": "small"}])
def test_options_that_a_folder_ignores_are_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"`{min(option)}` does not apply"):
        load(write(tmp_path, "cat/1.png", "dog/1.png"), **option)


@pytest.mark.parametrize(
    "arrays",
    [
        {"train_images": LEVELS, "train_labels": [[0], [1]] * 2, "test_images": LEVELS[:1], "test_labels": [[0]]},
        {"x_train": LEVELS[..., None].repeat(3, 3), "y_train": [[1, 0], [0, 1]] * 2},
        {"images": LEVELS[:, None], "labels": [b"0", b"1"] * 2, "label_names": ["a", "b"]},
        {"train_images": LEVELS, "train_labels": [0, 1] * 2, "train_img_id": range(4), "img": range(4)},
        {"arr_0": LEVELS / 255, "arr_1": [0.0, 1.0] * 2},
    ],
)
def test_npz_archives(tmp_path, arrays):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    assert members(load(tmp_path / "a.npz")) == members(load(tmp_path)) == EXPECTED


@pytest.mark.parametrize(
    ("labels", "message"),
    [([[1, 1], [0, 1]] * 2, "multi-label"), ([0, 1], "4 images"), (np.array([{}] * 4), "numbers or text")],
)
def test_an_archives_labels_may_be_refused_and_its_pictures_still_train(tmp_path, labels, message):
    np.savez(tmp_path / "a.npz", images=LEVELS, labels=labels)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.npz")
    assert len(unlabelled(tmp_path / "a.npz")) == 4


@pytest.mark.parametrize("name", ["train-{}-idx{}-ubyte", "train-{}.idx{}-ubyte", "emnist-digits-train-{}-idx{}-ubyte"])
def test_unpacked_idx_files(tmp_path, name):
    (tmp_path / name.format("images", 3)).write_bytes(np.array([2051, 4, 8, 8], ">u4").tobytes() + LEVELS.tobytes())
    with pytest.raises(ValueError, match="needs a file of labels"):
        load(tmp_path)
    (tmp_path / name.format("labels", 1)).write_bytes(np.array([2049, 4], ">u4").tobytes() + bytes([0, 1, 0, 1]))
    assert members(load(tmp_path)) == EXPECTED


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("test", [{"label": [-1, -1]}, {"label": ["unknown"] * 2}, {"id": [1, 2]}])
def test_an_evaluation_uses_and_names_the_first_labelled_split(tmp_path, capsys, test, streamed):
    splits = {"train": table(label=["a", "b"] * 9), "validation": table(label=["a", "b"] * 6), "test": table(**test)}
    data = DatasetDict(splits)
    if streamed:
        data = IterableDatasetDict({name: split.to_iterable_dataset() for name, split in splits.items()})
    evaluator = Evaluator(data, ["a", "b"], (1, 8, 8), lambda images: images.flatten(1), cache_dir=tmp_path)
    assert len(evaluator.scorer.real) == 12 and "The split is 'validation'" in capsys.readouterr().out


def test_only_the_split_in_use_is_downloaded_and_it_then_works_offline(hub, tmp_path, monkeypatch):
    for split, count in ("train", 2), ("test", 3):
        table(label=["a", "b"] * count).to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    hub.put("datasets/me/two-splits", tmp_path)
    hub.requests.clear()
    assert len(load("me/two-splits")) == 4
    assert not [path for method, path in hub.requests if method == "GET" and "/resolve/" in path and "test-" in path]
    with monkeypatch.context() as patch:
        patch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        assert len(load("me/two-splits")) == 4
    assert len(load("me/two-splits", split="test")) == 6
    assert load_dataset("me/two-splits").num_rows == {"train": 4, "test": 6}


@pytest.mark.parametrize("streaming", [False, True])
def test_the_token_reaches_a_private_data_set(hub, tmp_path, streaming):
    name = f"me/private-{streaming}"
    hub.put(f"datasets/{name}", shaded(tmp_path, "a/1.png", "b/1.png"))
    hub.repositories[f"datasets/{name}"].private = True
    options = FitOptions(hub_token=TOKEN, streaming=streaming, progress=False)
    images = load_labelled_images(name, (1, 8, 8), options, max_images=9, seed=0)
    assert members(images) == {"a": [0], "b": [1]} and TOKEN not in repr(images)


def test_one_of_an_archives_arrays_can_be_chosen(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=LEVELS[::-1], train_scans=LEVELS, train_fine_labels=[0, 0, 1, 1], y_train=[0, 1] * 2)
    with pytest.raises(ValueError, match=r"--label_column.*'train_fine_labels', 'y_train'"):
        load(path)
    for name in "y", "y_train":
        assert members(load(path, image_column="scans", label_column=name)) == EXPECTED
    with pytest.raises(ValueError, match="--label_column"):
        load(path, label_column="coarse")


def test_idx_files_are_found_where_torchvision_keeps_them(tmp_path):
    for name in "MNIST", "KMNIST":
        (raw := tmp_path / name / "raw").mkdir(parents=True)
        (raw / "train-images-idx3-ubyte").write_bytes(np.array([2051, 4, 8, 8], ">u4").tobytes() + LEVELS.tobytes())
        (raw / "train-labels-idx1-ubyte").write_bytes(np.array([2049, 4], ">u4").tobytes() + bytes([0, 1, 0, 1]))
    assert members(load(tmp_path / "MNIST")) == EXPECTED
    with pytest.raises(ValueError, match=r"KMNIST.*Give one"):
        load(tmp_path)

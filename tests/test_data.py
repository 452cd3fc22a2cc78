import json
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value
from datasets import Image as ImageFeature
from PIL import Image
from toys import NAMES, bars_dataset, seeded, stored

from diffusers_geoguide.data.labelled import load_labelled_images
from diffusers_geoguide.data.samples import open_samples
from diffusers_geoguide.locations import is_path
from diffusers_geoguide.options import DataOptions


def load(source, shape=(1, 8, 8), max_images=1000, class_names=None, **options):
    options = DataOptions(progress=False, **options)
    return load_labelled_images(source, shape, options, max_images=max_images, seed=0, class_names=class_names)


def unlabelled(source):
    return open_samples(source, DataOptions(), None)[0]


def counts(images):
    return dict(zip(images.class_names, images.class_counts.tolist(), strict=True))


def write(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(root / path)
    return root


def table(**columns):
    rows = len(next(iter(columns.values())))
    return Dataset.from_dict({"img": [Image.new("L", (8, 8), row) for row in range(rows)], **columns})


def test_class_folders_may_be_named_like_splits(tmp_path):
    write(tmp_path, "bus/1.JPG", "bus/test 1.png", "car/more/2.png", "train/3.png", "loose.png")
    write(tmp_path, ".hidden/4.png", "bus/.5.png", "__MACOSX/bus/6.png")
    for name in "notes.txt", "scan.pdf", "labels.h5":
        (tmp_path / "car" / name).write_text("not a picture")
    images = load(tmp_path)
    assert images.describe() == "4 images in 3 classes ('bus': 2, 'car': 1, 'train': 1). Skipped 1 unlabelled."


def test_split_folders_and_one_mapping_for_all_of_them(tmp_path):
    write(
        tmp_path, "train/1/a.png", "train/2/a.png", "train/10/a.png", "test/2/a.png", "test/10/a.png", "test/10/b.png"
    )
    assert load(tmp_path).class_names == ["1", "2", "10"]
    assert load(tmp_path, split="test", class_names=["10", "2"]).labels.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match=r"no class named \['1'\]"):
        load(tmp_path, split="test", class_names=["1", "2", "10"])
    with pytest.raises(ValueError, match=r"no split 'dev'.*\['test', 'train'\]"):
        load(tmp_path, split="dev")


@pytest.mark.parametrize(
    "paths", [("a.png", "b.png"), ("train/a.png", "test/b.png"), ("training/a.png", "test1/b.png"), ("cat/a.png",), ()]
)
def test_folders_without_classes_are_shown_the_layout(tmp_path, paths):
    with pytest.raises(ValueError, match=r"cat/1\.png"):
        load(write(tmp_path, *paths))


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


def test_several_label_columns_are_asked_about():
    data = table(fine_label=[0, 1, 2], coarse_label=[0, 0, 1]).cast_column("fine_label", ClassLabel(names=NAMES))
    data = data.cast_column("coarse_label", ClassLabel(names=["a", "b"]))
    with pytest.raises(ValueError, match=r"--label_column.*'fine_label', 'coarse_label'"):
        load(data)
    assert counts(load(data, label_column="coarse_label")) == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["dog", None, "cat", "", "dog"], {"cat": 1, "dog": 2}),
        (["dog", "-1", "cat", "-1.0", "dog"], {"cat": 1, "dog": 2}),
        ([10, -1, 2, None, 10], {"2": 1, "10": 2}),
        ([1.0, float("nan"), 0.0, -1.0, 1.0], {"0": 1, "1": 2}),
    ],
)
def test_unlabelled_rows_are_counted_and_never_a_class(labels, expected):
    images = load(table(label=labels))
    assert counts(images) == expected and images.num_unlabelled == 2
    assert stored(images)[:, 0, 0, 0].tolist() == [0, 2, 4] and images.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0.5, 1.5], "one name or whole number"), ([[0], [1]], "one name or whole number"), (["a", "a"], "two classes")],
)
def test_columns_that_are_not_classes_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        load(table(label=labels))


def test_too_many_classes_are_refused_before_any_image_is_read():
    features = Features(image=ImageFeature(), label=Value("int64"))
    with pytest.raises(ValueError, match="the limit is 2000"):
        load(Dataset.from_dict({"image": ["missing.png"] * 2001, "label": range(2001)}, features))


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    picture = Image.new("RGB", (16, 16), "white")
    picture.paste((102, 102, 102), (0, 0, 16, 8))
    cutout = picture.convert("RGBA")
    cutout.paste((0, 0, 0, 0), (0, 8, 16, 16))
    wide = Image.new("RGB", (64, 32), "black")
    wide.paste(picture.resize((32, 32), Image.Resampling.NEAREST), (16, 0))
    upright = Image.Exif()
    upright[0x0112] = 6
    folder = write(tmp_path, "other/1.png") / "same"
    folder.mkdir()
    picture.convert("L").save(folder / "grey.png")
    picture.convert("P").save(folder / "palette.gif")
    picture.convert("CMYK").save(folder / "cmyk.tiff")
    cutout.save(folder / "rgba.png")
    wide.save(folder / "wide.png")
    Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 257).save(folder / "16-bit.png")
    picture.rotate(90).save(folder / "rotated.JPG", exif=upright, quality=100)
    for channels in 1, 3:
        images = load(tmp_path, (channels, 16, 16))
        read = stored(images)[images.labels == 1].astype(int)[..., 2:-2]
        assert read.shape[:2] == (7, channels)
        assert np.abs(read[:, :, :6] - 102).max() <= 2 and np.abs(read[:, :, 10:] - 255).max() <= 2


def test_a_damaged_image_is_named(tmp_path):
    write(tmp_path, "a/1.png", "b/cut.png")
    (tmp_path / "b/cut.png").write_bytes((tmp_path / "b/cut.png").read_bytes()[:45])
    with pytest.raises(ValueError, match=r"Cannot read the image .*cut\.png"):
        load(tmp_path)


def test_a_missing_folder_is_not_taken_for_a_hub_id(tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load(str(tmp_path / "missing"))
    assert is_path("data/photos/missing") and not any(map(is_path, ["me/photos", "hf://datasets/me/photos"]))


def test_limits_and_draws_favour_no_class():
    images = load(bars_dataset((300, 3, 100)), max_images=103)
    assert images.class_counts.tolist() == [50, 3, 50]
    kept, held = images.hold_out(10, seeded())
    assert held.class_counts.tolist() == [5, 0, 5] and not set(kept.rows.tolist()) & set(held.rows.tolist())
    drawn = images.balanced_indices(150, seeded())
    assert images.labels[drawn].bincount().tolist() == [50] * 3 and len(drawn.unique()) == 103


@pytest.mark.parametrize("folders", [("Training", "Testing"), ("seg_train", "seg_test"), ("train", "out")])
def test_folders_that_may_be_splits_are_not_taken_for_classes(tmp_path, folders):
    with pytest.raises(ValueError, match="a split or a class"):
        load(write(tmp_path, *(f"{folder}/{name}/1.png" for folder in folders for name in ("cat", "dog"))))


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\ntest 1.png,NA\ntrain/2.png,007\n3.png,\n",
        '\ufefffile_name;label\r\n"test 1.png";NA \r\ntrain\\2.png;007\r\n;\r\n3.png;\r\n',
    ],
)
def test_a_metadata_file_keeps_its_labels_as_typed(tmp_path, text):
    (write(tmp_path, "test 1.png", "train/2.png", "3.png") / "metadata.csv").write_bytes(text.encode())
    images = load(tmp_path)
    assert (images.class_names, images.labels.tolist(), images.num_unlabelled) == (["007", "NA"], [1, 0], 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        (b"file_name,label\n1.png,caf\xe9\n", "UTF-8"),
        (b"file_name,label\n", "lists no images"),
        (b"1.png,a\n2.png,b\n", "header"),
        (b"file_name,label\n1.png,a\n1.png,b\n", "more than once"),
        (b"file_name,label\n1.png,a\ngone.png,b\n", r"gone\.png"),
    ],
)
def test_a_faulty_metadata_file_is_named(tmp_path, content, message):
    (write(tmp_path, "1.png", "2.png") / "metadata.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_an_accent_is_one_class_however_it_is_stored():
    assert counts(load(table(label=["caf\u00e9", "cafe\u0301", "bar"]))) == {"bar": 1, "caf\u00e9": 2}


def test_a_jsonl_column_may_mix_names_with_minus_one(tmp_path):
    rows = [{"file_name": f"{index}.png", "label": label} for index, label in enumerate(["dog", -1, "cat", None])]
    (write(tmp_path, *(row["file_name"] for row in rows)) / "metadata.jsonl").write_text(
        "\n".join(map(json.dumps, rows))
    )
    images = load(tmp_path)
    assert counts(images) == {"cat": 1, "dog": 1} and images.num_unlabelled == 2


@pytest.mark.parametrize("stray", ["notes.parquet", "cat/notes.parquet", "state.json"])
def test_a_stray_table_loses_no_image(tmp_path, stray):
    write(tmp_path, "cat/1.png", "cat/2.png", "cat/train 1.png", "dog/1.png", "dog/2.png")
    Dataset.from_dict({"note": ["x"], "image": [1]}).to_parquet(tmp_path / stray)
    assert counts(load(tmp_path)) == {"cat": 3, "dog": 2}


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


@pytest.mark.parametrize("pixels", [np.zeros((2, 8, 8), np.uint8), np.zeros((2, 8, 8, 3))])
def test_a_column_of_arrays_is_shown_the_way_out(pixels):
    with pytest.raises(ValueError, match="fromarray"):
        load(Dataset.from_dict({"image": pixels, "label": [0, 1]}))


def test_colour_arrays_are_read_as_they_are():
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    images = load(Dataset.from_dict({"image": pixels, "label": [0, 1]}), (3, 8, 8))
    np.testing.assert_array_equal(stored(images), pixels.transpose(0, 3, 1, 2))


def test_one_class_is_not_named_after_its_split(tmp_path):
    def names(folder, *paths):
        root = write(tmp_path / folder, *paths)
        return load_labelled_images(root, (1, 8, 8), DataOptions(), max_images=9, seed=0, min_classes=1).class_names

    assert names("a", "train/zebra/1.png") == names("b", "train/zebra/1.png", "test/zebra/1.png") == ["zebra"]
    for folder, path in ("c", "train/1.png"), ("d", "training/zebra/1.png"):
        with pytest.raises(ValueError, match="Lay them out"):
            names(folder, path)
    assert names("e", "freight train/1.png") == ["freight train"]


def test_jsonl_dates_stay_text_and_a_broken_line_is_shown(tmp_path):
    text = '{"file_name": "1.png", "date": "2021-05-01"}\r\n\r\n{"file_name": "2.png", "date": "2021-06-01"}'
    (write(tmp_path, "1.png", "2.png") / "metadata.jsonl").write_text(text, "utf-8-sig")
    assert load(tmp_path, label_column="date").class_names == ["2021-05-01", "2021-06-01"]
    (tmp_path / "metadata.jsonl").write_text(text[:-1])
    with pytest.raises(ValueError, match=r"not JSON.*2\.png"):
        load(tmp_path)


@pytest.mark.parametrize("form", [str, Path.read_bytes, lambda path: {"path": str(path)}])
def test_a_column_may_hold_paths_or_bytes(tmp_path, form):
    expected = load(write(tmp_path / "photos", "cat/1.png", "dog/1.png")).digest()
    data = Dataset.from_dict({"image": [*map(form, sorted(tmp_path.rglob("*.png")))], "label": ["cat", "dog"]})
    data.to_parquet(tmp_path / "data.parquet")
    for source in data, tmp_path / "data.parquet", data.to_iterable_dataset():
        assert load(source).digest() == expected


def test_links_are_followed_unless_they_loop(tmp_path):
    write(tmp_path, "photos/cat/1.png", "elsewhere/1.png")
    (tmp_path / "photos" / "dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos" / "loop").symlink_to("loop")
    assert counts(load(tmp_path / "photos")) == {"cat": 1, "dog": 1}


def test_samples_and_evaluations_are_no_class(tmp_path):
    write(tmp_path, "cat/grid.png", "cat/images/1.png", "dog/1.png", "scores/samples-1.png")
    write(tmp_path, "out/grid.png", "out/images/00000-cat.png")
    (tmp_path / "scores" / "results.json").write_text("{}")
    assert counts(load(tmp_path)) == {"cat": 2, "dog": 1}


@pytest.mark.parametrize(
    "folders",
    [
        ["train", "test", "unlabeled"],
        ["seg_train/x", "seg_test/x", "seg_pred"],
        ["train_images", "test", "unlabeled"],
        ["train2014", "val2017", "masks"],
        ["Training Data", "Testing Images", "extra"],
        ["unlabeled", *(f"{name}_{split}" for name in "abcdefghij" for split in ("train", "test"))],
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    write(tmp_path, *(f"{folder}/1.png" for folder in folders))
    for read in load, unlabelled:
        with pytest.raises(ValueError, match="look like splits"):
            read(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["freight train", "passenger train"],
        ["control", "test_1", "test_2"],
        ["freight train", "passenger train", "test tube", "van"],
        ["test", "train", *(f"word {index}" for index in range(30))],
    ],
)
def test_classes_are_not_taken_for_splits(tmp_path, names):
    write(tmp_path, *(f"{name}/1.png" for name in names))
    assert load(tmp_path).class_names == names and len(unlabelled(tmp_path)) == len(names)


@pytest.mark.parametrize("option", [{"streaming": True}, {"dataset_config_name": "small"}])
def test_options_that_a_folder_ignores_are_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"`{min(option)}` does not apply"):
        load(write(tmp_path, "cat/1.png", "dog/1.png"), **option)

"""Classes and splits from folders, and what is left out of them."""

import os
import sys

import numpy as np
import pytest
from PIL import Image
from readers import counts, load, members, shaded, unlabelled, write
from toys import stored

from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.options import DataOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:diffusers_geoguide")


def test_class_folders_may_be_named_like_splits(tmp_path):
    write(tmp_path, "bus/1.JPG", "bus/test 1.png", "car/more/2.png", "train/3.png", "loose.png")
    write(tmp_path, ".hidden/4.png", "bus/.5.png", "__MACOSX/bus/6.png")
    for name in "notes.txt", "scan.pdf", "labels.h5":
        (tmp_path / "car" / name).write_text("not a picture")
    images = load(tmp_path)
    assert images.describe().startswith("4 images in 3 classes ('bus': 2, 'car': 1, 'train': 1). Skipped 1 unlabelled.")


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


@pytest.mark.parametrize("folders", [("Training", "Testing"), ("seg_train", "seg_test"), ("train", "out")])
def test_folders_that_may_be_splits_are_not_taken_for_classes(tmp_path, folders):
    with pytest.raises(ValueError, match="a split or a class"):
        load(write(tmp_path, *(f"{folder}/{name}/1.png" for folder in folders for name in ("cat", "dog"))))


def test_one_class_is_not_named_after_its_split(tmp_path):
    def names(folder, *paths):
        root = write(tmp_path / folder, *paths)
        return load_labelled_images(root, (1, 8, 8), DataOptions(), max_images=9, seed=0, min_classes=1).class_names

    assert names("a", "train/zebra/1.png") == names("b", "train/zebra/1.png", "test/zebra/1.png") == ["zebra"]
    for folder, path in ("c", "train/1.png"), ("d", "training/zebra/1.png"):
        with pytest.raises(ValueError, match="Lay them out"):
            names(folder, path)
    assert names("e", "freight train/1.png") == ["freight train"]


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


@pytest.mark.parametrize(
    "names",
    [
        ("part_1", "part_2"),
        ("part_a", "part_b"),
        ("PartA", "PartB"),
        ("images_001", "images_002"),
        ("batch-1", "batch-2"),
        ("00000", "00001"),
    ],
)
def test_parts_are_classes_only_when_asked_for(tmp_path, names):
    write(tmp_path, *(f"{name}/1.png" for name in names))
    with pytest.raises(ValueError, match=f"'{names[0]}'.*parts or shards.*'folder'"):
        load(tmp_path)
    assert load(tmp_path, label_column="folder").class_names == list(names) and len(unlabelled(tmp_path)) == 2


@pytest.mark.parametrize(
    "names", [["-1", "0", "1"], ["PARTS", "party"], ["class_1", "class_2"], ["0.5", "1.0"], ["1990", "2000", "null"]]
)
def test_a_folders_name_is_a_class_as_it_stands(tmp_path, names):
    assert sorted(load(write(tmp_path, *(f"{name}/1.png" for name in names))).class_names) == names


def test_system_folders_and_links_add_no_picture(tmp_path):
    root = shaded(tmp_path / "pets", "cat/1.png", "dog/1.png", "#recycle/1.png", "cat/@eaDir/1.png/thumb.png")
    write(tmp_path, "pets/System Volume Information/1.png", "private/1.png")
    for link, target in ("alias", "dog"), ("cat/up", ".."), ("cat/top", "../.."), ("dog/cat", "../cat"):
        (root / link).symlink_to(target)
    assert members(load(root)) == {"cat": [0], "dog": [1]}


def test_a_class_keeps_its_own_pictures_beside_samples(tmp_path):
    shaded(tmp_path, "cat/1.png", "cat/images/2.png", "dog/1.png", "cat/grid-2.png", "cat/images-2/00000-cat.png")
    assert members(load(tmp_path)) == {"cat": [0, 1], "dog": [2]}


def test_files_that_may_be_pictures_reach_a_quiet_run_in_one_warning(tmp_path):
    write(tmp_path, "cat/1.png", "dog/1.png")
    for name in "a.HEIC", "b.heic", "c.dcm", "d.CR2", "download", "more.zip":
        (tmp_path / "cat" / name).write_bytes(b"x")
    (tmp_path / "dog" / "gone.png").symlink_to("nowhere")
    with pytest.warns(UserWarning) as caught:
        summary = load(tmp_path).describe()
    (message,) = (str(warning.message) for warning in caught)
    for kind in "HEIC", ": 2 ", "DICOM", "RAW", "no extension", "archives", "broken links":
        assert kind in message and kind in summary
    assert str(tmp_path) not in summary


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("{}/images/{}.png", "{}/masks/{}.png"),
        ("{}/{}.png", "{}/Ground Truth/{}.png"),
        ("{}/{}.png", "{}/{}_mask.png"),
        ("{}/{}.png", "{}/mask-{}.bmp"),
        ("{}/{}_sat.png", "{}/{}_mask.png"),
        ("{}/img_{}.png", "{}/mask_{}.png"),
        ("{}/{}.bmp", "{}/{}.png"),
        ("images/{}/{}.png", "annotations/{}/{}.png"),
        ("{}/{}.png", "segmentation/{}-{}.png"),
        ("{}/{}.png", "{} GT/{}.png"),
    ],
)
def test_masks_are_left_out(tmp_path, picture, mask):
    noise = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    for name in [form.format(pet, row) for form in (picture, mask) for pet in ("cat", "dog") for row in range(2)]:
        write(tmp_path, name)
    for name in [picture.format(pet, row) for pet in ("cat", "dog") for row in range(2)]:
        Image.fromarray(noise).save(tmp_path / name)
    with pytest.warns(UserWarning, match="masks: 4"):
        images = load(tmp_path)
    assert counts(images) == {"cat": 2, "dog": 2} and (stored(images) == noise).all()


@pytest.mark.parametrize(
    "names", [["mask", "no_mask"], ["with_mask", "without_mask"], ["gloves", "hats", "masks"], ["mask", "other images"]]
)
def test_a_class_may_be_called_mask(tmp_path, names):
    assert load(write(tmp_path, *(f"{name}/1.png" for name in names))).class_names == names


def test_photographs_may_be_named_as_masks_or_share_a_stem(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8)
    for name in "a/1_mask.png", "a/1_bare.png", "b/1.png", "b/1.bmp":
        Image.fromarray(noise).save(write(tmp_path, name) / name)
    assert counts(load(tmp_path)) == {"a": 2, "b": 2}


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow only Unicode names.")
def test_a_name_that_is_not_unicode_is_shown(tmp_path):
    with pytest.raises(ValueError, match=r"dog/caf.*Rename"):
        load(write(tmp_path, "cat/1.png", os.fsdecode(b"dog/caf\xe9.png")))

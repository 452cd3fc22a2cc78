"""Tables that list a folder's pictures."""

import json

import pandas as pd
import pytest
from datasets import Dataset
from readers import counts, lines, load, members, shaded, unlabelled, write

from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.options import DataOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:diffusers_geoguide")
IDS = [f"{index:03}" for index in range(1, 7)]
PETS = ["cat", "dog"] * 3
PAIRS = list(zip(IDS, PETS, strict=True))
EXPECTED = {"cat": [0, 2, 4], "dog": [1, 3, 5]}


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
        (b"file_name,label\n1.png,caf\x81\n", "UTF-8"),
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


def test_jsonl_dates_stay_text_and_a_broken_line_is_shown(tmp_path):
    text = '{"file_name": "1.png", "date": "2021-05-01"}\r\n\r\n{"file_name": "2.png", "date": "2021-06-01"}'
    (write(tmp_path, "1.png", "2.png") / "metadata.jsonl").write_text(text, "utf-8-sig")
    assert load(tmp_path, label_column="date").class_names == ["2021-05-01", "2021-06-01"]
    (tmp_path / "metadata.jsonl").write_text(text[:-1])
    with pytest.raises(ValueError, match=r"not JSON.*2\.png"):
        load(tmp_path)


def rows(form, *top):
    return "\n".join(
        [
            *top,
            *(
                form.format(id=id, n=int(id), pet=pet, cat=int(pet == "cat"), dog=int(pet == "dog"))
                for id, pet in PAIRS
            ),
        ]
    )


@pytest.fixture
def flat(tmp_path):
    return shaded(tmp_path, *(f"images/{id}.png" for id in IDS))


COCO = {
    "images": [{"id": int(id) + 50, "file_name": f"{id}.png"} for id in IDS],
    "annotations": [{"image_id": int(id) + 50, "category_id": PETS.index(pet)} for id, pet in PAIRS * 2],
    "categories": [{"id": 0, "name": "cat"}, {"id": 1, "name": "dog"}],
}
FORMS = [
    ("a.csv", rows("{id}.PNG,{pet}", "Photo,Species")),
    ("a.CSV", rows("{pet};1,5;images\\{id}.png;", "\ufeffsep=;", "Label ;weight;path;")),
    ("a.csv", rows('{n}, "{pet}"', "My pets", "Exported,today", "", "id, label", "-,name") + "\n,\n"),
    ("a.csv", rows("{n}.0,{pet}", "ID,Class")),
    ("a.csv", rows("{n},{id}.jpg,{pet}", ",scan,kind")),
    ("a.csv", rows("{id}.png,{pet}")),
    ("a.csv", rows("{id}.png,{pet},{n}\n{id}.png,{pet},0", "file,class,left")),
    ("a.tsv", rows("C:\\Users\\me\\my pets\\{id}.png\t{pet}", "where\twhat")),
    ("a.txt", rows("/mnt/old disk/{id}.png {pet}")),
    ("a.txt", rows("{id}   {pet}", "id label")),
    ("images/_classes.csv", rows("{id}.png, {cat}, {dog}", "filename, cat, dog")),
    ("meta/truth.csv", rows("{id},{cat}.0,{dog}.0,0.0", "image,cat,dog,UNK")),
    ("a.jsonl", rows('{{"f": "{id}.png", "y": "{pet}"}}')),
    ("a.json", rows('{{"f": "{id}.png", "y": "{pet}"}}')),
    ("a.json", json.dumps(dict(PAIRS))),
    ("a.json", json.dumps({"labels": [[f"images/{id}.png", pet] for id, pet in PAIRS]})),
    ("a.json", json.dumps({"version": 2, "data": [{"id": id, "label": pet} for id, pet in PAIRS]})),
    ("a.json", json.dumps({id: {"label": pet, "width": 8} for id, pet in PAIRS})),
    ("a.json", json.dumps({"cat": IDS[::2], "dog": IDS[1::2]})),
    ("a.json", json.dumps({"file": IDS, "label": PETS})),
    ("a.json", pd.DataFrame({"file": [f"{id}.png" for id in IDS], "label": PETS}).to_json()),
    ("annotations/instances.json", json.dumps(COCO)),
]


@pytest.mark.parametrize(("name", "text"), FORMS, ids=range(len(FORMS)))
def test_a_table_of_any_form_labels_the_pictures(flat, name, text):
    lines(flat / name, text)
    images = load(flat)
    assert members(images) == EXPECTED and repr(name) in images.describe() and str(flat) not in images.describe()
    assert len(unlabelled(flat)) == 6


def test_a_parquet_table_labels_the_pictures(flat):
    pd.DataFrame({"image": IDS, "label": PETS, "box": [[1, 2]] * 6}).to_parquet(flat / "train.parquet")
    assert members(load(flat)) == EXPECTED


def test_celebas_tables_are_joined(tmp_path):
    shaded(tmp_path, *(f"img_align/{id}.png" for id in IDS))
    signs = (f"{id}.png {1 if pet == 'cat' else -1:2} {1 if id < '004' else -1:2}" for id, pet in PAIRS)
    lines(tmp_path / "list_attr.txt", "6", "5_o_Clock_Shadow Smiling ", *signs)
    lines(tmp_path / "list_bbox.txt", "6", "image_id x_1", *(f"{id}.png  {id}" for id in IDS))
    assert members(load(tmp_path, label_column="smiling")) == {"-1": [3, 4, 5], "1": [0, 1, 2]}
    with pytest.raises(ValueError, match=r"--label_column.*'5_o_Clock_Shadow', 'Smiling'"):
        load(tmp_path)


@pytest.mark.parametrize("folders", [("train", "test"), ("train_images", "test_images")])
def test_a_competitions_placeholder_labels_are_never_used(tmp_path, folders):
    shaded(tmp_path, *(f"{folder}/{id}.png" for folder in folders for id in IDS))
    lines(tmp_path / "train.csv", rows("{id},{pet}", "id,label"))
    lines(tmp_path / "test.csv", rows("{id}", "id"))
    lines(tmp_path / "sample_submission.csv", rows("{id},{pet}", "id,label"))
    options, splits = DataOptions(progress=False), ["test", "train"]
    with pytest.warns(UserWarning, match="The split is 'train', since"):
        images = load_labelled_images(tmp_path, (1, 8, 8), options, max_images=9, seed=0, preferred_splits=splits)
    assert members(images) == members(load(tmp_path)) == EXPECTED and len(unlabelled(tmp_path)) == 6


def test_splits_come_from_a_column_or_from_each_tables_folder(tmp_path):
    one = shaded(tmp_path / "one", *(f"{id}.png" for id in IDS))
    lines(one / "a.csv", "id,pet,Split", *(f"{id},{pet},{'Training' if id < '005' else 'val'}" for id, pet in PAIRS))
    two = shaded(tmp_path / "two", *(f"train/{id}.png" for id in IDS[:4]), "valid/001.png", "valid/002.png")
    lines(two / "train" / "a.csv", rows("{id},{pet}", "id,pet"))
    lines(two / "valid" / "a.csv", rows("{id},{pet}", "id,pet"))
    for root in one, two:
        assert members(load(root)) == {"cat": [0, 2], "dog": [1, 3]} and len(unlabelled(root)) == 4
        assert members(load(root, split="validation")) == {"cat": [4], "dog": [5]}


def test_lists_give_the_splits_of_class_folders(tmp_path):
    shaded(tmp_path, *(f"images/{pet}/{id}.png" for id, pet in PAIRS))
    lines(tmp_path / "meta" / "train.txt", *(f"{pet}/{id}" for id, pet in PAIRS[:4]))
    lines(tmp_path / "meta" / "test.txt", *(f"{pet}/{id}" for id, pet in PAIRS[4:]))
    assert members(load(tmp_path)) == {"cat": [0, 2], "dog": [1, 3]}


def test_a_table_beats_the_folders_which_can_still_be_asked_for(tmp_path):
    shaded(tmp_path, *(f"{'north' if id < '004' else 'south'}/{id}.png" for id in IDS))
    by_folder = {"north": [0, 1, 2], "south": [3, 4, 5]}
    lines(tmp_path / "a.csv", rows("{id},{n}00,CC-{pet}", "id,width,licence"))
    assert members(load(tmp_path)) == by_folder
    lines(tmp_path / "a.csv", rows("{id},{pet}", "id,dx"))
    with pytest.raises(ValueError, match=r"--label_column.*\['dx', 'folder'\]"):
        load(tmp_path)
    lines(tmp_path / "a.csv", rows("{id},{pet}", "id,label"))
    assert members(load(tmp_path)) == EXPECTED and members(load(tmp_path, label_column="folder")) == by_folder


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", rows("{n},0.{n}", "epoch,loss").encode()),
        ("classes.csv", b"id,name\n1,cat\n2,dog\n"),
        ("README.txt", b"Caf\xe9 pets.\nSee 001.png for one.\n"),
        ("about.txt", b"Pets, as in\n001.png and\n002.png below\nand so on\n"),
        ("dataset.json", b'{"labels": null}'),
        ("classes.txt", b"caf\xe9\ndog\n"),
        ("labels.txt", b""),
        ("budget.xlsx", b"PK"),
        ("bad.txt", b"001.png\n002.png\n"),
        ("classes.csv", b"id,label\n1,dog\n2,cat\n"),
        ("classes.txt", b"1 dog\n2 cat\n3 fox\n4 owl\n"),
        ("scores.csv", rows("{id}.png,0.{n}", "file,sharpness").encode()),
        ("scores.json", json.dumps({f"{id}.png": int(id) / 7 for id in IDS}).encode()),
        ("captions.json", json.dumps(COCO | {"annotations": [{"image_id": 51, "caption": "A cat."}]}).encode()),
        ("train.csv", rows("{id}.png,{cat},{pet}", "file,label,name").encode()),
        ("train.txt", rows("{id}.png {cat}").encode()),
        ("train_test_split.txt", "".join(f"{id}.png {int(id < '005')}\n" for id in IDS).encode()),
    ],
)
def test_a_table_without_labels_changes_nothing(tmp_path, name, content):
    expected = load(shaded(tmp_path, *(f"{pet}/{id}.png" for id, pet in PAIRS))).digest()
    (tmp_path / name).write_bytes(content)
    assert load(tmp_path).digest() == expected


def test_what_a_table_and_its_folder_do_not_share_is_counted(flat):
    lines(flat / "a.csv", "file,label", "gone.png,dog", *(f"{id}.png,{pet}" for id, pet in PAIRS[:4]))
    with pytest.warns(UserWarning, match=r"unlisted pictures: 2 .*005.*missing: 1 \('gone.png'\)"):
        assert members(load(flat)) == {"cat": [0, 2], "dog": [1, 3]}


def test_a_name_in_two_folders_needs_something_to_settle_it(tmp_path):
    shaded(tmp_path, "a/x.png", "a/y.png", "b/x.png", "b/y.png")
    lines(tmp_path / "t.csv", "file,label", "x.png,cat", "y.png,dog")
    with pytest.raises(ValueError, match=r"may be any of 'a/y.png', 'b/y.png'"):
        load(tmp_path)
    lines(tmp_path / "t.csv", "file,label,site", "x.png,cat,b", "y.png,dog,a")
    assert members(load(tmp_path)) == {"cat": [2], "dog": [1]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels.csv", rows("{id}.png,\u3001{pet}", "file,label").encode("shift_jis"), "UTF-8"),
        ("labels.xlsx", b"PK", "save it as CSV"),
        ("a.csv", rows("{id}.png,{pet},tabby", "file,label").encode(), "more cells than the header"),
        ("a.csv", rows("{id}.png,cat\n{id}.png,dog", "file,label").encode(), "more than once"),
        ("a.json", json.dumps({"a": {"b": {"c": [f"{id}.png" for id in IDS]}}}).encode(), "layout is unknown"),
        ("a.jsonl", rows('{{"f": "{id}.png", "label": [1, {n}]}}').encode(), "one name or whole number"),
    ],
)
def test_a_table_that_may_hold_the_labels_is_not_passed_over(tmp_path, name, content, message):
    (shaded(tmp_path, *(f"{'ab'[id < '004']}/{id}.png" for id in IDS)) / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
    assert load(tmp_path, label_column="folder").class_names == ["a", "b"] and len(unlabelled(tmp_path)) == 6


def test_metadata_beside_an_archive_says_to_unpack_it(tmp_path):
    lines(tmp_path / "metadata.jsonl", rows('{{"file_name": "{id}.png", "label": "{pet}"}}'))
    (tmp_path / "images.zip").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"unpack.*images\.zip"):
        load(tmp_path)


@pytest.mark.parametrize("counter", ["", "id", "patient_id"])
def test_of_two_columns_of_numbers_the_one_named_as_pictures_is_joined(flat, counter):
    def save(name):
        body = (f"{row},{id},{pet}" for row, (id, pet) in enumerate([*PAIRS[:0:-1], ("099", "cat")], 1))
        lines(flat / "a.csv", f"{counter},{name},label", *body)

    save("image_id")
    images = load(flat)
    assert members(images) == {"cat": [2, 4], "dog": [1, 3, 5]} and "column 'image_id'" in images.describe()
    save("number")
    with pytest.raises(ValueError, match=r"'number' name different pictures.*--image_column"):
        load(flat)
    assert members(load(flat, image_column="number")) == members(images)


def test_row_numbers_and_class_ids_do_not_compete_with_ids(flat):
    lines(flat / "a.csv", ",id,class_id", *(f"{row},{id},{row % 5 + 1}" for row, id in enumerate(IDS)))
    assert members(load(flat)) == {"1": [0, 5], "2": [1], "3": [2], "4": [3], "5": [4]}


@pytest.mark.parametrize(("name", "text"), [("a.txt", rows("{id}.png {pet}")), ("a.json", json.dumps(dict(PAIRS)))])
def test_a_list_with_no_header_does_not_overrule_the_folders(tmp_path, name, text):
    lines(shaded(tmp_path, *(f"{'ab'[id < '004']}/{id}.png" for id in IDS)) / name, text)
    with pytest.raises(ValueError, match=r"\['column_2', 'folder'\]"):
        load(tmp_path)
    assert members(load(tmp_path, label_column="column_2")) == EXPECTED


def test_a_partition_is_never_the_labels(flat):
    lines(flat / "list_eval_partition.txt", *(f"{id}.png {int(id) // 3}" for id in IDS))
    with pytest.raises(ValueError, match="label_column"):
        load(flat)
    lines(flat / "a.csv", rows("{id}.png,{pet}", "file,species"))
    assert members(load(flat)) == EXPECTED


def test_a_list_of_classes_is_not_joined_to_numbered_pictures(flat):
    lines(flat / "train.csv", rows("{id}.png,{dog}", "image,label"))
    lines(flat / "classes.csv", "id,label", "0,cat", "1,dog")
    assert members(load(flat)) == {"0": EXPECTED["cat"], "1": EXPECTED["dog"]}


def test_a_metadata_files_ids_stay_beside_class_folders(tmp_path):
    shaded(tmp_path, *(f"{pet}/{id}.png" for id, pet in PAIRS))
    lines(tmp_path / "metadata.csv", rows("{pet}/{id}.png,{dog}", "file_name,label"))
    assert members(load(tmp_path)) == {"0": EXPECTED["cat"], "1": EXPECTED["dog"]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("label", ["caf\u00e9", "\u20ac", "\u00c4\u00d6\u00dc", "\u00b0C"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_windows_encodings_give_the_same_labels(tmp_path, encoding, label, end):
    text = end.join(["file\tlabel", f"1.png\t{label}", "2.png\tx"])
    (shaded(tmp_path, "1.png", "2.png") / "a.txt").write_bytes(text.encode(encoding))
    images = load(tmp_path)
    assert members(images) == {label: [0], "x": [1]} and ("cp1252" in images.describe()) == (encoding == "cp1252")


def test_only_a_submission_is_passed_over_and_an_error_says_so(flat):
    lines(flat / "submission.csv", rows("{id},{pet}", "id,label"))
    with pytest.raises(ValueError, match=r"submission\.csv"):
        load(flat)
    (flat / "submission.csv").rename(flat / "submitted_labels.csv")
    assert members(load(flat)) == EXPECTED

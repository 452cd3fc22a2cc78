"""Generated data sets: their rows, and what reads them."""

import csv
import inspect
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from datasets import ClassLabel, Dataset, concatenate_datasets, load_dataset
from hub_server import READ_TOKEN, TOKEN
from huggingface_hub import DatasetCard
from toys import NAMES, bars_dataset, exact_base, gaussian_base, judge, seeded, to_dataset

from diffusers_geoguide import ClassifierFreeGuidancePipeline, Evaluator, fit_linear, generate_dataset
from diffusers_geoguide.cli import main
from diffusers_geoguide.data.store import Store
from diffusers_geoguide.generating import generate
from diffusers_geoguide.generating.copies import CopyFinder
from diffusers_geoguide.generating.plan import Plan, plan_counts, row_seeds
from diffusers_geoguide.generating.rows import Drawn, attribute_values, to_table
from diffusers_geoguide.labels.names import ClassNames
from diffusers_geoguide.labels.numbers import Number

QUICK = {"num_background": 0, "num_trials": 0, "progress": False}
ELEVEN = {"num_images_per_label": {"row": 5, "column": 4, "square": 2}, "progress": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*nearly copy")


@pytest.fixture(scope="module")
def exact():
    """Guidance on the exact denoiser, which is quick."""
    return fit_linear(exact_base(), bars_dataset((30, 30, 30)), **QUICK)


def rows_of(folder):
    return load_dataset(str(folder), split="train")


def pixels(rows):
    return np.stack([np.asarray(image) for image in rows["image"]]).astype(int)


def test_the_rows_show_their_labels_and_each_seed_draws_its_row_again(gegm, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "SHARD_VALUES", 10 * (64 + generate.ROW_OVERHEAD))
    gegm.configure(min_confidence=0.999)  # Some rows are drawn twice.
    result = generate_dataset(gegm, tmp_path, num_images_per_label=8, seed=3, progress=False)
    (split, rows), *others = load_dataset(str(tmp_path)).items()
    assert (split, others, result.counts) == ("train", [], dict.fromkeys(NAMES, 8))
    assert rows.column_names == ["image", "label", "seed", "confidence"] and rows.features["label"].names == NAMES
    assert rows["label"][:] == [0, 1, 2] * 8 and len([*tmp_path.glob("data/train-0000?-of-00003.parquet")]) == 3
    assert (judge(torch.tensor(pixels(rows) / 255).float()) == torch.tensor(rows["label"][:])).float().mean() > 0.9
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", "generation.json", "data"}
    card = DatasetCard.load(tmp_path / "README.md")
    assert "synthetic" in card.data.tags and "generated all 24 rows" in card.text
    for row in rows.select([0, 13, 23]):
        scope = {"pipe": gegm, "dataset": rows, "row": row}
        exec(card.text.split("```")[1].removeprefix("python"), scope)
        assert np.abs(np.asarray(scope["sample"][0], int) - np.asarray(row["image"])).max() <= 1
        assert gegm(row["label"], generator=seeded(row["seed"])).confidence == pytest.approx(
            row["confidence"], abs=1e-3
        )


def test_fit_and_evaluate_open_it(exact, tmp_path):
    generate_dataset(exact, tmp_path, num_images_per_label=30, progress=False)
    again = fit_linear(exact_base(), tmp_path, **QUICK)
    assert (again.class_names, again.subspaces.config.class_counts) == (NAMES, [30] * 3)
    evaluator = Evaluator(tmp_path, NAMES, (1, 8, 8), lambda x: x.flatten(1), num_samples=30, progress=False)
    assert evaluator.run(exact).scores.accuracy.value > 0.7


def test_eleven_images_are_the_same_in_every_layout_and_two_seeds_share_none(gegm, tmp_path, two_processes):
    gegm.configure(min_confidence=0.999).save_pretrained(tmp_path / "model")
    (tmp_path / "script.py").write_text(
        "from diffusers_geoguide import generate_dataset\n"
        "for size, counts in (1, [5, 4, 2]), (4, [5, 4, 2]), (2, [1]):\n"
        f"    generate_dataset({str(tmp_path / 'model')!r}, {str(tmp_path)!r} + f'/two-{{size}}', batch_size=size,\n"
        "                     class_label=range(len(counts)), num_images_per_label=counts)\n"
    )
    two_processes(tmp_path / "script.py")
    for name, options in ("one-1", {"batch_size": 1}), ("one-4", {"batch_size": 4}), ("other", {"seed": 1}):
        generate_dataset(gegm, tmp_path / name, **ELEVEN, **options)
    first, *layouts = (rows_of(tmp_path / name) for name in ("one-1", "one-4", "two-1", "two-4"))
    for rows in layouts:
        assert np.abs(pixels(rows) - pixels(first)).max() <= 1
        assert (rows["label"][:], rows["seed"][:]) == (first["label"][:], first["seed"][:])
    assert len(np.unique(np.concatenate([pixels(first), pixels(rows_of(tmp_path / "other"))]), axis=0)) == 22
    assert len(rows_of(tmp_path / "two-2")) == 1  # One of the processes had nothing to draw.


def test_any_stretch_of_rows_has_the_labels_of_the_whole():
    plan = Plan([*"abcd"], [3, 0, 1, 5])
    whole = [0, 2, 3, 0, 3, 0, 3, 3, 3]
    assert all(plan.labels(range(a, b)).tolist() == whole[a:b] for a in range(9) for b in range(a, 10))


def test_no_two_rows_share_the_bits_of_a_seed_that_torch_reads():
    seeds = np.concatenate([row_seeds(seed, range(200_000)) for seed in (0, 1, 2, 1073, 2**70 + 500)])
    assert len(np.unique(seeds % 2**32)) == len(seeds)


def test_attributes_give_their_combinations_and_numbers_any_value():
    names = ["a=x", "a=y", "b=z", "a+b=x+z", "a+b=y+z"]
    assert plan_counts(ClassNames(names, attributes=["a", "b", "a+b"]), None, [2]).counts == [0, 0, 0, 2, 2]
    number = Number(low=0, high=1, mean=0.5, std=0.3, centres=[0.2, 0.8])
    classes = ClassNames(number.band_names("ink"), attributes=["ink"], numbers={"ink": number})
    assert plan_counts(classes, None, [2]) == Plan(["ink=0.2", "ink=0.8"], [2, 2])
    assert plan_counts(classes, ["ink=0.35"], [4]) == Plan(["ink=0.35"], [4])
    with pytest.raises(ValueError, match="range that was fitted"):
        plan_counts(classes, ["ink=7"], [4])


def test_balancing_makes_what_the_rare_classes_lack_under_the_datas_own_ids(exact, tmp_path):
    real = bars_dataset((2, 9, 6)).align_labels_with_mapping({"square": 0, "row": 1, "column": 2}, "label")
    assert generate_dataset(exact, tmp_path / "all", real, progress=False).counts == {"square": 3, "row": 7}
    rows = rows_of(tmp_path / "all")
    assert (
        np.bincount(concatenate_datasets([real, rows.select_columns(real.column_names)])["label"][:]).tolist()
        == [9] * 3
    )
    shown = np.array(NAMES)[judge(torch.tensor(pixels(rows) / 255).float())]
    assert np.mean(shown == rows.features["label"].int2str(rows["label"][:])) >= 0.8
    assert generate_dataset(exact, tmp_path / "one", real, class_label="row", progress=False).counts == {"row": 7}
    with pytest.raises(ValueError, match="nothing to balance"):
        generate_dataset(exact, tmp_path / "none", bars_dataset((4, 4, 4)))
    with pytest.raises(ValueError, match=r"lacks rows of \['disc'\]"):
        generate_dataset(exact, tmp_path / "none", bars_dataset((4, 4, 2), names=["row", "column", "disc"]))
    assert not (tmp_path / "none").exists()


def test_a_row_that_nearly_copies_the_data_is_reported(exact, tmp_path):
    generate_dataset(exact, tmp_path / "first", **ELEVEN)
    samples = torch.rand(40, 1, 8, 8, generator=seeded()) * 2 - 1
    samples[20:30] = torch.tensor(pixels(rows_of(tmp_path / "first"))[4]) / 127.5 - 0.98  # held ten times over
    with pytest.warns(UserWarning, match="of the rows nearly copy"):
        result = generate_dataset(exact, tmp_path / "out", to_dataset(samples, torch.zeros(40).long()), **ELEVEN)
    with (tmp_path / "out" / "near_copies.csv").open() as file:
        found = {int(line["row"]): line for line in csv.DictReader(file)}
    assert found[4]["source_row"] == "20" and float(found[4]["distance"]) < 0.02
    assert result.near_copies == len(found) and all(row in (1, 4, 7, 9) for row in found)  # Those are its class.
    assert f"{len(found)} nearly copy" in (tmp_path / "out" / "README.md").read_text()
    assert len(rows_of(tmp_path / "out")) == 11


def test_fresh_samples_of_the_datas_distribution_are_no_copies():
    values = 1.7e9 + np.random.default_rng(0).normal(size=(5300, 20)) * np.logspace(-3, 3, 20)
    real, samples = values[:5000], values[5000:]
    samples[[7, 250]] = real[4500] + 0.1 * real.std(0), real[3]
    found = CopyFinder(Store.of(real), torch.device("cpu")).find(np.split(samples, 3))
    assert [copy[:2] for copy in found] == [(7, 4500), (250, 3)]


def test_class_names_stay_text(tmp_path):
    names = ["../../up/a=b, c", "line\nbreak\n---\nx: {y}", "<b>|`[a](b)`"]
    pipe = ClassifierFreeGuidancePipeline(
        (base := exact_base(num_class_embeds=4)).unet, base.scheduler, dict(enumerate(names))
    )
    generate_dataset(pipe, tmp_path / "a" / "b", num_images_per_label=1, num_inference_steps=2, progress=False)
    rows, card = rows_of(tmp_path / "a" / "b"), DatasetCard.load(tmp_path / "a" / "b" / "README.md")
    assert rows.features["label"].names == names and rows["confidence"][:] == [None] * 3
    files = {path.name for path in tmp_path.rglob("*")}
    assert files == {"a", "b", "data", "README.md", "generation.json", "train-00000-of-00001.parquet"}
    assert "| line break --- x: {y} | 1 |\n| \\<b\\>\\|\\`\\[a\\](b)\\` | 1 |" in card.text


def test_vectors_are_written_in_the_datas_units(tmp_path):
    values = np.random.default_rng(0).normal(50, 2, (60, 3)).astype(np.float32)
    data = Dataset.from_dict({"vector": values, "label": (values[:, 0] > 50).astype(int)})
    pipe = fit_linear(gaussian_base([1.0] * 3, mean=50.0, std=2.0), data, **QUICK)
    generate_dataset(pipe, tmp_path, data, num_images_per_label=20, progress=False)
    rows = rows_of(tmp_path).with_format("numpy")[:]
    assert np.mean((rows["vector"][:, 0] > 50) == rows["label"]) > 0.8 and abs(rows["vector"].mean() - 50) < 1


def test_tables_keep_their_columns_and_bands_their_values(tmp_path):
    def through_parquet(samples):
        pq.write_table(to_table(Drawn(samples, np.arange(2), np.arange(2), None), ["a", "b"]), tmp_path / "rows")
        return Dataset(pq.read_table(tmp_path / "rows"))

    columns = {"age": [3, 4], "seed": ["oat", "rye"], "is_ripe": [True, False], "time": [1.7e9 + 0.5, 1.7e9]}
    rows = through_parquet(pd.DataFrame(columns).astype({"seed": "category"}))
    assert rows[:] == columns | {"label": [0, 1], "generated_seed": [0, 1], "confidence": [None] * 2}
    assert rows.features["label"] == ClassLabel(names=["a", "b"])
    bands = np.random.default_rng(0).random((2, 3, 4, 6), np.float32)
    assert np.array_equal(through_parquet(bands).with_format("numpy")[:]["image"], bands)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to make"),
        ({"num_images_per_label": 0}, "at least 1"),
        ({"num_images_per_label": 10**7}, "the limit is"),
        ({"num_images_per_label": [1, 2]}, "has 2 counts"),
        ({"num_images_per_label": {"disc": 1}}, "Unknown class 'disc'"),
        ({"num_images_per_label": 1, "class_label": ["row", 0]}, "'row' twice"),
        ({"num_images_per_label": 1, "split": "test"}, "no `dataset`"),
        ({"num_images_per_label": 1, "method": "best"}, "`method` is 'best'"),
        ({"num_images_per_label": 1, "hub_private_repo": True}, "`push_to_hub` is not set"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(exact, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        generate_dataset(exact, tmp_path / "out", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "file", ["README.md", "model_index.json", "data/mine.csv", "data/train-00000-of-00001.parquet"]
)
def test_a_users_files_are_not_replaced(exact, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("mine")
    with pytest.raises(FileExistsError, match="another `output_dir`"):
        generate_dataset(exact, tmp_path, **ELEVEN)
    with pytest.raises((ValueError, FileExistsError), match="would mix its rows"):
        generate_dataset(exact, tmp_path / "inner", tmp_path)
    assert (tmp_path / file).read_text() == "mine"


def test_the_command_gives_the_functions_rows(linear, data_folder, tmp_path, capsys):
    linear.save_pretrained(tmp_path / "model")
    flags = f"--pretrained_model_name_or_path {tmp_path}/model --output_dir {tmp_path}/out --dataset_name {data_folder}"
    main(f"generate {flags} --class_label 2 row --num_images_per_label 3 1 --seed 5 --eta 2".split())
    assert "4/4" in capsys.readouterr().err
    options = {"num_images_per_label": {"square": 3, "row": 1}, "seed": 5, "eta": 2, "progress": False}
    generate_dataset(linear, tmp_path / "python", **options)
    assert np.abs(pixels(rows_of(tmp_path / "out")) - pixels(rows_of(tmp_path / "python"))).max() <= 1
    generate_dataset(linear, tmp_path / "out", data_folder, **options)  # The saved model is the same model.
    with pytest.raises(SystemExit):
        main(["generate", "--help"])
    page, (*leading, _) = capsys.readouterr().out, inspect.signature(generate_dataset).parameters
    assert leading[:3] == ["pipeline", "output_dir", "dataset"] and all(f"--{name}" in page for name in leading[1:])


def test_a_misspelt_class_does_not_wait_for_torch(tmp_path):
    flags = "generate --output_dir out --num_images_per_label 1 --class_label hrose"
    command = [sys.executable, "-X", "importtime", "-m", "diffusers_geoguide", *flags.split()]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "'frog', 'horse'" in errors and "torch" not in errors and not any(tmp_path.iterdir())


def test_a_private_push_opens_from_the_hub_and_replaces_another_set_only_if_asked(exact, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "SHARD_VALUES", 6 * (64 + generate.ROW_OVERHEAD))
    push = {"push_to_hub": True, "hub_model_id": "me/bars-set", "hub_private_repo": True, "hub_token": TOKEN}
    with pytest.raises(PermissionError):
        generate_dataset(exact, tmp_path / "a", **ELEVEN, **push | {"hub_token": READ_TOKEN})
    assert not any((tmp_path / "a").iterdir())
    assert generate_dataset(exact, tmp_path / "a", **ELEVEN, **push).url == f"{hub.url}/datasets/me/bars-set"
    repository = hub.repositories["datasets/me/bars-set"]
    assert repository.private and not any(str(tmp_path).encode() in file for file in repository.files.values())
    assert np.array_equal(pixels(load_dataset("me/bars-set", token=TOKEN)["train"]), pixels(rows_of(tmp_path / "a")))
    head = repository.commit({"README.md": b"edited"}).head
    generate_dataset(exact, tmp_path / "a", **ELEVEN, **push)
    with pytest.raises(FileExistsError, match="--hub_overwrite"):
        generate_dataset(exact, tmp_path / "b", num_images_per_label=1, **push)
    assert repository.head == head
    generate_dataset(exact, tmp_path / "b", num_images_per_label=1, hub_overwrite=True, **push)
    assert [file for file in repository.files if "data/" in file] == ["data/train-00000-of-00001.parquet"]


def test_copies_are_not_made_public_unasked(exact, hub, tmp_path):
    generate_dataset(exact, tmp_path / "real", **ELEVEN)
    options = ELEVEN | {"push_to_hub": True, "hub_model_id": "me/copies", "hub_token": TOKEN}
    with pytest.raises(ValueError, match="Nothing was pushed"):
        generate_dataset(exact, tmp_path / "out", tmp_path / "real", **options)
    with pytest.raises(ValueError, match="is public"):
        generate_dataset(exact, tmp_path / "out", tmp_path / "real", hub_private_repo=True, **options)
    assert [*hub.repositories["datasets/me/copies"].files] == [".gitattributes"]
    assert generate_dataset(exact, tmp_path / "out", tmp_path / "real", push_copies=True, **options).near_copies == 11
    assert {"README.md", "near_copies.csv"} & hub.repositories["datasets/me/copies"].files.keys() == {"README.md"}


def test_each_attribute_and_number_gets_a_column():
    names = ["kind=car", "colour=red", "kind+colour=car+red", "size=1", "size=2"]
    classes = ClassNames(
        names, attributes=["kind", "colour", "kind+colour", "size"], numbers={"size": Number(0, 3, 1.5, 1, [1, 2])}
    )
    labels = ["kind=car", "kind+colour=car+red", "size=2.5"]
    drawn = Drawn(np.zeros((3, 2), np.float32), np.array([2, 1, 0]), np.arange(3), None)
    table = to_table(drawn, labels, attribute_values(classes, labels)).select(["kind", "colour", "size"]).to_pydict()
    assert table == {"kind": [None, "car", "car"], "colour": [None, "red", None], "size": [2.5, None, None]}
    with pytest.raises(ValueError, match="several attributes"):
        plan_counts(classes, ["kind=car", "colour=red"], [1])

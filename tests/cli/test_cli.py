import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from toys import bars_dataset, judge

from diffusers_geoguide import fit_linear
from diffusers_geoguide.base import frozen
from diffusers_geoguide.cli import main


def run(*arguments):
    main([str(argument) for argument in arguments])


def judged(folder):
    return judge(torch.tensor(np.stack([Image.open(path) for path in sorted(folder.iterdir())])) / 255).tolist()


@pytest.fixture
def sample(gegm, tmp_path):
    gegm.save_pretrained(tmp_path / "model")
    common = "sample", "--pretrained_model_name_or_path", tmp_path / "model", "--output_dir", tmp_path / "out"
    return lambda *arguments: run(*common, *arguments)


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ("sample --help", "--guidance_interval"),
        ("sample --output_dir out --class_label cat --eta -1", "at least 0"),
        ("sample --output_dir out --class_label cat --guidance_interval 2 1", "low <= high"),
        ("sample --output_dir out --eta 2", "no `class_label`"),
        ("sample --output_dir out --solver heun", "invalid choice"),
        ("train --output_dir out --train_data_dir missing", "not a folder"),
        ("fit --output_dir out --pretrained_model_name_or_path a --dataset_name b --rank 513", "from 1 to 512"),
        ("evaluate --output_dir out --dataset_name b --num_samples 1", "at least 2"),
        ("sample --output_dir out --pretrained_model_name_or_path ./missing", "not a folder with a saved pipeline"),
        ("sample --output_dir out --class_label hrose", "'frog', 'horse'"),
        ("sample --output_dir out --class_label cat --negative_label 10", "an id from 0 to 9"),
        ("fit --output_dir out --pretrained_model_name_or_path a --dataset_name ./missing", "not a folder or a file"),
        ("train --output_dir ../used --dataset_name b", "model_index.json exists"),
        ("evaluate --output_dir ../used --dataset_name b", "results.json exists"),
    ],
)
def test_help_and_argument_errors_do_not_wait_for_torch(tmp_path, arguments, answer):
    for name in "used", "here":
        (tmp_path / name).mkdir()
    for name in "model_index.json", "results.json":
        (tmp_path / "used" / name).touch()
    command = [sys.executable, "-X", "importtime", "-m", "diffusers_geoguide", *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path / "here", capture_output=True, text=True)
    assert answer in result.stdout + result.stderr and "torch" not in result.stderr
    assert not any((tmp_path / "here").iterdir())


@pytest.mark.parametrize("guidance", ["linear", "gegm", "classifier"])
def test_from_class_folders_to_samples(base_folder, tmp_path, guidance):
    for index, row in enumerate(bars_dataset((30, 30, 30))):
        folder = tmp_path / "photos" / ["a row", "b|column", "c square"][row["label"]]
        folder.mkdir(parents=True, exist_ok=True)
        row["image"].save(folder / f"{index}.png")
    steps = {"linear": [], "gegm": ["--num_draws", 600], "classifier": []}[guidance]
    steps += [] if guidance == "linear" else ["--max_train_steps", 100]
    sources = "--pretrained_model_name_or_path", base_folder, "--train_data_dir", tmp_path / "photos"
    run("fit", "--guidance", guidance, *sources, "--output_dir", tmp_path / "model", *steps)
    labels = "--class_label", "b|column", 2, "--num_images_per_label", 20
    run("sample", "--pretrained_model_name_or_path", tmp_path / "model", *labels, "--output_dir", tmp_path / "out")
    assert np.mean(judged(tmp_path / "out" / "images") == np.repeat([1, 2], 20)) > 0.8
    assert Image.open(tmp_path / "out" / "grid.png").size == (1920, 192)


def test_samples_depend_on_the_seed_alone_and_earlier_ones_are_kept(sample, tmp_path):
    for options in ("--batch_size", 16), ("--batch_size", 5), ("--seed", 1):
        sample("--class_label", "row", *options)
    first, batched, other = (np.array(Image.open(tmp_path / "out" / f"grid{n}.png"), int) for n in ("", "-2", "-3"))
    assert np.abs(first - batched).max() <= 1 < np.abs(first - other).max()


def test_blends_and_negative_labels(sample, tmp_path):
    sample("--class_label", "row", "square", "--blend", 1, 1, "--negative_label", "column", "--guidance_rescale", 0.2)
    assert set(judged(tmp_path / "out" / "images")) == {0, 2}


def test_a_class_name_cannot_leave_the_folder(gegm, tmp_path):
    gegm.subspaces.register_to_config(class_names=["../../up", "b", "c"])
    gegm.save_pretrained(tmp_path / "model")
    options = "--class_label", "../../up", "--num_images_per_label", 1, "--output_dir", tmp_path / "out"
    run("sample", "--pretrained_model_name_or_path", tmp_path / "model", *options)
    assert {path.parent.name for path in tmp_path.rglob("*.png")} == {"out", "images"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--class_label", "hrose"], "'row', 'column', 'square'"),
        (["--class_label", "row", "--eta", "-1"], "at least 0"),
        (["--class_label", "row", "--blend", 1, 2], "2 weights for 1"),
        (["--class_label", "row", "--batch_size", 0], "at least 1"),
    ],
)
def test_mistakes_get_a_message_and_write_nothing(sample, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        sample(*arguments)
    assert not list(tmp_path.glob("out/*"))


def test_a_flag_that_would_do_nothing_is_refused(tmp_path):
    sources = "--pretrained_model_name_or_path", "a", "--dataset_name", "b", "--output_dir", tmp_path
    with pytest.raises(SystemExit, match="takes no --learning_rate"):
        run("fit", "--guidance", "linear", *sources, "--learning_rate", 1)


@pytest.mark.parametrize(
    ("flags", "has_hardware", "expected"),
    [([], True, "bfloat16"), ([], False, "float32"), (["--dtype", "float32"], True, "float32")],
)
def test_bfloat16_is_chosen_where_it_is_faster_and_recorded(
    sample, tmp_path, monkeypatch, flags, has_hardware, expected
):
    monkeypatch.setattr(frozen, "LARGE_NETWORK", 1)
    monkeypatch.setattr(frozen, "has_bfloat16", lambda device: has_hardware)
    sample("--class_label", "row", "--seed", 7, *flags)
    record = json.loads((tmp_path / "out" / "settings.json").read_text())
    assert (record["seed"], record["dtype"]) == (7, expected) and set(judged(tmp_path / "out" / "images")) == {0}


@pytest.mark.parametrize(("dtype", "expected"), [(None, "bfloat16"), ("float32", "float32")])
def test_a_fit_works_in_bfloat16_and_keeps_the_base_as_it_is(base, dataset, monkeypatch, dtype, expected):
    monkeypatch.setattr(frozen, "LARGE_NETWORK", 1)
    monkeypatch.setattr(frozen, "has_bfloat16", lambda device: True)
    seen = set()
    with base.unet.register_forward_pre_hook(lambda _, inputs: seen.add(str(inputs[0].dtype))):
        pipeline = fit_linear(base, dataset, dtype=dtype, progress=False)
    assert seen == {f"torch.{expected}"} and pipeline.subspaces.config.fitted_on["dtype"] == expected
    assert pipeline.unet.dtype == torch.float32


def test_several_etas_give_the_same_seeds_in_a_grid(sample, tmp_path):
    flags = "--class_label", "row", "square", "--num_images_per_label", 3
    sample(*flags, "--eta", 0, 1)
    sample(*flags, "--eta", 1, "--min_confidence", 0)
    swept = sorted((tmp_path / "out" / "images").glob("*eta=1-*"))
    alone = sorted((tmp_path / "out" / "images-2").iterdir())
    assert [path.read_bytes() for path in swept] == [path.read_bytes() for path in alone] and len(alone) == 6
    assert len(list((tmp_path / "out" / "images").glob("*eta=0-*"))) == 6
    assert json.loads((tmp_path / "out" / "settings.json").read_text())["eta"] == [0, 1]
    width, height = Image.open(tmp_path / "out" / "grid.png").size
    assert height > 1.5 * width

"""A run that is stopped, and the runs that may go on with it."""

import errno
import os
import shutil
from itertools import count

import pyarrow.parquet as pq
import pytest
import torch
from datasets import load_dataset
from toys import bars_dataset, exact_base

from diffusers_geoguide import fit_linear, generate_dataset
from diffusers_geoguide.base import frozen
from diffusers_geoguide.cli import main
from diffusers_geoguide.generating import drawing, folder, generate

OPTIONS = {"num_images_per_label": 3, "batch_size": 2, "num_inference_steps": 2, "progress": False}


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    """Calls of 2 rows, and shards of 5."""
    monkeypatch.setattr(drawing, "BATCHES_IN_A_CALL", 1)
    monkeypatch.setattr(generate, "SHARD_VALUES", 5 * (64 + generate.ROW_OVERHEAD))


@pytest.fixture(scope="module")
def exact():
    return fit_linear(exact_base(), bars_dataset((20, 20, 20)), num_background=0, num_trials=0, progress=False)


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file())
    return {
        path.relative_to(root): pq.read_table(path).to_pylist() if path.suffix == ".parquet" else path.read_bytes()
        for path in files
    }


def stop(monkeypatch, work, syncs=3):
    """The disk is full after so many files."""
    calls = count()

    def fsync(_):
        if next(calls) >= syncs:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises((OSError, SystemExit), match="No space"):
        patch.setattr(os, "fsync", fsync)
        work()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_kill_at_any_point_then_the_same_call_gives_the_unbroken_run(exact, tmp_path, monkeypatch, overwrite):
    """A kill leaves the folder as it is at that moment, so it is copied before each change to its names."""
    out, states = tmp_path / "out", []
    if overwrite:
        generate_dataset(exact, out, **OPTIONS | {"seed": 9, "num_images_per_label": 4})

    def watched(change):
        def copy_first(path, *arguments, **keywords):
            if str(path).startswith(str(out)) and os.path.lexists(path):
                states.append(shutil.copytree(out, tmp_path / str(len(states))))
            return change(path, *arguments, **keywords)

        return copy_first

    with monkeypatch.context() as patch:
        for name in "replace", "rename", "unlink", "rmdir":
            patch.setattr(os, name, watched(getattr(os, name)))
        generate_dataset(exact, out, overwrite_output_dir=overwrite, **OPTIONS)
    assert len(states) > 15 and sum(len(rows) for rows in contents(out / "data").values()) == 9
    for state in states[-9:] if overwrite else states:
        for draft in state.rglob("*.part"):
            draft.write_bytes(draft.read_bytes()[:20])
        generate_dataset(exact, state, overwrite_output_dir=overwrite, **OPTIONS)
        assert contents(state) == contents(out)


def test_after_a_full_disk_only_the_missing_rows_are_drawn(exact, tmp_path, monkeypatch):
    generate_dataset(exact, tmp_path / "whole", **OPTIONS)
    for syncs in range(11):
        stop(monkeypatch, lambda: generate_dataset(exact, tmp_path / "out", **OPTIONS), syncs)
        assert not [*(tmp_path / "out").glob("[!.]*")]
        generate_dataset(exact, tmp_path / "out", **OPTIONS)
        assert contents(tmp_path / "out") == contents(tmp_path / "whole")
        shutil.rmtree(tmp_path / "out")
    stop(monkeypatch, lambda: generate_dataset(exact, tmp_path / "out", **OPTIONS))
    with pytest.raises(FileNotFoundError):
        load_dataset(str(tmp_path / "out"))
    drawn, to_table = [], drawing.to_table
    monkeypatch.setattr(drawing, "to_table", lambda part, *rest: drawn.extend(part.seeds) or to_table(part, *rest))
    for _ in range(2):
        generate_dataset(exact, tmp_path / "out", **OPTIONS | {"batch_size": 3})
    assert drawn == [4, 5, 6, 7, 8]


@pytest.mark.parametrize("is_finished", [False, True])
def test_another_run_is_refused_by_name(linear, tmp_path, monkeypatch, is_finished):
    def run(**changes):
        return generate_dataset(linear, tmp_path, **OPTIONS | changes)

    run() if is_finished else stop(monkeypatch, run)
    before = contents(tmp_path)
    for name, value in {"eta": 2, "seed": 1, "num_images_per_label": 4, "dtype": "bfloat16"}.items():
        with pytest.raises(ValueError, match=f"differs: `{name}` was [^;]*$"):
            run(**{name: value})
    with pytest.raises(ValueError, match="`dataset` is another"):
        run(dataset=bars_dataset((2, 2, 2)))
    linear.configure(linear_weight=0.123)
    with pytest.raises(ValueError, match=r"`linear_weight` was .* and is now 0\.123"):
        run()
    linear.unet.conv_out.bias.data += 0.01
    with pytest.raises(ValueError, match="the model is another"):
        run()
    assert contents(tmp_path) == before
    assert run(overwrite_output_dir=True, num_images_per_label=1).counts["row"] == 1
    assert len(load_dataset(str(tmp_path))["train"]) == 3


def test_the_cache_of_datasets_does_not_take_one_run_for_another(exact, tmp_path):
    for place, seed in ("a", 1), ("b", 2), ("a", 3):
        out = tmp_path / place / "out"
        generate_dataset(exact, out, seed=seed, overwrite_output_dir=True, **OPTIONS)
        assert load_dataset(str(out))["train"]["seed"][:] == pq.read_table(out / "data")["seed"].to_pylist()


def test_a_resume_keeps_the_runs_precision(linear, tmp_path, monkeypatch):
    linear.save_pretrained(tmp_path / "model")

    def run(name, is_quick):
        """On a machine where bfloat16 is quicker, or on one where it is not."""
        monkeypatch.setattr(frozen, "LARGE_NETWORK", 0)
        monkeypatch.setattr(frozen, "has_bfloat16", lambda _: is_quick)
        flags = f"--pretrained_model_name_or_path {tmp_path}/model --output_dir {tmp_path}/{name}"
        main(f"generate {flags} --num_images_per_label 3 --batch_size 2 --num_inference_steps 2".split())

    for is_quick in True, False:
        run(f"whole-{is_quick}", is_quick)
        stop(monkeypatch, lambda is_quick=is_quick: run(is_quick, is_quick))
        run(is_quick, not is_quick)
        assert contents(tmp_path / str(is_quick)) == contents(tmp_path / f"whole-{is_quick}")
    assert contents(tmp_path / "True" / "data") != contents(tmp_path / "False" / "data")
    generate_dataset(linear, tmp_path / "True", **OPTIONS)
    assert linear.unet.dtype == torch.float32
    with pytest.raises(ValueError, match="`dtype` is float32"):
        generate_dataset(linear.to(torch.bfloat16), tmp_path / "False", **OPTIONS)


def test_a_run_that_the_pipeline_refuses_leaves_nothing_to_resume(linear, tmp_path):
    linear.configure(check_sigma=None, min_confidence=0)
    with pytest.raises(ValueError, match="has no confidence"):
        generate_dataset(linear, tmp_path, min_confidence=0.5, **OPTIONS)
    assert not any(tmp_path.iterdir())


def test_two_runs_cannot_write_to_one_folder(exact, tmp_path):
    with folder.locked(tmp_path), pytest.raises(OSError, match="Another run is writing"):
        generate_dataset(exact, tmp_path, **OPTIONS)

"""The loop that bases and manifold nets share: resuming, checkpoints, processes, previews and the average."""

import copy
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import DDPMScheduler
from safetensors.torch import load_file
from toys import bars_dataset, small_unet

from diffusers_geoguide import fit_classifier, fit_gegm, fit_linear, load_pipeline, train_base
from diffusers_geoguide.base.families import view
from diffusers_geoguide.data.samples import ShuffledEpochs
from diffusers_geoguide.options import LoopOptions, TrainOptions
from diffusers_geoguide.training.muon import Muon
from diffusers_geoguide.training.recipes import loop_defaults
from diffusers_geoguide.training.state import TrainingState

# 24 images in batches of 5, so that a run crosses epochs in the middle of a batch.
SMALL = {"model_width": 8, "train_batch_size": 5, "max_train_steps": 10, "lr_warmup_steps": 3, "progress": False}
WATCHED_RUN = Path(__file__).with_name("watched_run.py")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("few")
    bars_dataset((8, 8, 8)).save_to_disk(folder)
    return folder


def flags(data, folder, **changes):
    options = {name: value for name, value in (SMALL | changes).items() if name != "progress"}
    pairs = {"dataset_name": data, "output_dir": folder, **options}.items()
    return [str(part) for name, value in pairs for part in (f"--{name}", value)]


def state(folder, step=10):
    return load_file(folder / f"checkpoint-{step}" / "state.safetensors")


def steps_kept(folder):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in folder.glob("checkpoint-*"))


def same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.fixture
def watch(monkeypatch):
    """The rate of each update, and the rows of each batch, in this process."""
    seen, update, read = {"rates": [], "rows": []}, TrainingState.update, ShuffledEpochs.__getitem__

    def watched_update(self):
        seen["rates"].append(self.optimizers[-1].param_groups[0]["lr"])
        update(self)

    def watched_read(self, stretch):
        seen["rows"].append(read(self, stretch).tolist())
        return read(self, stretch)

    monkeypatch.setattr(TrainingState, "update", watched_update)
    monkeypatch.setattr(ShuffledEpochs, "__getitem__", watched_read)
    return seen


def test_a_killed_run_resumes_exactly(data, tmp_path, watch):
    straight, killed = tmp_path / "straight", tmp_path / "killed"
    train_base(data, output_dir=straight, checkpointing_steps=3, **SMALL)
    rates, rows = watch["rates"].copy(), watch["rows"].copy()
    epoch = [row for batch in rows for row in batch][:24]
    assert sorted(epoch) == list(range(24)) != epoch

    command = [sys.executable, WATCHED_RUN, tmp_path, "7", *flags(data, killed, checkpointing_steps=3)]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert steps_kept(killed) == [3, 6] and not (killed / "unet").exists()
    with pytest.raises(FileExistsError, match="To go on, pass `--resume_from_checkpoint latest`"):
        train_base(data, output_dir=killed, **SMALL)
    train_base(data, output_dir=killed, checkpointing_steps=3, resume_from_checkpoint="latest", **SMALL)

    assert (watch["rates"][10:], watch["rows"][10:]) == (rates[6:], rows[6:])
    assert any(name.startswith("ema/") for name in state(killed))
    same(state(killed), state(straight))
    same(load_pipeline(killed).unet.state_dict(), load_pipeline(straight).unet.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"objective": "bridge"},
        {"class_conditional": True, "random_flip": True, "gradient_accumulation_steps": 2},
        {"mixed_precision": "fp16"},
        {"mixed_precision": "bf16", "lr_scheduler": "one_cycle", "lr_warmup_steps": None},
    ],
)
def test_every_kind_of_run_resumes_exactly(data, tmp_path, options):
    options = SMALL | {"max_train_steps": 4, "preview_steps": 0} | options
    straight = train_base(data, output_dir=tmp_path, checkpointing_steps=2, **options)
    resumed = train_base(data, resume_from_checkpoint=str(tmp_path / "checkpoint-2"), **options)
    same(resumed.unet.state_dict(), straight.unet.state_dict())
    assert resumed.unet.dtype == torch.float32 and resumed.unet.conv_out.weight.any()


@pytest.mark.parametrize(("fit", "name"), [(fit_gegm, "manifold_net"), (fit_classifier, "classifier")])
def test_a_fit_resumes_exactly_too(base, dataset, tmp_path, fit, name):
    options = {"max_train_steps": 8, "use_ema": True, "progress": False} | (
        {"num_draws": 60} if fit is fit_gegm else {}
    )
    straight = fit(base, dataset, output_dir=tmp_path, checkpointing_steps=5, preview_steps=4, **options)
    resumed = fit(base, dataset, resume_from_checkpoint=str(tmp_path / "checkpoint-5"), **options)
    same(getattr(resumed, name).state_dict(), getattr(straight, name).state_dict())
    assert len(list((tmp_path / "previews").iterdir())) == 2


@pytest.mark.parametrize("damage", ["cut short", "empty file", "empty folder"])
def test_a_half_written_checkpoint_is_passed_over(data, tmp_path, damage, watch):
    options = SMALL | {"output_dir": tmp_path, "checkpointing_steps": 2, "checkpoints_total_limit": 2}
    train_base(data, **options)
    assert steps_kept(tmp_path) == [8, 10]
    whole, file = {k: v.clone() for k, v in state(tmp_path).items()}, tmp_path / "checkpoint-10" / "state.safetensors"
    file.write_bytes(file.read_bytes()[: -100 if damage == "cut short" else 0])
    if damage == "empty folder":
        file.unlink()
    with pytest.raises(FileNotFoundError, match="not a whole checkpoint"):
        train_base(data, resume_from_checkpoint="checkpoint-10", **options)
    train_base(data, resume_from_checkpoint="latest", **options)
    assert len(watch["rates"]) == 12 and steps_kept(tmp_path) == [8, 10]
    same(state(tmp_path), whole)


def test_a_failed_write_loses_no_checkpoint(data, tmp_path, monkeypatch):
    options = SMALL | {"output_dir": tmp_path, "checkpointing_steps": 2, "checkpoints_total_limit": 1}
    train_base(data, **options)

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("diffusers_geoguide.training.checkpoints.save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        train_base(data, resume_from_checkpoint="latest", **options | {"max_train_steps": 14})
    assert steps_kept(tmp_path) == [10] and state(tmp_path)


def test_a_checkpoint_of_another_run_is_refused(data, tmp_path):
    train_base(data, output_dir=tmp_path, **SMALL)
    resume = SMALL | {"output_dir": tmp_path, "resume_from_checkpoint": "latest"}
    with pytest.raises(ValueError, match=r"fisher_lambda was 0\.0 and is now 0\.1"):
        train_base(data, fisher_lambda=0.1, **resume)
    with pytest.raises(ValueError, match="data was"):
        train_base(bars_dataset((8, 8, 8), seed=2), **resume)
    with pytest.raises(ValueError, match="past `max_train_steps`"):
        train_base(data, **resume | {"max_train_steps": 5})


def test_two_processes_make_the_updates_of_one(data, tmp_path, two_processes, watch):
    accumulation = 2
    two_processes(WATCHED_RUN, tmp_path, 0, *flags(data, tmp_path / "out", gradient_accumulation_steps=accumulation))
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert len(first["noise"]) == 10 * accumulation and not set(first["noise"]) & set(second["noise"])
    same(*(load_file(tmp_path / f"rank-{rank}.safetensors") for rank in (0, 1)))

    alone = train_base(data, gradient_accumulation_steps=2 * accumulation, **SMALL)
    train_base(data, **SMALL)
    assert first["rates"] == second["rates"] == watch["rates"][:10] == watch["rates"][10:]
    noisy = torch.randn(4, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    outputs = (pipeline.unet(noisy, 300).sample for pipeline in (load_pipeline(tmp_path / "out"), alone))
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


def test_two_processes_resume_from_the_main_ones_disk(data, tmp_path, two_processes):
    train_base(data, output_dir=tmp_path / "one", checkpointing_steps=6, gradient_accumulation_steps=2, **SMALL)
    shutil.copytree(tmp_path / "one" / "checkpoint-6", tmp_path / "two" / "checkpoint-6")
    script = Path(__file__).parents[2] / "examples" / "train_fisher_score.py"
    two_processes(script, *flags(data, tmp_path / "two", resume_from_checkpoint="latest"))
    weights = [state(tmp_path / name)["ema/conv_out.weight"] for name in ("one", "two")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_previews_change_no_weight(data, tmp_path):
    for name, interval in ("on", 3), ("off", 0):
        train_base(data, output_dir=tmp_path / name, preview_steps=interval, use_ema=False, **SMALL)
    same(state(tmp_path / "on"), state(tmp_path / "off"))
    assert [int(path.stem[5:]) for path in sorted(tmp_path.glob("*/previews/*"))] == [3, 6, 9, 10]


def test_the_average_moves_once_an_update_and_is_exported(data, tmp_path):
    options = {"checkpointing_steps": 1, "gradient_accumulation_steps": 3, "ema_max_decay": 0.25}
    train_base(data, output_dir=tmp_path, **SMALL, **options)
    for step in range(5, 11):
        before, after = state(tmp_path, step - 1), state(tmp_path, step)
        expected = 0.25 * before["ema/conv_out.weight"] + 0.75 * after["model/conv_out.weight"]
        torch.testing.assert_close(after["ema/conv_out.weight"], expected, atol=1e-8, rtol=0)
    exported = load_file(tmp_path / "unet" / "diffusion_pytorch_model.safetensors")
    same(exported, {name: after[f"ema/{name}"] for name in exported})
    assert not exported["conv_out.weight"].equal(after["model/conv_out.weight"])


def test_an_overflow_in_float16_skips_the_update_for_both_optimizers():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    options = LoopOptions(mixed_precision="fp16", lr_warmup_steps=0)
    run = SimpleNamespace(options=TrainOptions())
    options = options.with_defaults(**loop_defaults(view(small_unet(), DDPMScheduler()), 100, False, run))
    training, before = TrainingState(model, options, torch.device("cpu")), copy.deepcopy(model.state_dict())
    training.scaler.scale(model(torch.ones(4)).sum()).backward()
    model[1].weight.grad[0, 0] = torch.nan
    training.update()
    same(model.state_dict(), before)


def test_muon_is_pytorchs_on_matrices():
    weights = [torch.nn.Parameter(torch.ones(6, 20)) for _ in range(2)]
    stock = torch.optim.Muon(weights[1:], 0.1, weight_decay=0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizers = Muon(weights[:1], 0.1, 0.5), stock
    for gradient in torch.randn(3, 6, 20, generator=torch.Generator().manual_seed(0)):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert weights[0].std() > 0.02
    torch.testing.assert_close(*weights, atol=3e-3, rtol=0)


def test_gradients_are_clipped(data, tmp_path):
    """After one update Adam's first moment is a tenth of the gradient."""
    norms = []
    for limit in 0, 0.01:
        options = SMALL | {"max_train_steps": 1, "optimizer": "adamw", "max_grad_norm": limit}
        train_base(data, output_dir=tmp_path / str(limit), **options)
        moments = [value for name, value in state(tmp_path / str(limit), 1).items() if name.endswith("exp_avg")]
        norms.append(10 * torch.nn.utils.get_total_norm(moments).item())
    assert norms[0] > 0.1 and norms[1] == pytest.approx(0.01, rel=1e-3)


def test_a_model_is_never_overwritten_unasked(data, base_folder, tmp_path):
    train_base(data, output_dir=tmp_path / "done", checkpointing_steps=5, **SMALL)
    shutil.copytree(tmp_path / "done" / "checkpoint-5", tmp_path / "unfinished" / "checkpoint-5")
    shutil.copytree(base_folder, tmp_path / "stock")
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name, resume in ("done", None), ("unfinished", None), ("stock", None), ("stock", "latest"):
        with pytest.raises(FileExistsError, match="overwrite_output_dir"):
            train_base("never/opened", output_dir=tmp_path / name, resume_from_checkpoint=resume, **SMALL)
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    train_base(data, output_dir=tmp_path / "done", overwrite_output_dir=True, **SMALL | {"max_train_steps": 2})
    assert steps_kept(tmp_path / "done") == [2]


def test_no_checkpoint_or_base_is_lost_unasked(data, base_folder, tmp_path):
    options = SMALL | {"output_dir": tmp_path, "checkpointing_steps": 5}
    train_base(data, **options)
    with pytest.raises(FileExistsError, match="checkpoint-10"):
        train_base(data, resume_from_checkpoint="checkpoint-5", **options)
    with pytest.raises(ValueError, match="the same"):
        train_base(torch.ones(4, 2), overwrite_output_dir=True, **options)
    with pytest.raises(ValueError, match="the base's own folder"):
        fit_gegm(tmp_path, data, output_dir=tmp_path, overwrite_output_dir=True)
    assert steps_kept(tmp_path) == [5, 10]

    (tmp_path / "other" / "checkpoint-5").mkdir(parents=True)
    (tmp_path / "other" / "checkpoint-5" / "optimizer.bin").touch()
    with pytest.raises(FileExistsError, match="checkpoint-5"):
        train_base(data, resume_from_checkpoint="latest", **options | {"output_dir": tmp_path / "other"})


def test_overwriting_leaves_nothing_that_a_resume_could_mistake(data, base, tmp_path):
    for name, steps in ("long", 8), ("short", 2):
        train_base(data, output_dir=tmp_path / name, checkpointing_steps=2, **SMALL | {"max_train_steps": steps})
    folder, resume = tmp_path / "long", str(tmp_path / "short" / "checkpoint-2")
    options = SMALL | {"max_train_steps": 4, "output_dir": folder}
    train_base(data, resume_from_checkpoint=resume, overwrite_output_dir=True, **options)
    assert steps_kept(folder) == [4] and [path.name for path in folder.glob("previews/*")] == ["step-000004.png"]

    fit_linear(base, data, output_dir=folder, overwrite_output_dir=True, num_background=0)
    assert not (folder / "training.json").exists()
    with pytest.raises(FileExistsError, match="model_index"):
        train_base(data, resume_from_checkpoint="latest", **options)


def test_an_earlier_runs_previews_go_only_when_told(data, tmp_path):
    earlier = tmp_path / "previews" / "step-1.png"
    earlier.parent.mkdir()
    earlier.touch()
    with pytest.raises(FileExistsError):
        train_base(data, output_dir=tmp_path, **SMALL)
    train_base(data, output_dir=tmp_path, overwrite_output_dir=True, **SMALL)
    assert not earlier.exists()


def test_a_run_that_diverges_saves_nothing(data, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers_geoguide.training.train_base.ScoreMatching.weight", lambda *_: torch.nan)
    with pytest.raises(FloatingPointError, match="learning_rate"):
        train_base(data, output_dir=tmp_path, checkpointing_steps=2, **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_tracker_gets_the_loss_and_the_previews(data, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_base(data, output_dir=tmp_path, report_to="tensorboard", logging_steps=4, preview_steps=5, **SMALL)
    events = EventAccumulator(str(tmp_path / "logs" / "geoguide")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [4, 8, 10]
    assert [event.step for event in events.Images("preview")] == [5, 10]

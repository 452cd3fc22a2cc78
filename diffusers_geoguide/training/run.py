"""What surrounds any fit or training run: its processes, its output folder, and the checkpoint it resumes from."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import broadcast_object_list

from ..options import LoopOptions, OutputOptions, record_options
from ..outputs import prepare_output_dir
from .checkpoints import Checkpoint, latest_checkpoint, list_checkpoints

Options = TypeVar("Options", bound=OutputOptions)

MODEL_FILES = "model_index.json", "config.json", "*.safetensors", "unet", "fit.json", "training.json", "preview.png"
LOOP_FIELDS = {field.name for field in fields(LoopOptions)} - {"seed"}
# What a run can change without its result changing.
BOOKKEEPING = {"output_dir", "overwrite_output_dir", "progress", "report_to", "logging_steps", "preview_steps"}
BOOKKEEPING |= {"checkpointing_steps", "checkpoints_total_limit", "resume_from_checkpoint"}


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, which initialization and dropout use, and give the caller's back afterwards."""
    accelerated = device.type != "cpu"
    with torch.random.fork_rng([device] if accelerated else [], device_type=device.type if accelerated else "cuda"):
        torch.manual_seed(seed)
        yield


class Run(Generic[Options]):
    """Checks the output folder at once. Only the main process reads or writes it, so machines need share no disk."""

    def __init__(self, options: Options) -> None:
        loop = options if isinstance(options, LoopOptions) else LoopOptions()
        logs = Path(options.output_dir or ".").expanduser() / "logs"
        self.accelerator = Accelerator(log_with=loop.report_to, project_dir=str(logs))
        # Accelerate fixes its precision once for the whole process, so the loop applies each run's own.
        self.accelerator.native_amp = False
        if loop.report_to and not self.accelerator.log_with:
            raise ValueError(f"`report_to` is {loop.report_to!r}, which is not installed. Install it with pip.")
        if self.accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise ValueError("FSDP and DeepSpeed are not supported. Launch with plain data parallelism.")
        self.device, self.is_main = self.accelerator.device, self.accelerator.is_main_process
        self.options = replace(options, progress=options.progress and self.is_main)
        self.folder: Path | None = None
        self.checkpoint: Checkpoint | None = None
        error = None
        try:
            if self.is_main:
                self._open_folder(loop.resume_from_checkpoint)
        except (OSError, ValueError) as caught:  # The other processes must stop too.
            error = caught
        error, self.checkpoint = broadcast_object_list([error, self.checkpoint])
        if error is not None:
            raise error

    def _open_folder(self, resume: str | None) -> None:
        root = None if self.options.output_dir is None else Path(self.options.output_dir).expanduser()
        if resume == "latest":
            self.checkpoint = latest_checkpoint(root) if root is not None and root.is_dir() else None
        elif resume is not None:
            places = [Path(resume).expanduser()] if root is None else [root / resume, Path(resume).expanduser()]
            self.checkpoint = next(filter(None, map(Checkpoint.open, places)), None)
            if self.checkpoint is None:
                raise FileNotFoundError(f"{resume} is not a whole checkpoint. Resume from 'latest' to find one.")
        if root is not None:
            # To resume a run in its own folder is to ask for its model to be replaced.
            own = self.checkpoint is not None and self.checkpoint.folder.parent.resolve() == root.resolve()
            kept = MODEL_FILES if resume == "latest" else (*MODEL_FILES, "checkpoint-*")  # None of them is whole.
            self.folder = prepare_output_dir(root, self.options.overwrite_output_dir or own, *kept)
        if resume is not None:
            self.say(f"Resuming from {self.checkpoint.folder}." if self.checkpoint else "No checkpoint; starting anew.")

    def settle(self, defaults: Mapping[str, Any], **identity: Any) -> None:
        """Fill in the loop's `defaults`, and check that the checkpoint is of this run, before the long work starts.

        `identity` is what the checkpoint must agree with besides the options, such as the data. The loop's own options
        may change, and are reported if they do.
        """
        self.options = self.options.with_defaults(mixed_precision=self.accelerator.mixed_precision, **defaults)
        options = record_options(self.options)
        self.setup = {name: value for name, value in options.items() if name not in BOOKKEEPING} | identity
        if self.checkpoint is None:
            if self.folder is not None and self.options.overwrite_output_dir:
                for path in list_checkpoints(self.folder).values():
                    shutil.rmtree(path)  # A later resume must not find another run's.
            return
        record = self.checkpoint.record
        changes = {
            name: f"{name} was {record['setup'].get(name)!r} and is now {value!r}"
            for name, value in self.setup.items()
            if record["setup"].get(name) != value
        }
        if fixed := [change for name, change in changes.items() if name not in LOOP_FIELDS]:
            raise ValueError(f"{self.checkpoint.folder} belongs to another run: {'; '.join(fixed)}.")
        if record["step"] > options["max_train_steps"]:
            raise ValueError(f"{self.checkpoint.folder} is past `max_train_steps`, {options['max_train_steps']}.")
        for change in changes.values():
            self.say(f"Since the checkpoint, {change}.")

    def say(self, text: str) -> None:
        if self.options.progress:
            print(text)

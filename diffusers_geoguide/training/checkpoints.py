"""Checkpoints: `checkpoint-<step>/state.safetensors`, which appears whole or not at all."""

import json
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..formats import FORMAT_VERSION, check_format_version

STATE_FILE = "state.safetensors"
STAGING = ".unfinished-checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: dict[str, Any]  # the step, the options, and whatever else is not a tensor

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint | None":
        """`None` unless the checkpoint is whole. safetensors checks the file's length against its header."""
        try:
            with safe_open(folder / STATE_FILE, "pt") as file:
                record = json.loads(file.metadata()["record"])
        except (FileNotFoundError, SafetensorError):
            return None
        check_format_version(record["format_version"])
        return cls(folder, record)

    def tensors(self) -> dict[str, Tensor]:
        return load_file(self.folder / STATE_FILE)


def list_checkpoints(root: Path) -> dict[int, Path]:
    """By rising step, whole or not."""
    matches = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in root.iterdir() if path.is_dir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def latest_checkpoint(root: Path) -> Checkpoint | None:
    return next(filter(None, map(Checkpoint.open, reversed(list_checkpoints(root).values()))), None)


def save_checkpoint(root: Path, tensors: dict[str, Tensor], record: dict[str, Any], limit: int | None) -> None:
    """Write the checkpoint of `record["step"]`, and only then remove those that are more than `limit` behind."""
    staging, folder = root / STAGING, root / f"checkpoint-{record['step']}"
    staging.mkdir(exist_ok=True)
    metadata = {"record": json.dumps(record | {"format_version": FORMAT_VERSION})}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, staging / STATE_FILE, metadata)
    with open(staging / STATE_FILE, "r+b") as file:
        os.fsync(file.fileno())
    if folder.exists():
        shutil.rmtree(folder)
    staging.rename(folder)
    if limit is not None:
        earlier = [path for step, path in list_checkpoints(root).items() if step <= record["step"]]
        for path in set(earlier) - set([path for path in earlier if Checkpoint.open(path)][-limit:]):
            shutil.rmtree(path)

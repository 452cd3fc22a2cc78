"""Output folders, checked before the long work starts."""

import os
import tempfile
from pathlib import Path

EVALUATION_FILES = "results.*", "samples-*.png"


def check_unused(folder: str | os.PathLike[str], overwrite: bool, *patterns: str) -> None:
    found = next((match for pattern in patterns for match in Path(folder).expanduser().glob(pattern)), None)
    if found and not overwrite:
        first = (
            "To go on, pass `--resume_from_checkpoint latest`. Or choose" if found.match("checkpoint-*") else "Choose"
        )
        raise FileExistsError(f"{found} exists. {first} another `output_dir`, or pass --overwrite_output_dir.")


def prepare_output_dir(folder: str | os.PathLike[str], overwrite: bool, *patterns: str) -> Path:
    """Make `folder`, and refuse it if it cannot be written to or holds files that match `patterns`."""
    check_unused(folder, overwrite, *patterns)
    path = Path(folder).expanduser()
    path.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path).close()
    return path

"""Upload a generated data set to the Hugging Face Hub, as one commit."""

import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..hub.layout import CARD
from ..hub.push import check_private, create_writable
from .layout import DATA, RECORD, SHARDS, read_record
from .options import GenerateOptions


class DatasetRepository:
    """Making one creates the repository if need be, and raises what would stop a push of `run`."""

    def __init__(self, root: Path, run: dict[str, Any], options: GenerateOptions) -> None:
        self.root, self.api = root, HfApi(token=options.hub_token)
        name = options.hub_model_id or root.resolve().name
        self.name = create_writable(self.api, name, options.hub_private_repo, repo_type="dataset")
        self.info = self.api.dataset_info(self.name)
        check_private(self.name, options.hub_private_repo, self.info.private)
        self.files = [entry.rfilename for entry in self.info.siblings or () if entry.rfilename != ".gitattributes"]
        self.is_wanted = options.hub_overwrite or not self.files
        if not self.is_wanted and self._recorded_run() != run:
            raise FileExistsError(
                f"{self.name} holds other files, such as {self.files[0]}. Choose another `hub_model_id`, or replace "
                "its card and its `train` shards with --hub_overwrite."
            )

    def _recorded_run(self) -> dict[str, Any] | None:
        with tempfile.TemporaryDirectory() as scratch:
            if RECORD in self.files:
                self.api.hf_hub_download(
                    self.name, RECORD, repo_type="dataset", revision=self.info.sha, local_dir=scratch
                )
            return (read_record(Path(scratch)) or {}).get("run")

    def push(self) -> str:
        """Returns its URL. One that holds this run already is left as it is, with any edits to its card."""
        if self.is_wanted:
            files = [CARD, RECORD, *sorted(f"{DATA}/{path.name}" for path in (self.root / DATA).glob(SHARDS))]
            stale = [file for file in self.files if fnmatch(file, f"{DATA}/train-*") and file not in files]
            operations: list[Any] = [*map(CommitOperationDelete, stale)]
            operations += [CommitOperationAdd(file, self.root / file) for file in files]
            self.api.create_commit(
                self.name,
                operations,
                repo_type="dataset",
                commit_message="Upload a generated data set",
                parent_commit=self.info.sha,
            )
        return f"{self.api.endpoint}/datasets/{self.name}"

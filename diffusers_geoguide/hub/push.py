"""Upload a saved folder to the Hugging Face Hub, as one commit."""

import platform
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ..locations import Location
from ..sampling.pictures import make_preview
from .card_text import card_for_hub, linked_preview, parse_card
from .layout import CARD, GUIDANCE_ONLY, INDEX, PIPELINE_STUB, RECORD, TRAINED, local_folder, read_json, to_json
from .places import Folder, Repository
from .previews import preview_name
from .replacing import check_free, has_same_parts, is_ours, is_same_kind, model_files, superseded
from .save import add_preview
from .verify import check_shareable, check_whole

PREVIEW_IMAGES = 20
# Files that show a model, whichever library wrote it.
MODEL_ENDINGS = (INDEX, ".safetensors", ".bin", ".ckpt", ".pt", ".pth", ".onnx", ".gguf")


def create_writable(
    api: HfApi, repo_id: str, private: bool | None, create_pr: bool = False, repo_type: str = "model"
) -> str:
    """Create it if need be, and check that the token can write to it. Returns its full name."""
    try:
        repo_id = api.create_repo(repo_id, private=private or None, repo_type=repo_type, exist_ok=True).repo_id
        # `create_repo` passes for any repository that can be read, which is enough for a pull request alone.
        if not create_pr:  # This is `auth_check(write=True)`, which clients before 1.5 lack.
            url = f"{api.endpoint}/api/{repo_type}s/{repo_id}/auth-check/write"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers(token=api.token)))
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise PermissionError(
            f"The token cannot write to {repo_id} (status {error.response.status_code}). Check the name, and log in "
            "with a write token of its owner's: `hf auth login`."
        ) from error
    return repo_id


def check_private(repo_id: str, wanted: bool | None, is_private: bool | None) -> None:
    if wanted and not is_private:
        raise ValueError(f"{repo_id} exists and is public. Make it private on the Hub, or choose another name.")


@contextmanager
def open_repository(
    repo_id: str, private: bool | None, token: str | bool | None, create_pr: bool = False
) -> Iterator[Repository]:
    """A model's, once it is known to be writable and as private as was asked."""
    api = HfApi(token=token)
    repo_id = create_writable(api, repo_id, private, create_pr)
    with tempfile.TemporaryDirectory() as scratch:
        repository = Repository(api, repo_id, scratch)
        check_private(repo_id, private, repository.info.private)
        yield repository


def holds_model(repository: Repository) -> bool:
    return any(file.endswith(MODEL_ENDINGS) for file in repository.entries)


def holds_same_model(repository: Repository, folder: Folder) -> bool:
    return is_same_kind(repository, folder) and has_same_parts(repository, folder)


def refuse_other_model(repository: Repository) -> FileExistsError:
    return FileExistsError(
        f"{repository.name} holds another model. Choose another repository, or replace it with --hub_overwrite: "
        "`hub_overwrite=True` for a run, and `overwrite=True` for a push."
    )


def check_repository(repository: Repository, files: Collection[str], guidance_only: bool) -> None:
    """Raise what would stop a push that writes `files` at its top, whichever model it brings."""
    check_free(repository, files, guidance_only)
    parse_card(repository.text(CARD))


def _uploads(folder: Folder) -> dict[str, Path | bytes]:
    """The model's own files. Its configs lose any path that another program left in them."""
    index, files = folder.index, [INDEX, *chain(*model_files(folder).values())]
    if TRAINED in index:
        files.append(RECORD)
    elif GUIDANCE_ONLY not in index and is_ours(folder, PIPELINE_STUB):
        files.append(PIPELINE_STUB)
    paths = {file: folder.path(file) for file in files}
    return {
        file: to_json(read_json(path)) if file.endswith((INDEX, "config.json")) else path
        for file, path in paths.items()
    }


def push_folder(
    folder: Location,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    commit_message: str | None = None,
    create_pr: bool = False,
    overwrite: bool = False,
    check: Callable[[Folder], None] | None = None,
) -> str:
    """Check a saved or trained folder, and upload its weights, configs, card and preview. Returns the commit's URL.

    A repository that holds another model is refused, unless you pass `overwrite` or `create_pr`. `check` is called
    once the files are known to be whole, and may raise to stop the push.

    >>> url = push_folder("my-folder", "my-name/my-model", private=True)
    """
    root = local_folder(Path(folder))
    assert root is not None
    saved = Folder(root)
    check_whole(saved)
    check_shareable(saved)
    if check is not None:
        check(saved)
    uploads, card = _uploads(saved), saved.text(CARD)
    parse_card(card)
    with open_repository(repo_id, private, token, create_pr) as repository:
        check_repository(repository, uploads, GUIDANCE_ONLY in saved.index)
        same_parts = has_same_parts(repository, saved)
        if holds_model(repository) and not (overwrite or create_pr or (same_parts and is_same_kind(repository, saved))):
            raise refuse_other_model(repository)
        preview = None
        if (linked := linked_preview(card)) and saved.has(linked):
            preview = preview_name(repository, saved.digest(linked))
            uploads[preview] = saved.path(linked)
        if card:
            origin = f"{platform.node()} {root.resolve().as_uri()} {repository.name}"
            uploads[CARD] = card_for_hub(card, repository.text(CARD), repository.name, preview, origin).encode()
        stale = set(superseded(repository, saved, same_parts)) - uploads.keys()
        operations: list[Any] = [CommitOperationDelete(file) for file in sorted(stale)]
        operations += [CommitOperationAdd(file, content) for file, content in uploads.items()]
        # `upload_folder` may split its work into several commits, and so leave a mix. The parent refuses a commit that
        # someone else has overtaken since the files were compared.
        return repository.api.create_commit(
            repository.name,
            operations,
            commit_message=commit_message or f"Upload {saved.index['_class_name']}",
            create_pr=create_pr,
            parent_commit=repository.info.sha,
        ).commit_url


def push_pipeline(pipeline: Any, folder: Path, repo_id: str, saving: dict[str, Any], upload: dict[str, Any]) -> str:
    """Save it in `folder` with a grid of samples, and push that. The keywords are for those two steps."""
    with open_repository(repo_id, upload["private"], upload["token"], upload["create_pr"]):
        pipeline.save_pretrained(folder, **saving)
    if getattr(pipeline, "loss", True) is not None:
        add_preview(pipeline, folder, make_preview(pipeline, 0, PREVIEW_IMAGES), saving.get("report"))
    return push_folder(folder, repo_id, **upload)

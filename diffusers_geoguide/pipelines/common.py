"""What every pipeline of this package is: a `DiffusionPipeline` that calls on the sampler and on `hub`."""

import copy
import inspect
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from diffusers import DiffusionPipeline

from ..base.autoencoder import with_trained_scale
from ..base.families import view
from ..base.frozen import FrozenBase
from ..base.modes import TURNS
from ..checks import check_choice
from ..formats import FORMAT_VERSION, check_format_version
from ..hub import registry
from ..hub.bases import Base, by_role, open_guidance
from ..hub.layout import BASE_PARTS, GUIDANCE_ONLY, PACKAGE, list_components
from ..hub.pull import fetch, for_diffusers, read_index
from ..hub.push import push_pipeline
from ..hub.save import save_pipeline
from ..locations import Location
from ..models.shapes import Shape
from ..sampling.batch import default_batch_size
from ..schedulers.stock import pin_config

SAVE_OPTIONS = ("variant", "safe_serialization", "max_shard_size")
PUSH_OPTIONS = ("private", "token", "commit_message", "create_pr", "overwrite")

# The pipeline that this thread is calling, and the base that the call works on.
_CALL: ContextVar[tuple[object, Any]] = ContextVar("call", default=(None, None))


class Pipeline(DiffusionPipeline):
    """Its files hold no pickles, and do not depend on the package's inner layout. Threads can call it at once."""

    model_cpu_offload_seq = "unet->vae"
    _optional_components: ClassVar = ["vae"]
    # These are small, and are read at every step.
    _exclude_from_cpu_offload: ClassVar = ["subspaces", "manifold_net", "classifier"]
    vae: Any = None
    memory_cost = 1  # The memory of a sample, over that of a plain forward pass.
    _null_class: int | None = None

    def __init__(self, format_version: int, **components: Any) -> None:
        super().__init__()
        check_format_version(format_version)
        self.register_modules(**components)
        self.register_to_config(format_version=FORMAT_VERSION)

    @property
    def base(self) -> FrozenBase:
        """The denoiser, the scheduler and any autoencoder as one object. Inside a call, it is the call's own."""
        pipeline, base = _CALL.get()
        return base if pipeline is self else view(self.unet, self.scheduler, self.vae, self._null_class)

    @property
    def scheduler(self) -> Any:
        """Inside a call, such as in its callback, this is the copy that the call steps with."""
        pipeline, base = _CALL.get()
        return base.scheduler if pipeline is self else vars(self)["scheduler"]

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self.__dict__["scheduler"] = scheduler

    @contextmanager
    def _calling(self, scheduler: Any = None) -> Iterator[None]:
        base = self.base.with_scheduler(copy.deepcopy(self.scheduler) if scheduler is None else scheduler)
        base.check()
        token = _CALL.set((self, base))
        try:
            yield
        finally:
            _CALL.reset(token)
        with TURNS:
            self.maybe_free_model_hooks()

    @property
    def image_shape(self) -> Shape:
        """`(channels, height, width)` of the images that a call returns, or `(size,)` of its vectors."""
        return self.base.image_shape

    @property
    def default_batch_size(self) -> int:
        """How many samples a call makes at once, unless it is given a `max_batch_size`."""
        return default_batch_size(self.image_shape, self._execution_device, self.memory_cost)

    def register_modules(self, **components: Any) -> None:
        """Settle what the base's configs left to defaults, so that it outlasts a save or a change of scheduler."""
        if components.get("vae") is not None:
            components["vae"] = with_trained_scale(components["vae"])
        if components.get("scheduler") is not None:
            pin_config(components["scheduler"])
        super().register_modules(**components)

    def register_to_config(self, **entries: Any) -> None:
        """Record our components under the package's name, where diffusers would record their module's."""
        for name, entry in entries.items():
            if isinstance(entry, tuple) and str(entry[0]).startswith(f"{PACKAGE}."):
                entries[name] = (PACKAGE, entry[1])
        super().register_to_config(**entries)

    def save_pretrained(
        self,
        save_directory: Location,
        *,
        guidance_only: bool = False,
        report: Any = None,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        **options: Any,
    ) -> None:
        """As in diffusers, with a model card. A save that fails or is killed leaves the folder's earlier model whole.

        Args:
            guidance_only: Leave out the base, which the guidance names and checks.
            report: What `evaluate` returned, for the card.
            push_to_hub: Also upload it, to `repo_id` or else the folder's name, with the options of `push_to_hub`.
            options: `variant` and `max_shard_size`, as in diffusers.
        """
        folder = Path(save_directory).expanduser()
        if push_to_hub:
            self._push(folder, repo_id or folder.resolve().name, guidance_only=guidance_only, report=report, **options)
            return
        for name in options:
            check_choice("option", name, SAVE_OPTIONS)
        if not options.get("safe_serialization", True):
            raise ValueError("`safe_serialization` is off, but only safetensors are saved and loaded. Leave it out.")
        save_pipeline(self, folder, guidance_only=guidance_only, report=report, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the pipeline with a model card and a grid of samples, and return the commit's URL.

        `options` are `private`, `token`, `commit_message`, `create_pr` and `overwrite`, as for `push_folder`, and
        those of `save_pretrained`.
        """
        with tempfile.TemporaryDirectory() as folder:
            return self._push(Path(folder), repo_id, **options)

    def _push(self, folder: Path, repo_id: str, **options: Any) -> str:
        for name in options:  # A misspelt `private` must not be passed over.
            check_choice("option", name, (*PUSH_OPTIONS, *SAVE_OPTIONS, "guidance_only", "report"))
        upload = {name: options.pop(name, None) for name in PUSH_OPTIONS}
        return push_pipeline(self, folder, repo_id, options, upload)

    @classmethod
    def download(cls, pretrained_model_name: Location, **options: Any) -> Path:
        """diffusers would fetch the stubs, and ask to run them."""
        return fetch(pretrained_model_name, skip=options.keys(), **options)

    @classmethod
    def load_config(cls, *arguments: Any, **options: Any) -> Any:
        """Take our components from the installed package, whether or not their stubs lie beside them."""
        result = super().load_config(*arguments, **options)
        index = result[0] if isinstance(result, tuple) else result
        ours = (name for name, (library, _) in list_components(index).items() if library == PACKAGE)
        index.update({name: [registry.__name__, index[name][1]] for name in ours})
        return result

    @classmethod
    @torch.inference_mode(False)  # Gradients cannot pass through weights that were made in inference mode.
    def from_pretrained(cls, pretrained_model_name_or_path: Location, **options: Any) -> Self:
        """As in diffusers, from a folder or a Hub id. Only safetensors are read, and no code of theirs is run.

        Guidance that was saved alone fetches the base that it names, unless you pass `unet`.
        """
        source, options = pretrained_model_name_or_path, {"use_safetensors": True, **options}
        index = read_index(source, **options)
        if index["_class_name"] != cls.__name__:
            raise ValueError(f"{source} holds a {index['_class_name']}, not a {cls.__name__}.")
        if index.get(GUIDANCE_ONLY) and "unet" not in options:
            return cls._attach(None, source, **options)
        return super().from_pretrained(str(cls.download(source, **options)), **for_diffusers(options))

    @classmethod
    def _attach(cls, source: Base | None, guidance: Location, **options: Any) -> Self:
        folder, base = open_guidance(source, guidance, **options)
        pipeline = cls.from_pretrained(folder, **options | {"unet": base.unet, "vae": base.vae})
        for name, part in pipeline.components.items():
            if isinstance(part, torch.nn.Module) and name not in BASE_PARTS:
                part.to(pipeline._execution_device)
        return pipeline

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        """Share the components of `pipeline`, as they are. Its settings carry over only to its own class."""
        parameters = inspect.signature(cls).parameters
        carried = {**pipeline.config, **pipeline.components} if type(pipeline) is cls else by_role(pipeline)
        arguments = {name: value for name, value in carried.items() if name in parameters} | kwargs
        if missing := [name for name, p in parameters.items() if p.default is p.empty and name not in arguments]:
            raise ValueError(f"{type(pipeline).__name__} has no {missing}. Pass them, or fit or attach guidance.")
        return cls(**arguments)

"""Write a labelled data set. Python, `geoguide generate` and `accelerate launch` all come here."""

import copy
import math
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from accelerate.utils import broadcast_object_list

from ..data.sources import Source, source_name
from ..distributed import process_state
from ..formats import FORMAT_VERSION
from ..locations import Location
from ..outputs import prepare_output_dir
from ..pipelines.guided import GuidedPipeline
from ..pipelines.loading import load_pipeline
from ..signatures import takes
from ..text import printable
from . import folder
from .card import write_card
from .copies import Copy
from .drawing import draw_rows
from .given import GivenData
from .layout import COPIES, DATA, START_ANEW, WORK, check_destination, read_record, recorded_precision, shard_name
from .options import GenerateOptions
from .plan import Plan, as_classes, plan_balance, plan_counts
from .record import describe_run, differences
from .upload import DatasetRepository

SHARD_VALUES = 2**27  # before compression, 128 MiB of pixels
ROW_OVERHEAD = 128  # what a row holds besides its values, counted as values


@dataclass(frozen=True)
class Generated:
    """`counts` has the rows of each class. `near_copies` is a count, or `None` if no data was given to search."""

    folder: Path
    counts: dict[str, int]
    near_copies: int | None
    url: str | None


@dataclass(frozen=True)
class _First:
    pipeline: GuidedPipeline | Location


@dataclass(frozen=True)
class _Call(GenerateOptions, _First):
    output_dir: Location = field()
    dataset: Source | None = None


@takes(_Call)
def generate_dataset(
    pipeline: GuidedPipeline | Location, output_dir: Location, dataset: Source | None = None, **options: Any
) -> Generated:
    """Write a labelled data set that `datasets.load_dataset` opens. The same call resumes a run that was stopped.

    >>> result = generate_dataset(pipe, "my-set", num_images_per_label=1000, seed=0)

    Args:
        pipeline: A guided pipeline, or its folder or Hub id.
        output_dir: The folder to write to.
        dataset: Real data, which is searched for rows that the samples nearly copy. Without `num_images_per_label`,
            the run makes the rows that its classes lack of the largest. In Python that count can also be a dict.

    Returns:
        The `folder`, the `counts` of rows by class, the number of `near_copies`, and the `url` if it was pushed.
    """
    chosen = GenerateOptions(output_dir=output_dir, **options)
    chosen.check_data(dataset is not None)
    _on_main(lambda: check_destination(output_dir, chosen.overwrite_output_dir, dataset))
    dtype = chosen.dtype or _on_main(lambda: None if chosen.overwrite_output_dir else recorded_precision(output_dir))
    guided = _in_precision(_open(pipeline, chosen), dtype)
    with ExitStack() as held:
        run = _Run(guided, Path(output_dir).expanduser(), dataset, chosen)
        plan, classes, done = _on_main(lambda: run.open(held))
        draw_rows(guided, plan, classes, done, chosen, run.write)
        return _on_main(run.close)


def _on_main[Result](work: Callable[[], Result]) -> Result:
    """Every process gets its result, or stops with its error. Only the main one needs the folder and the data."""
    result, error = None, None
    try:
        result = work() if process_state().is_main_process else None
    except (OSError, ValueError) as caught:
        error = caught
    # Its text alone is sent, since a failed request holds the token.
    message, shared = broadcast_object_list([error and str(error), result])
    if message is not None:
        raise error or RuntimeError(message)
    return shared


def _open(source: Any, options: GenerateOptions) -> GuidedPipeline:
    state, is_saved = process_state(), isinstance(source, str | os.PathLike)
    if not is_saved:
        options.refuse(["revision", "variant"], "the pipeline is loaded already")
    pipeline = load_pipeline(source, **options.loading) if is_saved else source
    if not isinstance(pipeline, GuidedPipeline):
        raise ValueError(
            f"A {type(pipeline).__name__} has no class guidance, so its samples have no labels. Fit some with "
            "`geoguide fit`."
        )
    return pipeline.to(state.device) if is_saved or state.num_processes > 1 else pipeline


def _in_precision(pipeline: GuidedPipeline, dtype: str | None) -> GuidedPipeline:
    if dtype in (None, own := pipeline.base.precision):
        return pipeline
    if own != "float32":
        raise ValueError(
            f"The run's `dtype` is {dtype}, and the pipeline's weights are rounded to {own}. Load it in float32."
        )
    cast = copy.copy(pipeline)
    cast.unet = pipeline.base.quickened(dtype).unet
    return cast


class _Run:
    """The main process's part: the data, the folder and the Hub."""

    def __init__(self, pipeline: GuidedPipeline, root: Path, source: Source | None, options: GenerateOptions) -> None:
        self.pipeline, self.root, self.source, self.options = pipeline, root, source, options
        self.data_name = None if source is None else source_name(source)  # A folder may be moved before the end.
        self.given: GivenData | None = None
        self.shards: folder.Shards | None = None
        self.record: dict[str, Any] = {}

    def say(self, text: str) -> None:
        if self.options.progress:
            print(printable(text))

    def _plan(self) -> tuple[Plan, list[str]]:
        options, classes = self.options, self.pipeline.classes
        counts = options.num_images_per_label
        plan = plan_counts(classes, options.class_label, counts) if counts else None
        if self.source is not None:
            self.given = GivenData(self.source, self.pipeline.image_shape, options, labelled=not counts)
            self.say(f"The data has {self.given.samples.describe()}")
        if plan:
            return plan, plan.names
        assert self.given is not None
        names, ids, column = self.given.labels()
        return plan_balance(classes, options.class_label, names, ids, column), as_classes(classes, names, column)

    def _is_same(self, earlier: dict[str, Any] | None, state: str) -> bool:
        if earlier is None:
            return False
        if (changes := differences(earlier["run"], self.record["run"])) and not self.options.overwrite_output_dir:
            raise ValueError(
                f"{self.root} holds {state} run that differs: {'; '.join(changes)}. Repeat that run, {START_ANEW}."
            )
        return not changes

    def open(self, held: ExitStack) -> tuple[Plan, list[str], int]:
        """The plan, the pipeline's name for each of its classes, and how many rows are there already."""
        root, options = self.root, self.options
        self.pipeline.check_call(options.method, options.num_inference_steps)
        plan, classes = self._plan()
        self.classes = classes
        run = describe_run(self.pipeline, plan, options, self.given.samples.digest() if self.given else None)
        shard_rows = math.ceil(SHARD_VALUES / (math.prod(self.pipeline.image_shape) + ROW_OVERHEAD))
        self.record = {"format_version": FORMAT_VERSION, "run": run, "shard_rows": shard_rows}
        held.enter_context(folder.locked(prepare_output_dir(root, overwrite=False)))
        folder.settle(root)
        unfinished, finished = read_record(root / WORK), read_record(root)
        resumes = self._is_same(unfinished, "an unfinished")
        is_done = not (resumes or options.overwrite_output_dir) and self._is_same(finished, "a finished")
        if options.push_to_hub:  # A wrong name or token shows now, not after the work.
            DatasetRepository(root, run, options)
        if is_done and finished and self._is_whole(finished, len(plan)):
            self.record = finished
            folder.discard(root)
            self.say(f"{root} holds these {len(plan):,} rows already.")
            return plan, classes, len(plan)
        if not (resumes and unfinished):
            return plan, classes, 0
        self.record, self.shards = unfinished, folder.Shards(root, len(plan), unfinished["shard_rows"])
        self.say(f"Resuming after {self.shards.done:,} of {len(plan):,} rows, in {run['dtype']}.")
        return plan, classes, self.shards.done

    def write(self, table: pa.Table) -> None:
        """A run is recorded with its first rows, so that one which the pipeline refuses leaves nothing to resume."""
        if self.shards is None:
            folder.begin(self.root, self.record)
            total = sum(self.record["run"]["num_images_per_label"])
            self.shards = folder.Shards(self.root, total, self.record["shard_rows"])
        self.shards.append(table)

    def _is_whole(self, record: dict[str, Any], total: int) -> bool:
        count = math.ceil(total / record["shard_rows"])
        return all((self.root / DATA / shard_name(index, count)).is_file() for index in range(count))

    def _finish(self, shards: folder.Shards) -> None:
        listing, self.record["near_copies"] = None, None
        if self.given:
            self.say("Looking for near copies of the data.")
            copies = self.given.copies(shards.paths, self.pipeline._execution_device)
            listing = "".join(f"{','.join(map(str, line))}\n" for line in [Copy._fields, *copies])
            self.record["near_copies"] = len(copies)
        card = write_card(self.pipeline, self.record, self.data_name, self.classes)
        folder.finish(self.root, self.record, card, listing)

    def close(self) -> Generated:
        root, options, run = self.root, self.options, self.record["run"]
        counts = dict(zip(run["class_label"], run["num_images_per_label"], strict=True))
        if self.shards:
            self._finish(self.shards)
            self.say(f"Wrote {sum(counts.values()):,} rows to {root}.")
        result = Generated(root, counts, self.record["near_copies"], None)
        found = f"{result.near_copies} of the rows nearly copy a row of the data; {root / COPIES} lists them."
        if result.near_copies:
            warnings.warn(found, skip_file_prefixes=(str(Path(__file__).parents[1]),))
        elif result.near_copies == 0:
            self.say("None nearly copies a row of the data.")
        if not options.push_to_hub:
            return result
        repository = DatasetRepository(root, run, options)
        if result.near_copies and not (repository.info.private or options.push_copies):
            raise ValueError(
                f"Nothing was pushed, since {repository.name} is public and {found} Push to a private repository, or "
                "run again with --push_copies."
            )
        result = replace(result, url=repository.push())
        self.say(f"It is on the Hub at {result.url}.")
        return result

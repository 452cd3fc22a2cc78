"""Draw a plan's rows, a call at a time. The processes share each stretch, and the main one writes it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import torch
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ..distributed import process_state
from ..pipelines.guided import GuidedPipeline
from .options import GenerateOptions
from .plan import Plan, row_seeds
from .rows import Drawn, attribute_values, to_table

# A call's redraws end in a few part-filled batches, which cost little beside this many full ones. A kill loses a call.
BATCHES_IN_A_CALL, MAX_CALL_ROWS = 32, 8192


def _reporting(pipeline: GuidedPipeline, on_batch: Callable[[int], object]) -> GuidedPipeline:
    """A copy for one call, which shows no bar. It reports how many rows have had their first draw."""
    loops = 0

    def progress_bar(items: Iterable[Any]) -> Iterator[Any]:
        nonlocal loops
        loops += 1
        for item in items:
            if loops == 1 and isinstance(items, range):  # The others are of steps, or of redraws.
                on_batch(item)
            yield item

    reporting = copy.copy(pipeline)
    reporting.progress_bar = progress_bar
    return reporting


def draw_rows(
    pipeline: GuidedPipeline,
    plan: Plan,
    classes: list[str],
    start: int,
    options: GenerateOptions,
    write: Callable[[pa.Table], None],
) -> None:
    """The rows from `start` on. `classes` are the plan's names as the pipeline spells them.

    A stretch is encoded and given to `write` in another thread, while the next is drawn.
    """
    state, batch_size = process_state(), options.batch_size or pipeline.default_batch_size
    stretch = state.num_processes * batch_size * min(BATCHES_IN_A_CALL, max(1, MAX_CALL_ROWS // batch_size))

    attributes = attribute_values(pipeline.classes, classes)

    def draw(rows: range, first: int) -> Drawn:
        labels, seeds = plan.labels(rows), row_seeds(options.seed, rows)
        output = _reporting(pipeline, lambda done: bar.update(first + done * state.num_processes - bar.n))(
            [classes[label] for label in labels],
            generator=[torch.Generator().manual_seed(seed) for seed in seeds.tolist()],
            max_batch_size=batch_size,
            **options.call,
        )
        assert not isinstance(output, tuple)
        return Drawn(output.images, labels, seeds, output.confidence)

    def store(parts: list[Drawn]) -> None:
        for part in parts if state.is_main_process else ():
            write(to_table(part, plan.names, attributes))

    hidden = not (options.progress and state.is_main_process)
    written: Future[None] | None = None
    with (
        tqdm(total=len(plan), initial=start, desc="Generating", unit="row", disable=hidden) as bar,
        ThreadPoolExecutor(1) as writer,
    ):
        for first in range(start, len(plan), stretch):
            rows = range(first, min(first + stretch, len(plan)))
            share = -(-len(rows) // state.num_processes)
            own = rows[state.process_index * share :][:share]
            parts = gather_object([draw(own, first)] if own else [])
            if written is not None:
                written.result()
            written = writer.submit(store, parts)
            del parts
            bar.update(rows.stop - bar.n)
        if written is not None:
            written.result()

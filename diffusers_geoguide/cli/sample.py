"""Generate images, of the classes that you name if any."""

import argparse
from typing import Any

from ..options import SampleOptions
from ..outputs import prepare_output_dir
from .common import LOADING_FLAGS, add_options, add_pipeline, check_places, load
from .labels import check_labels, read_labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline(parser)
    add_options(parser, SampleOptions, skip=["overwrite_output_dir"])


def run(**flags: Any) -> None:
    loading = {name: flags.pop(name) for name in LOADING_FLAGS}
    options = SampleOptions(**flags)
    check_places(loading["folder"], None, options, results=())
    check_labels(loading["folder"], options)
    destination = prepare_output_dir(flags["output_dir"], overwrite=False)
    pipeline = load(**loading)

    from ..distributed import process_state
    from ..pipelines.guided import GuidedPipeline
    from ..sampling.export import write_samples, write_sweep
    from ..schedulers.ou import OUFlowScheduler

    if changes := options.given("solver", "spacing", "fisher_lambda"):
        if not isinstance(pipeline.scheduler, OUFlowScheduler):
            raise ValueError(f"--{min(changes)} is for OUFlowScheduler, not {type(pipeline.scheduler).__name__}.")
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, **changes)
    call = options.given("seed", "batch_size", "progress", "num_inference_steps")
    call |= options.given("method", "guidance_interval", "guidance_rescale", "min_confidence")
    labels: list[Any] = [None]
    if options.class_label or options.negative_label:
        if not isinstance(pipeline, GuidedPipeline):
            raise ValueError(
                f"{loading['folder']} has no class guidance. Leave out --class_label, or fit some with `geoguide fit`."
            )
        labels, call["negative_label"] = read_labels(pipeline.classes, options)
    if process_state().is_main_process:
        etas = list(dict.fromkeys(options.eta or ()))
        call |= {"eta": etas if len(etas) > 1 else etas[0]} if etas else {}
        write = write_sweep if len(etas) > 1 else write_samples
        print("Wrote", write(pipeline, labels, options.num_images_per_label, destination, **call))

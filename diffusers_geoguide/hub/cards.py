"""The generated part of a model card, from a pipeline and the files that it was saved as."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from ..options import DIGITS
from ..text import as_text, markdown_table
from .card_text import END, LOCATION, START
from .layout import GUIDANCE_ONLY, PACKAGE, RECORD, TRAINED, variants
from .places import Place

TEMPLATE = Path(__file__).with_name("card_template.md")
LISTED_CLASSES = 100
TRAINING_FACTS = ("objective", "fisher_lambda", "noise_sampling", "max_train_steps", "train_batch_size", "seconds")


def is_exported(pipeline: Any) -> bool:
    """Whether its class is the package's own, and not a user's subclass."""
    return type(pipeline).__module__.startswith(f"{PACKAGE}.")


def _example(classes: Any) -> Any:
    number = classes.number_in(first := classes.available[0])
    return {number.name: float(first.partition("=")[2])} if number else first


def _usage(pipeline: Any, index: Mapping[str, Any], base: Mapping[str, Any], files: Collection[str]) -> dict[str, str]:
    saved = {*variants(files).values()}
    where = LOCATION if None in saved or not saved else f"{LOCATION}, variant={min(map(str, saved))!r}"
    name, needs_base = type(pipeline).__name__, index.get(GUIDANCE_ONLY) and not base.get("name")
    if is_exported(pipeline):
        function, first = ("attach_guidance", '"path/to/its/base", ') if needs_base else ("load_pipeline", "")
        lines = [f"from {PACKAGE} import {function}", "", f"pipe = {function}({first}{where})"]
    else:
        unet = ", unet=its_denoiser" if needs_base else ""
        lines = [f"# Define or import {name} first.", f"pipe = {name}.from_pretrained({where}{unet})"]
    if hasattr(pipeline, "loss"):
        lines.append("pipe.loss = lambda samples, class_ids: samples.flatten(1).mean(1)  # your own loss goes here")
    call = f"{_example(pipeline.classes)!r}, eta=1.0" if hasattr(pipeline, "classes") else "1"
    first_one = "" if pipeline.image_shape.columns else "[0]"
    plain = where if TRAINED in index else f'{where}, custom_pipeline="pipeline", trust_remote_code=True'
    return {
        "snippet": "\n".join([*lines, f"sample = pipe({call}).images{first_one}"]),
        "plain_arguments": plain if is_exported(pipeline) and not index.get(GUIDANCE_ONLY) else "",
    }


def _origin(pipeline: Any, index: Mapping[str, Any], base: Mapping[str, Any], data: str | None) -> str:
    named = f"{as_text(base['name'])}, revision {base['revision']}" if base.get("name") else "not from the Hub"
    rows = [("base", named)] if base else []
    rows += [
        ("denoiser", f"{pipeline.config.unet[1]}, {'not ' * bool(index.get(GUIDANCE_ONLY))}included"),
        ("samples", " x ".join(map(str, pipeline.image_shape))),
        ("scheduler", type(pipeline.scheduler).__name__),
        ("data", as_text(data) if data else "not named"),
    ]
    return markdown_table(["part", "value"], rows)


def _guidance(pipeline: Any) -> dict[str, str]:
    classes, subspaces = pipeline.classes, getattr(pipeline, "subspaces", None)
    ids = [index for index in range(classes.num_classes) if index not in classes.unfitted]
    rows = [
        (index, as_text(classes.names[index]), subspaces.config.class_counts[index] if subspaces else "")
        for index in ids[:LISTED_CLASSES]
    ]
    more = f"\n`pipe.class_names` lists all {len(ids)}." if len(ids) > LISTED_CLASSES else ""
    tables = [markdown_table(["id", "name", "images fitted on"], rows) + more] * bool(rows)
    ranges = [(as_text(name), f"{low:.6g}", f"{high:.6g}") for name, (low, high) in classes.ranges.items()]
    tables += [markdown_table(["number", "from", "to"], ranges)] * bool(ranges)
    values = {name: getattr(pipeline.settings, name) for name in pipeline.setting_names}
    if values.get("calibration"):
        values["calibration"] = f"for {as_text(', '.join(values['calibration']))} steps"
    settings = [(name, f"{value:.3g}" if isinstance(value, float) else value) for name, value in values.items()]
    return {
        "classes": "\n".join(tables),
        "settings": markdown_table(["setting", "value"], settings),
    }


def describe(pipeline: Any, saved: Place, files: Collection[str], preview: str | None, report: Any) -> ModelCard:
    """`saved` has its index and records, `files` are all that it will have, and `report` is an evaluation of it."""
    index, guided = saved.index, hasattr(pipeline, "classes")
    training = saved.json(RECORD) if TRAINED in index else {}
    fit = (pipeline.subspaces.config.fitted_on if hasattr(pipeline, "subspaces") else None) or {}
    base, data = fit.get("base") or training.get("pretrained") or {}, fit.get("data") or training.get("dataset")
    bands = [
        ("{sigma_min:.2f} to {sigma_max:.2f}".format(**band), f"{band['accuracy']:.0%}", band["draws"])
        for band in fit.get("held_out", [])
    ]
    metadata = ModelCardData(
        library_name="diffusers",
        pipeline_tag="unconditional-image-generation" if len(pipeline.image_shape) == 3 else None,
        tags=["diffusers-geoguide"],
        base_model=base.get("name"),
        base_model_relation=("finetune" if training else "adapter") if base.get("name") else None,
        datasets=[data] if data not in (None, DIGITS) else None,
    )
    facts: dict[str, Any] = {
        **_usage(pipeline, index, base, files),
        **(_guidance(pipeline) if guided else {"steps": pipeline.default_steps}),
        "origin": _origin(pipeline, index, base, data),
        "training": training and markdown_table(["option", "value"], [(k, training[k]) for k in TRAINING_FACTS]),
        "held_out": bands and markdown_table(["noise level", "right", "draws"], bands),
        "evaluation": report and report.table(),
    }
    name = type(pipeline).__name__
    return ModelCard.from_template(
        metadata, str(TEMPLATE), start=START, end=END, name=name, guided=guided, preview=preview, **facts
    )

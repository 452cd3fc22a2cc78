"""The card of a generated data set: that it is generated, and how."""

import json
from collections.abc import Mapping
from typing import Any

from huggingface_hub import DatasetCardData

from ..hub.card_metadata import short_hash
from ..hub.cards import LISTED_CLASSES
from ..pipelines.guided import GuidedPipeline
from ..text import as_text, markdown_table
from .layout import DATA, RECORD
from .options import CALL_OPTIONS
from .rows import free_name

TEMPLATE = """---
{metadata}
---

# A generated data set

A diffusion model generated all {total:,} rows, with diffusers-geoguide. None is a real observation. A row's `label` is
the class that the model was asked for, and no person has checked it.
{confidence}

## Classes

{classes}
## How it was made

{facts}
`{record}` has the model's digest and all its settings. With the same model and precision, this draws a row again:

```python
import torch

name = {names}[row["{label}"]]
sample = pipe(name, generator=torch.Generator().manual_seed(row["{seed}"]), {keywords}).images
```

## Copies of real data

{copies}
"""


def _copies(count: int | None) -> str:
    if count is None:
        return "A model can copy its training data. These rows were not searched for copies."
    return f"Of these rows, {count:,} nearly copy a row of the data that the run was given. No other data was searched."


def write_card(pipeline: GuidedPipeline, record: Mapping[str, Any], data: str | None, classes: list[str]) -> str:
    """`data` is the Hub id of the data that the run was given, and `classes` are its names as the pipeline has them."""
    run, is_pictures = record["run"], len(pipeline.image_shape) == 3
    fit = (pipeline.subspaces.config.fitted_on if pipeline.is_fitted else None) or {}
    base, call = fit.get("base") or {}, {name: run[name] for name in CALL_OPTIONS if run[name] is not None}
    facts = {
        "pipeline": type(pipeline).__name__,
        "base": f"{base['name']}, revision {base['revision']}" if base.get("name") else "not from the Hub",
        "guidance fitted on": fit.get("data"),
        "data that the run was given": data,
        "scheduler": type(pipeline.scheduler).__name__,
        **call,
        "seed": run["seed"],
        "precision": run["dtype"],
    }
    counts = [
        (as_text(name), count) for name, count in zip(run["class_label"], run["num_images_per_label"], strict=True)
    ]
    more = f"\n`{RECORD}` lists all {len(counts)}.\n" * (len(counts) > LISTED_CLASSES)
    # `datasets` caches a folder by its last name and this config, and would take another run's rows for these.
    description = f"Generated run {short_hash(json.dumps(run, sort_keys=True))}"
    files = [{"split": "train", "path": f"{DATA}/train-*"}]
    metadata = DatasetCardData(
        tags=["synthetic", "diffusers-geoguide"],
        annotations_creators=["machine-generated"],
        task_categories=["image-classification" if is_pictures else "tabular-classification"],
        configs=[{"config_name": "default", "description": description, "data_files": files}],
    )
    has_confidence = pipeline.is_fitted and pipeline.settings.check_sigma is not None
    label, seed = (free_name(name, [c.name for c in pipeline.image_shape.columns]) for name in ("label", "seed"))
    return TEMPLATE.format(
        names=f'dataset.features["{label}"].names' if classes == run["class_names"] else repr(classes),
        label=label,
        seed=seed,
        metadata=metadata.to_yaml(),
        total=sum(run["num_images_per_label"]),
        confidence="Its `confidence` is the model's own estimate that the label is right."
        if has_confidence
        else "This model gives no `confidence`, so that column is empty.",
        classes=markdown_table(["name", "rows"], counts[:LISTED_CLASSES]) + more,
        facts=markdown_table(["part", "value"], [(k, as_text(str(v))) for k, v in facts.items() if v is not None]),
        record=RECORD,
        keywords=", ".join(f"{name}={value!r}" for name, value in call.items()),
        copies=_copies(record["near_copies"]),
    )

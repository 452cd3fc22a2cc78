"""What decides a run's rows, so that it is resumed only by the same run."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

from torch import nn

from ..base.identity import weights_digest
from ..base.modes import why_unreadable
from ..models.shapes import BANDS_KEY
from ..pipelines.guided import GuidedPipeline
from .options import CALL_OPTIONS, GenerateOptions
from .plan import Plan

SHOWN_CHARACTERS = 80
DIGESTS = {"model": "the model is another", "dataset": "`dataset` is another"}
# What differs only because the first does is not worth naming.
EFFECTS = {"dtype": ["model"], "model": ["settings", "class_names"], "class_label": ["class_names"]}


def _plain(value: Any) -> Any:
    """As JSON gives it back."""
    return json.loads(json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item)))


def model_digest(pipeline: GuidedPipeline) -> str:
    """Of its parts' configs and weights, wherever they were loaded from. A loss of the user's is never the same."""
    parts: dict[str, Any] = {"loss": uuid4().hex} if hasattr(pipeline, "loss") else {}
    for name, part in pipeline.components.items():
        config = {key: value for key, value in getattr(part, "config", {}).items() if key[0] != "_" or key == BANDS_KEY}
        has_weights = isinstance(part, nn.Module) and not why_unreadable(part)
        parts[name] = type(part).__name__, _plain(config), weights_digest(part) if has_weights else None
    return hashlib.sha256(json.dumps([type(pipeline).__name__, parts], sort_keys=True).encode()).hexdigest()


def describe_run(pipeline: GuidedPipeline, plan: Plan, options: GenerateOptions, data: str | None) -> dict[str, Any]:
    """`data` is the digest of the data that it was given. The batch size and the processes change no row."""
    method, steps = pipeline.check_call(options.method, options.num_inference_steps)
    call = {name: getattr(options, name) for name in CALL_OPTIONS} | {"method": method, "num_inference_steps": steps}
    return _plain(
        {
            "seed": options.seed,
            **call,
            "dtype": pipeline.base.precision,
            "class_label": [name for name, count in zip(plan.names, plan.counts, strict=True) if count],
            "num_images_per_label": [count for count in plan.counts if count],
            "class_names": plan.names,
            "settings": pipeline.config["settings"],
            "model": model_digest(pipeline),
            "dataset": data,
        }
    )


def _short(value: object) -> str:
    return text if len(text := repr(value)) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    changed = [name for name in now if before.get(name) != now[name]]
    following = {effect for name in changed for effect in EFFECTS.get(name, ())}
    found = []
    for name in (name for name in changed if name not in following):
        if name == "settings":
            found += differences(before[name], now[name])
        else:
            found.append(DIGESTS.get(name) or f"`{name}` was {_short(before.get(name))} and is now {_short(now[name])}")
    return found

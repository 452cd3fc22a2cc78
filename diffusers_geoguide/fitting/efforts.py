"""How much a fit reads, trains and tries. A lone concept has few pictures and no rival, and so has its own amounts."""

import math
from dataclasses import dataclass
from typing import Any

from ..data.labelled import LabelledImages


@dataclass(frozen=True)
class Effort:
    tap_share: float  # of the base's default taps, from the last, which know most about what a picture shows
    draws: int  # the least number of noised images whose features are read
    head_steps: int
    input_dropout: float | None  # `None` is the head's own
    background: float  # the factors on the usual numbers of the base's own samples
    trials: float  # and of guided trials
    adapts: bool  # whether trials may change the scale and the start's spread
    most_told: float  # how surely new pictures are taken to be told, at best

    def taps(self, usual: list[str]) -> list[str]:
        return usual[-math.ceil(len(usual) * self.tap_share) :]

    @property
    def head_defaults(self) -> dict[str, Any]:
        """It is held back hard: a smoother margin has a more meaningful normal, even where it classifies no better."""
        return {"max_train_steps": self.head_steps, "learning_rate": 1.5e-3, "weight_decay": 1.0}


USUAL = Effort(
    tap_share=1, draws=8000, head_steps=1500, input_dropout=None, background=1, trials=1, adapts=True, most_told=1
)
# A few pictures are told from anything by chance details. With most inputs dropped, only what they share is left.
# They show neither the check's errors nor a spread.
CONCEPT = Effort(
    tap_share=1 / 3,
    draws=2400,
    head_steps=600,
    input_dropout=0.95,
    background=1.5,
    trials=0.25,
    adapts=False,
    most_told=0.85,
)


def effort_for(images: LabelledImages) -> Effort:
    return CONCEPT if images.is_concept else USUAL

"""GeGM's manifold-defining function `F`, whose level sets are the class's noisy manifolds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..labels.target import Target
from ..models.manifold_net import KIND_TEMPERATURE
from .settings import LinearTermSettings, OwnTermSettings, fitted, setting


@dataclass(frozen=True, kw_only=True)
class GeGMSettings(OwnTermSettings, LinearTermSettings):
    margin: float = setting(11.0)  # of the class's logit over the others, on the level set
    margin_fade: float = setting(1.5, positive=True)  # the width, in margin, over which guidance dies away there
    temperature: float = setting(1.0, positive=True)  # of the soft maximum over the other classes
    kind_temperature: float = fitted(KIND_TEMPERATURE, positive=True)  # of that over the kinds within a class
    number_weight: float = setting(2.0)  # of the pull towards a number's value; 1 is Bayes' rule


def margin(logits: Tensor, target: Target, temperature: float) -> Tensor:
    """How far the target's logit leads a soft maximum of the others: `[batch, classes]` to `[batch]`.

    Over several attributes it is a soft minimum, so that guidance works on the one that lags.
    """
    margins = []
    for part, member in target.by_attribute(logits):
        wanted = part.dense(logits) > 0
        # A blend of every class has no others, and is measured against them all.
        others = member & (~wanted | (wanted == member).all(1, keepdim=True))
        rivals = (logits / temperature).masked_fill(~others, -torch.inf).logsumexp(1) - others.sum(1).log()
        margins.append(part.contrast(part.pick(logits), temperature * rivals).masked_fill(~wanted.any(1), torch.inf))
    return -torch.stack(margins).neg().logsumexp(0)


def defining_function(outputs: Tensor, target: Target, objective: str, level: Tensor, temperature: float) -> Tensor:
    """`F`, from the outputs of a net that was trained on `objective`. It is zero where the margin is `level`."""
    if objective == "equation_17":
        return target.contrast(target.pick(outputs), 0.0)
    return level - margin(outputs, target, temperature)

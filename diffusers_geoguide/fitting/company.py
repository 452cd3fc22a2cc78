"""Keep a net from telling one attribute by another that it happens to go with in the labelled images.

The logits are trained with the log odds that an image's other labels give for free added to them, so they learn only
the rest, which also holds in combinations that were never shown (compare Mahajan et al., arXiv 2410.06303).
"""

import torch
from torch import Tensor

from ..data.labelled import LabelledImages


def company_odds(images: LabelledImages) -> Tensor:
    """For each stored image and each class, the sum of its pointwise mutual information with the image's labels."""
    classes, held = images.classes, torch.zeros(len(images.store), len(images.class_names))
    held[images.rows, images.labels] = 1
    members = classes.members()[[not classes.is_combination(name) for name in classes.attributes]].float()
    members = torch.nn.functional.pad(members, (0, int(images.has_background)))
    together, alike = held.T @ held, members.T @ members
    expected = (together @ alike) * (alike @ together) / (alike @ together @ alike).clamp(min=1)
    apart = torch.outer(members.sum(0), members.sum(0)) - alike
    return held @ (((together + 1) / (expected + 1)).log() * apart)

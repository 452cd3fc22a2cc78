"""The one search that tunes every contender: an evolution strategy on positive numbers."""

import time
from collections.abc import Callable

import numpy as np

Values = dict[str, float]
PAIRS = 4


def search(loss: Callable[[Values], float], start: Values, seconds: float, width: float = 0.3) -> Values:
    """Each round tries `PAIRS` of opposite changes to the logarithms, and moves towards the best half of them."""
    rng, centre, end = np.random.default_rng(0), np.log(list(start.values())), time.monotonic() + seconds
    weights = np.log(PAIRS + 0.5) - np.log(np.arange(1, PAIRS + 1))

    def named(logarithms: np.ndarray) -> Values:
        return {name: float(f"{value:.3g}") for name, value in zip(start, np.exp(logarithms), strict=True)}

    centres = [(loss(start), start)]
    while len(centres) == 1 or time.monotonic() < end:  # A slow machine still gets a round.
        changes = width * rng.standard_normal((PAIRS, len(centre)))
        points = centre + np.concatenate([changes, -changes])
        centre = weights @ points[np.argsort([loss(named(point)) for point in points])[:PAIRS]] / weights.sum()
        centres.append((loss(named(centre)), named(centre)))
        width *= 0.9
    return min(centres, key=lambda pair: pair[0])[1]

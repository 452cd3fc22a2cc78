"""How far samples are from the value of a number that they were asked for."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from ..checks import to_builtin
from ..data.labelled import LabelledImages
from ..data.labels import every_nth_in_class
from .estimates import Estimate, jackknife
from .judges import HOLD_OUT_ONE_IN, KERNEL_CENTRES

# From images in [0, 1], `[batch, channels, height, width]`, or vectors, to a value for each in the label's units.
Measure = Callable[[Any], Any]


class Gauge:
    """With no `measure`, a regression on the real features reads the values, and `own_error` is how well."""

    def __init__(self, features: NDArray, real: LabelledImages, measure: Measure | None) -> None:
        assert real.values is not None
        (self.number,), self.measure = real.numbers.values(), measure
        self.own_error: Estimate | None = None
        if measure is None:
            values, held = real.values[real.rows, 0].numpy(), every_nth_in_class(real.labels.numpy(), HOLD_OUT_ONE_IN)
            kernel = Nystroem(n_components=min(KERNEL_CENTRES, int(np.sum(~held))), random_state=0)
            terms, ridge = make_union(FunctionTransformer(), kernel), RidgeCV(np.geomspace(1e-3, 1e4, 15))
            self.predict = make_pipeline(StandardScaler(), terms, ridge).fit(features[~held], values[~held]).predict
            if held.any():
                self.own_error = jackknife(np.mean, np.abs(self.predict(features[held]) - values[held]), (0, np.inf))

    def error(self, samples: Any, features: NDArray, bands: NDArray[np.int64]) -> Estimate:
        """The mean distance from the centres of `bands`, in standard deviations of the real values."""
        number = self.number
        if self.measure is None:
            found = number.mean + number.std * self.predict(features).astype(np.float64)
        else:
            found = np.array(to_builtin(self.measure(samples)), np.float64).reshape(len(bands))
        return jackknife(np.mean, np.abs(found - np.array(number.centres)[bands]) / number.std, (0, np.inf))

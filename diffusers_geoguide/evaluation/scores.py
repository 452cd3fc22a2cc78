"""Score generated features against real ones, with a judge that is fitted on the real ones alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from sklearn.preprocessing import StandardScaler

from ..data.labels import rank_in_class
from .estimates import MIN_IN_CLASS, Estimate, auroc, jackknife, mean_over_classes, proportion
from .judges import Judge, Trained, fit_kernel_classifier, fit_probe
from .metrics import Coverage, FrechetDistance, KernelDistance, Moments, inception_score

POSITIVE = (0, np.inf)


@dataclass(frozen=True)
class ClassScores:
    """A figure is `None` if it has too few real or generated samples. Only vectors have the last two."""

    num_reference: int
    accuracy: Estimate
    frechet_distance: Estimate | None
    kid: Estimate | None
    spread: Estimate | None = field(default=None, kw_only=True)
    mean_shift: Estimate | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Scores(ClassScores):
    """Here `spread` and `mean_shift` are means over the classes, as `class_kid` is."""

    precision: Estimate
    recall: Estimate
    inception_score: Estimate
    per_class: dict[str, ClassScores]
    coverage: Estimate | None = None
    ideal_coverage: float | None = None  # that expected of as many real samples
    class_kid: Estimate | None = None
    left_out: Sequence[str] = ()  # the classes that have too few samples to count in `class_kid`
    trained: Trained | None = None
    confidence: Estimate | None = None  # the mean of the pipeline's own
    confidence_auroc: Estimate | None = None  # of samples that were judged right, against the others
    value_error: Estimate | None = None  # of a number: the mean distance from what was asked, in standard deviations


@dataclass(frozen=True)
class SortedScores:
    """Of samples that were asked for no class, and that the judge sorted into classes."""

    class_kid: Estimate | None
    left_out: Sequence[str]
    trained: Trained | None
    spread: Estimate | None
    mean_shift: Estimate | None
    per_class: dict[str, ClassScores]


class _Distances:
    def __init__(self, real: NDArray, with_moments: bool = False) -> None:
        self.count = len(real)
        self.metrics = (FrechetDistance(real), KernelDistance(real)) if len(real) > 1 else None
        self.moments = Moments(real) if with_moments and np.ptp(real, axis=0).any() else None

    def score(self, generated: NDArray, right: NDArray[np.bool_]) -> ClassScores:
        if self.metrics is None or len(generated) < 2:
            return ClassScores(self.count, proportion(right), None, None)
        frechet, kernel = self.metrics
        return ClassScores(
            self.count,
            proportion(right),
            jackknife(frechet, generated, POSITIVE),
            jackknife(kernel, generated),
            spread=jackknife(self.moments.spread, generated, POSITIVE) if self.moments else None,
            mean_shift=jackknife(self.moments.mean_shift, generated, POSITIVE) if self.moments else None,
        )


class Scorer:
    """With Inception's `probabilities`, features stay raw and the Inception score is the standard one."""

    def __init__(
        self,
        real: NDArray,
        labels: NDArray[np.int64],
        class_names: Sequence[str],
        probabilities: Callable[[NDArray], NDArray] | None = None,
        vectors: bool = False,
    ) -> None:
        self.judge = Judge(real, labels, fit_kernel_classifier if vectors else fit_probe)
        self.probabilities = probabilities or self.judge.predict_proba
        self.scaler = StandardScaler(with_mean=probabilities is None, with_std=probabilities is None)
        self.real = self.scaler.fit_transform(real, sample_weight=1 / np.bincount(labels)[labels])
        self.labels, self.class_names = labels, class_names
        self.by_class = {label: _Distances(self.real[labels == label], vectors) for label in np.unique(labels).tolist()}
        self._matched = lru_cache(maxsize=1)(self._match)

    def _match(self, *counts: int) -> tuple[_Distances, Coverage]:
        """Metrics on as many real images as have the classes in the proportions of `counts`."""
        wanted, available = np.array(counts), np.bincount(self.labels)
        quota = np.ceil(wanted * np.min(available[wanted > 0] / wanted[wanted > 0]))
        real = self.real[rank_in_class(self.labels) < quota[self.labels]]
        if len(real) < 2:
            raise ValueError("There is only one real image of this class to compare with; at least 2 are needed.")
        return _Distances(real), Coverage(real)

    def _within_classes(self, features: NDArray, labels: NDArray[np.int64], classes: NDArray[np.int64]) -> SortedScores:
        """`classes` are those that the samples should cover."""
        right, generated = self.judge.predict(features) == labels, self.scaler.transform(features)
        kids = {label: real.metrics[1] for label, real in self.by_class.items() if real.metrics}
        moments = {label: real.moments for label, real in self.by_class.items() if real.moments}
        spreads = {label: real.spread for label, real in moments.items()}
        shifts = {label: real.mean_shift for label, real in moments.items()}
        few = [label for label in classes if label not in kids or np.sum(labels == label) < MIN_IN_CLASS]
        return SortedScores(
            class_kid=mean_over_classes(kids, generated, labels),
            left_out=[self.class_names[label] for label in few],
            trained=self.judge.train_on(features, labels, classes),
            spread=mean_over_classes(spreads, generated, labels, POSITIVE),
            mean_shift=mean_over_classes(shifts, generated, labels, POSITIVE),
            per_class={
                self.class_names[label]: self.by_class[label].score(generated[labels == label], right[labels == label])
                for label in np.unique(labels).tolist()
            },
        )

    def sort(self, features: NDArray) -> SortedScores:
        return self._within_classes(features, self.judge.predict(features), np.unique(self.labels))

    def __call__(self, features: NDArray, labels: NDArray[np.int64], confidence: NDArray | None = None) -> Scores:
        order = labels.argsort(kind="stable")
        features, labels = features[order], labels[order]
        right, generated = self.judge.predict(features) == labels, self.scaler.transform(features)
        overall, coverage = self._matched(*np.bincount(labels, minlength=len(self.class_names)))
        within = self._within_classes(features, labels, np.unique(labels))
        return Scores(
            **vars(overall.score(generated, right)) | vars(within),
            precision=jackknife(coverage.precision, generated, (0, 1)),
            recall=jackknife(coverage.recall, generated, (0, 1)),
            inception_score=jackknife(inception_score, self.probabilities(features), (1, np.inf)),
            coverage=jackknife(coverage.coverage, generated, (0, 1)),
            ideal_coverage=coverage.ideal_coverage(len(generated)),
            confidence=None if confidence is None else jackknife(np.mean, confidence[order], (0, 1)),
            confidence_auroc=None if confidence is None else auroc(confidence[order], right),
        )

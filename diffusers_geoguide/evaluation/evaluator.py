"""Evaluate pipelines, or images from anywhere, against a labelled data set."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray

from ..checks import check_count
from ..data.labelled import LabelledImages
from ..data.loading import load_labelled_images
from ..data.sources import Source, source_name
from ..distributed import process_state
from ..labels.classes import Classes
from ..models.shapes import Shape
from ..options import EvaluationOptions
from ..outputs import EVALUATION_FILES, prepare_output_dir
from ..pipelines.guided import GuidedPipeline
from ..pipelines.loading import load_pipeline
from ..signatures import takes
from .estimates import Estimate, proportion
from .extractors import Extractor, InceptionFeatures, load_extractor
from .features import ByThreeBands, as_pixels, as_vectors, extract, reference_features
from .gauge import Gauge, Measure
from .plots import plot_eta_sweep
from .report import Report, Run
from .sampling import sample_with_cost
from .scores import Scorer, Scores

CALL_OPTIONS = "method", "num_inference_steps", "min_confidence"
EVALUATE_ONLY = {"eta", "compare_unguided", "output_dir", "overwrite_output_dir"}


def _split_of(real: LabelledImages) -> str | None:
    found = (re.match(r"The split is (['\"])(.*?)\1, ", remark) for remark in real.remarks)
    return next((match[2] for match in found if match), None)


@dataclass(frozen=True)
class _EvaluatorCall(EvaluationOptions):
    self: Any
    dataset: Source
    class_names: Sequence[str]
    shape: Sequence[int]
    extractor: Extractor | None = None
    measure: Measure | None = None


class Evaluator:
    """Scores any number of pipelines, images or vectors against one set of real ones."""

    @takes(_EvaluatorCall, without=EVALUATE_ONLY)
    def __init__(
        self,
        dataset: Source,
        class_names: Sequence[str],
        shape: Sequence[int],
        extractor: Extractor | None = None,
        measure: Measure | None = None,
        **options: Any,
    ) -> None:
        """Extract the real images' features, and fit on them the classifier that judges accuracy.

        >>> evaluator = Evaluator("uoft-cs/cifar10", pipe.class_names, pipe.image_shape, num_samples=100)

        Args:
            dataset: Real labelled data. The first of its test, validation and train splits that has labels is used.
            class_names: The classes to judge between, matched to the data's by name. With none, they are all
                of the data's, or with `label_type="number"` bands of its values.
            shape: `(channels, height, width)` of the images to score, or `(size,)` of the vectors.
            extractor: Your own features, in place of `feature_model`: from images in [0, 1] to `[batch, size]`.
            measure: For a number, its true value for each of such images, in place of a judge's estimate.
        """
        self.options, self.state = EvaluationOptions(**options), process_state()
        self.shape, is_number = Shape.of(shape), self.options.label_type == ["number"]
        if measure is not None and not is_number:
            raise ValueError("`measure` does not apply, because the labels are classes. Leave it out.")
        if len(self.shape) not in (1, 3):
            raise ValueError(f"`shape` is {self.shape}; it must be (channels, height, width), or (size,) for vectors.")
        self.kind = "vectors" if len(self.shape) == 1 else "images"
        if self.kind == "vectors":
            self.options.refuse(["feature_model"], "vectors are their own features")
            if extractor is not None:
                raise ValueError("`extractor` does not apply, because vectors are their own features. Leave it out.")
        if unused := options.keys() & EVALUATE_ONLY:
            raise ValueError(f"{sorted(unused)} belong to `evaluate`. Here, give `eta` to `run`, and save a `report`.")
        self.progress = self.options.progress and self.state.is_main_process
        real = load_labelled_images(
            dataset,
            shape,
            self.options,
            max_images=self.options.num_reference,
            seed=0,  # Every evaluation meets the same reference, whatever its own seed.
            preferred_splits=("test", "validation", "val", "valid", "train"),
            class_names=None if is_number or not class_names else Classes(list(class_names)).names,
            takes_numbers=is_number,
        )
        self.classes, class_names = real.classes, real.class_names
        if self.progress:
            print(f"The reference has {real.describe()}")
        if empty := [name for name, count in zip(class_names, real.class_counts, strict=True) if not count]:
            raise ValueError(f"This split has no {self.kind} of {empty}, so they cannot be judged. Choose another.")
        self.split = _split_of(real)
        self.probabilities: Callable[[NDArray], NDArray] | None = None  # of Inception's classes
        if self.kind == "vectors":
            self.features = "the standardized values"
            features = real.pixels(torch.arange(len(real)))
        else:
            features = self._extract_reference(real, extractor)
        self.scorer = Scorer(
            features.double().numpy(), real.labels.numpy(), class_names, self.probabilities, self.kind == "vectors"
        )
        self.gauge = Gauge(features.double().numpy(), real, measure) if is_number else None

    def _extract_reference(self, real: LabelledImages, extractor: Extractor | None) -> torch.Tensor:
        self.extractor = load_extractor(self.options.feature_model) if extractor is None else extractor
        if self.shape.bands and extractor is None:
            self.extractor = ByThreeBands(self.extractor)
        if isinstance(self.extractor, torch.nn.Module):
            self.extractor.to(self.state.device).eval()
        own_name = getattr(extractor, "__name__", type(extractor).__name__)
        model = self.options.feature_model  # A report may go on a card, so it names no path.
        self.features = (source_name(model) or Path(model).name) if extractor is None else own_name

        cache = Path(self.options.cache_dir or cached_assets_path("diffusers-geoguide", subfolder="features"))
        cache.mkdir(parents=True, exist_ok=True)
        if isinstance(self.extractor, InceptionFeatures):
            self.probabilities = self.extractor.probabilities
        return reference_features(self.extractor, self.features, real, cache, self.progress)

    def _read(self, images: Any, labels: Sequence[int | str]) -> tuple[NDArray, NDArray[np.int64]]:
        if len(images) < 2 or len(images) != len(labels):
            raise ValueError(
                f"Got {len(images)} {self.kind} and {len(labels)} labels; give at least 2, a label for each."
            )
        ids = np.array([self.classes.to_id(label) for label in labels])
        return self.extract(images), ids

    def extract(self, images: Any) -> NDArray:
        """The raw features of images in any form that `score` takes, `[images, size]`."""
        if self.kind == "vectors":
            return as_vectors(images, self.shape)
        pixels = as_pixels(images, self.shape, self.options.pixel_range)
        return extract(self.extractor, pixels.__getitem__, len(pixels), self.progress).double().numpy()

    def score(self, images: Any, labels: Sequence[int | str]) -> Scores:
        """Score paths, PIL images, an array (channels last) or a tensor (channels first), as uint8 or in [0, 1].

        Vectors are an array or a tensor, `[count, size]`, in the data's units.
        """
        return self._score(images, *self._read(images, labels))

    def _score(self, images: Any, features: NDArray, ids: NDArray[np.int64], confidence: Any = None) -> Scores:
        scores = self.scorer(features, ids, confidence)
        if self.gauge is None:
            return scores
        if self.shape.is_picture:
            images = as_pixels(images, self.shape, self.options.pixel_range) / 255
        return replace(scores, value_error=self.gauge.error(images, features, ids))

    def accuracy(self, images: Any, labels: Sequence[int | str]) -> Estimate:
        """`score(images, labels).accuracy`, without the other figures' cost."""
        features, ids = self._read(images, labels)
        return proportion(self.scorer.judge.predict(features) == ids)

    def run(self, pipeline: GuidedPipeline, eta: float = 1.0, name: str | None = None, **call_options: Any) -> Run:
        """Sample the classes in turn, with the same seeds in every run, and return `images`, `scores` and `cost`.

        `call_options` go to the pipeline, such as `num_inference_steps`, `method` and `min_confidence`.

        >>> accuracy = evaluator.run(pipe, eta=2.0, guidance_rescale=0.5).scores.accuracy
        """
        options, names = self.options, self.classes.names
        if len(pipeline.classes.names) == 1:  # A concept is judged against the data's other classes.
            names = [names[self.classes.to_id(pipeline.classes.names[0])]]
        labels = [names[index % len(names)] for index in range(options.num_samples)]
        call_options = {key: getattr(options, key) for key in CALL_OPTIONS} | call_options
        call_options = {key: value for key, value in call_options.items() if value is not None}
        batch_size = options.batch_size or pipeline.default_batch_size
        images, confidence, cost = sample_with_cost(
            pipeline, labels, options.seed, batch_size, self.progress, eta=eta, **call_options
        )
        settings: dict[str, Any] = {"pipeline": type(pipeline).__name__, "scheduler": type(pipeline.scheduler).__name__}
        settings["dtype"] = pipeline.base.precision
        settings |= {"seed": options.seed, "batch_size": batch_size, **asdict(pipeline.settings), **call_options}
        features, ids = self._read(images, labels)
        scores = self._score(images, features, ids, confidence)
        sorted_scores = None if eta or call_options.get("min_confidence") else self.scorer.sort(features)
        return Run(name or f"eta {eta:g}", eta, settings, scores, cost, images, labels, confidence, sorted_scores)

    def report(self, runs: Sequence[Run], unguided: Run | None = None) -> Report:
        """`unguided` is the run of the base's own samples to compare with; by default the first of `runs` at eta 0."""
        if unguided is not None and unguided.sorted_scores is None:
            raise ValueError(f"The run {unguided.name!r} is guided or redrawn. Give `unguided` a plain run at eta 0.")
        unguided = unguided or next((run for run in runs if run.sorted_scores), None)
        source, count = "Inception" if self.probabilities else "judge", len(self.scorer.real)
        accuracy = self.scorer.judge.accuracy
        own_error = self.gauge.own_error if self.gauge else None
        return Report(self.features, count, source, accuracy, list(runs), self.split, unguided, self.kind, own_error)


@dataclass(frozen=True)
class _EvaluateCall(EvaluationOptions):
    pipeline: GuidedPipeline | str | os.PathLike[str]
    dataset: Source
    extractor: Extractor | None = None
    measure: Measure | None = None


@takes(_EvaluateCall)
def evaluate(
    pipeline: GuidedPipeline | str | os.PathLike[str],
    dataset: Source,
    extractor: Extractor | None = None,
    measure: Measure | None = None,
    **options: Any,
) -> Report:
    """Return a report of accuracy, quality, variety and cost, with one of its `runs` for each `eta`.

    `pipeline` may be a folder or a Hub id. `dataset`, the real data, and the rest are as in `Evaluator`.

    >>> print(evaluate("my-folder", "uoft-cs/cifar10", eta=[0, 1]).table())
    """
    chosen, state = EvaluationOptions(**options), process_state()
    folder = None
    if chosen.output_dir is not None:
        folder = prepare_output_dir(chosen.output_dir, chosen.overwrite_output_dir, *EVALUATION_FILES)
    if isinstance(pipeline, str | os.PathLike):
        pipeline = load_pipeline(pipeline).to(state.device)
    if not isinstance(pipeline, GuidedPipeline):
        raise ValueError(f"{type(pipeline).__name__} has no class guidance to evaluate. Fit some with `geoguide fit`.")
    pipeline.check_call(chosen.method, chosen.num_inference_steps)
    classes, (column,) = pipeline.classes, chosen.label_column or [""]
    column = column or (classes.attributes[0] if len(classes.attributes) == 1 else "")
    if classes.attributes and column not in classes.attributes:
        raise ValueError(f"Set `label_column` to the attribute to judge, one of {list(classes.attributes)}.")
    names = [name for name in classes.available if not classes.attributes or name.startswith(f"{column}=")]
    check_count("num_samples", chosen.num_samples, low=len(names))
    options = {name: value for name, value in options.items() if name not in EVALUATE_ONLY}
    if column in classes.numbers:
        options |= {"label_column": column, "label_type": "number"}
    evaluator = Evaluator(dataset, names * (len(names) > 1), pipeline.image_shape, extractor, measure, **options)

    def saved(report: Report) -> Report:
        if folder is not None and state.is_main_process:
            report.save(folder)
            plot_eta_sweep(report.runs, folder / "eta_sweep.png", report.base_class_kid)
        return report

    runs: list[Run] = []
    for eta in chosen.eta:
        runs.append(evaluator.run(pipeline, eta))
        report = saved(evaluator.report(runs))  # After every run, so that an interruption loses one at most.
    if chosen.compare_unguided and report.unguided is None:
        report = saved(evaluator.report(runs, evaluator.run(pipeline, 0, "unguided", min_confidence=None)))
    if evaluator.progress:
        print(report.table())
    return report

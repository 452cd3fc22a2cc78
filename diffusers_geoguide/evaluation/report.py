"""An evaluation's results, and their JSON, tables and grids."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..checks import to_builtin
from ..formats import FORMAT_VERSION
from ..pictures.notes import some
from ..sampling.pictures import make_grid
from ..text import as_text, markdown_table
from .estimates import Estimate
from .sampling import Cost
from .scores import ClassScores, Scores, SortedScores

GRID_CLASSES, GRID_COLUMNS = 20, 10


@dataclass(frozen=True)
class Run:
    """One setting of one pipeline. `images` are uint8 or vectors, and `labels` are the classes that were asked for."""

    name: str
    eta: float
    settings: dict[str, Any]
    scores: Scores
    cost: Cost
    images: Tensor = field(repr=False)
    labels: list[str] = field(repr=False)
    confidence: NDArray | None = field(default=None, repr=False)
    sorted_scores: SortedScores | None = None  # if these are the base's own samples: unguided, and never drawn again

    def to_dict(self) -> dict[str, Any]:
        figures = asdict(self.scores) | asdict(self.cost)
        figures["sorted_scores"] = self.sorted_scores and asdict(self.sorted_scores)
        return {"name": self.name, "eta": self.eta, "settings": self.settings} | figures

    def save_grid(self, path: Path) -> None:
        """The first images of each class in a row, not chosen in any way."""
        names = list(dict.fromkeys(self.labels))[:GRID_CLASSES]
        rows = [[index for index, label in enumerate(self.labels) if label == name] for name in names]
        columns = min(GRID_COLUMNS, *map(len, rows))
        make_grid(self.images[torch.tensor([row[:columns] for row in rows]).flatten()], columns).save(path)


def _show(figure: Estimate | float | None, spec: str) -> str | None:
    return None if figure is None else format(figure, spec)


def _table(rows: Sequence[Mapping[str, object]]) -> str:
    """A column that no row has a figure for is left out."""
    header = [name for name in (rows[0] if rows else ()) if any(row.get(name) is not None for row in rows)]
    cells = [["n/a" if row.get(name) is None else row[name] for name in header] for row in rows]
    return markdown_table(header, cells) if len(header) > 1 else ""


def _moments(scores: ClassScores | SortedScores) -> dict[str, object]:
    return {"spread over real": _show(scores.spread, ".2f"), "mean shift": _show(scores.mean_shift, ".2f")}


def _within_classes(name: str, scores: Scores | SortedScores) -> dict[str, object]:
    trained, shifts = scores.trained, [item.mean_shift for item in scores.per_class.values() if item.mean_shift]
    row: dict[str, object] = {"run": name, "class KID": _show(scores.class_kid, ".3f"), **_moments(scores)}
    row["largest mean shift"] = _show(max(shifts, key=lambda shift: shift.value, default=None), ".2f")
    row["trains a classifier to"] = trained and f"{trained.on_samples:.1%}"
    row["as many real ones do"] = trained and f"{trained.on_real:.1%}"
    row["trained on"] = trained and trained.count
    if isinstance(scores, Scores):
        row["mean confidence"] = _show(scores.confidence, ".1%")
        row["its AUROC"] = _show(scores.confidence_auroc, ".2f")
    return row


@dataclass(frozen=True)
class Report:
    features: str
    num_reference: int
    inception_score_from: str  # whose class probabilities: "judge" or "Inception"
    judge_accuracy: Estimate | None  # on real images that it was not fitted on
    runs: list[Run]
    split: str | None = None  # of the real data, if it has named splits
    unguided: Run | None = None  # the base's own samples, which may be one of `runs`
    kind: str = "images"  # or "vectors"
    judge_error: Estimate | None = None  # of a number, on real images that it was not fitted on

    @property
    def base_class_kid(self) -> Estimate | None:
        """The class KID of the base's own samples, once the judge has sorted them into classes."""
        return self.unguided.sorted_scores.class_kid if self.unguided and self.unguided.sorted_scores else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "features": self.features,
            "split": self.split,
            "num_reference": self.num_reference,
            "inception_score_from": self.inception_score_from,
            "judge_accuracy": self.judge_accuracy and asdict(self.judge_accuracy),
            "judge_error": self.judge_error and asdict(self.judge_error),
            "runs": [run.to_dict() for run in self.runs],
            "unguided": self.unguided and self.unguided.to_dict(),
        }

    def summary(self) -> str:
        judge, real = self.judge_accuracy, f"real {self.kind}"
        split = "" if self.split is None else f" of the {as_text(self.split)} split"
        judged = f" The judge is right on {judge:.1%} of {judge.count} held-out {real}." if judge else ""
        if self.judge_error:
            judged += f" It misreads their values by {self.judge_error:.2f} standard deviations."
        against = f"against {self.num_reference} {real}{split}"
        return f"Features: {as_text(self.features)}, {against}.{judged} Intervals are 95%."

    def _distances(self, scores: ClassScores) -> dict[str, object]:
        return {
            self.kind: scores.accuracy.count,
            f"real {self.kind}": scores.num_reference,
            "right class": f"{scores.accuracy:.1%}",
            "KID": _show(scores.kid, ".3f"),
            "Fréchet distance": _show(scores.frechet_distance, ".1f"),
        }

    def _overall(self, run: Run) -> dict[str, object]:
        scores, cost = run.scores, run.cost
        return {
            "run": as_text(run.name),
            **self._distances(scores),
            "error in standard deviations": _show(scores.value_error, ".2f"),
            "precision": f"{scores.precision:.2f}",
            "recall": f"{scores.recall:.2f}",
            "coverage": _show(scores.coverage, ".2f"),
            "ideal coverage": _show(scores.ideal_coverage, ".2f"),
            f"Inception score ({self.inception_score_from})": f"{scores.inception_score:.2f}",
            "calls + backward": f"{round(cost.network_calls, 1):g} + {round(cost.backward_passes, 1):g}",
            f"seconds {'a vector' if self.kind == 'vectors' else 'an image'}": f"{cost.seconds:.3g}",
            "time in calls": f"{cost.time_in_calls:.1f}",
        }

    def _by_class(self) -> list[tuple[str, Scores | SortedScores]]:
        named: list[tuple[str, Scores | SortedScores]] = [(as_text(run.name), run.scores) for run in self.runs]
        if self.unguided and self.unguided.sorted_scores:
            named.append((f"{as_text(self.unguided.name)}, sorted by the judge", self.unguided.sorted_scores))
        return named

    def table(self) -> str:
        """The overall figures, and then those within classes, in Markdown."""
        extra = [self.unguided] if self.unguided and all(run is not self.unguided for run in self.runs) else []
        parts = [f"{self.summary()}\n", _table([self._overall(run) for run in self.runs + extra])]
        parts.append(_table([_within_classes(name, scores) for name, scores in self._by_class()]))
        parts += [
            f"Class KID of {name} leaves out the classes with too few {self.kind}: {as_text(some(scores.left_out))}.\n"
            for name, scores in self._by_class()
            if scores.left_out
        ]
        return "\n".join(filter(None, parts))

    def class_tables(self) -> str:
        text = ""
        for name, scores in self._by_class():
            unasked = {"right class": None} if isinstance(scores, SortedScores) else {}
            rows = [
                {"class": as_text(label), **self._distances(item), **_moments(item), **unasked}
                for label, item in scores.per_class.items()
            ]
            text += f"\n## {name}\n\n{_table(rows)}"
        return text

    def save(self, folder: Path) -> None:
        """Write `results.json`, `results.md`, and for images a grid of each run's, numbered as the runs are."""
        (folder / "results.json").write_text(json.dumps(self.to_dict(), indent=2, default=to_builtin) + "\n")
        (folder / "results.md").write_text(self.table() + self.class_tables(), encoding="utf-8")
        if self.kind == "images":
            for number, run in enumerate(self.runs, start=1):
                run.save_grid(folder / f"samples-{number}.png")

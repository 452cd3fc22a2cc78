"""What a fit achieved, in plain words."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..labels.classes import Classes
from .held_out import Reading
from .tuning import Tuning

LISTED = 20
SIGNIFICANT = 2.5  # standard errors
MIN_TRIALS = 3  # of a class, to say that it is not drawn
MIN_TOLD = 8  # held-out images of a class, to say that it is not recognized


def _by_class(reading: Reading, values: Tensor) -> dict[int, float]:
    return {label: float(values[reading.labels == label].double().mean()) for label in reading.labels.unique().tolist()}


def _told(real: Reading, classes: Classes) -> Tensor:
    """Whether each image's class leads the others of its attribute."""
    if len(classes.names) == 1:  # A concept has only the background to lead.
        return real.logits.argmax(1) == real.labels
    rivals = classes.rivals()[real.labels]
    return real.logits[:, : len(classes.names)].masked_fill(~rivals, -torch.inf).argmax(1) == real.labels


@dataclass(frozen=True)
class Verdict:
    classes: Classes
    tuning: Tuning
    is_held_out: bool  # If not, the classes were too small, and `tuning.real` is of the fitted images.
    is_linear: bool

    def figures(self) -> dict[str, dict[str, float]]:
        """By class: the share of held-out images that are `told`, and the mean confidence of those `drawn` once."""
        real, drawn, columns = self.tuning.real, self.tuning.drawn, {}
        if self.is_held_out:
            columns["told"] = _by_class(real, _told(real, self.classes))
        if drawn is not None:
            columns["drawn"] = _by_class(drawn, drawn.confidence(self.tuning.settings["check_temperature"]))
        return {kind: {self.classes.names[i]: round(v, 3) for i, v in row.items()} for kind, row in columns.items()}

    def lines(self) -> Iterator[str]:
        """The weakest classes come first."""
        figures = self.figures()
        told, drawn = figures.get("told", {}), figures.get("drawn", {})
        yield "How well each class can be told and drawn:" if told else "No images were held out. Of those drawn:"
        names = sorted(told | drawn, key=lambda name: min(told.get(name, 1), drawn.get(name, 1)))
        for name in names[:LISTED]:
            parts = [f"{told[name]:.0%} of its held-out images are recognized"] if name in told else []
            parts += [f"a first draw is right with a confidence of {drawn[name]:.0%}"] if name in drawn else []
            yield f"  {name!r}: {', and '.join(parts)}."
        if len(names) > LISTED:
            yield f"  The other {len(names) - LISTED} classes that were measured do better."

    def _untold(self) -> Iterator[tuple[Tensor, str]]:
        """Each with the classes that it is about."""
        real, right = self.tuning.real, _told(self.tuning.real, self.classes)
        for attribute, member in zip(self.classes.attributes or [""], self.classes.members(), strict=True):
            rows, values = member[real.labels], sum(bool(member[self.classes.to_id(n)]) for n in self.classes.available)
            if not rows.any() or values < 2:
                continue
            weights, chance = real.weights[rows] / real.weights[rows].sum(), 1 / values
            accuracy = float(weights @ right[rows].double())
            error = math.sqrt(chance * (1 - chance) * float(weights.square().sum()))
            if accuracy < min(chance + SIGNIFICANT * error, (1 + chance) / 2):
                what = f"values of {attribute!r}" if attribute else "classes"
                warning = (
                    f"The {what} are told apart no better than chance: {accuracy:.0%} of {int(rows.sum())} held-out "
                    f"images, where guessing gives {chance:.0%}. The labels may be shuffled, or from the wrong column, "
                    "or stand for something that does not show at this size; or there are too few images. Guidance "
                    "will not control them."
                )
                yield member, warning

    def _naming(self, weak: list[int], are_all_weak: bool) -> str:
        """With many classes none has enough images of its own to be named, but all together do."""
        return str([self.classes.names[i] for i in weak[:LISTED]]) if weak else "these classes" * are_all_weak

    def _confused(self, open_to_doubt: Tensor) -> Iterator[str]:
        """Guidance is no better than its eye, and what it draws of such a class may fool only itself."""
        real = self.tuning.real
        right = _told(real, self.classes)

        def is_weak(rows: Tensor) -> bool:
            count = int((rows := rows & open_to_doubt[real.labels]).sum())
            return count >= MIN_TOLD and float(right[rows].double().mean()) < 0.5 - 0.5 / math.sqrt(count)

        weak = [label for label in real.labels.unique().tolist() if is_weak(real.labels == label)]
        if names := self._naming(weak, is_weak(real.labels >= 0)):
            advice = " Gaussians tell little in photographs: try GeGM." if self.is_linear else ""
            yield (
                f"Under half of the held-out images of {names} are recognized, so they may often come out wrong, "
                "whatever the confidence says. The likely cause is a base that was not trained for long enough, or "
                f"classes that look alike at this size.{advice}"
            )

    def _undrawn(self, open_to_doubt: Tensor) -> Iterator[str]:
        drawn, real, temperature = self.tuning.drawn, self.tuning.real, self.tuning.settings["check_temperature"]
        if drawn is None:
            return
        usual, reached = _by_class(real, real.confidence(temperature)), drawn.confidence(temperature)
        typical = statistics.mean(usual.values())

        def is_weak(rows: Tensor, expected: float) -> bool:
            rows = rows & open_to_doubt[drawn.labels]
            return bool(rows.sum() >= MIN_TRIALS and reached[rows].mean() < expected / 2)

        weak = [i for i in drawn.labels.unique().tolist() if is_weak(drawn.labels == i, usual.get(i, typical))]
        if names := self._naming(weak, is_weak(drawn.labels >= 0, typical)):
            yield (
                f"Guidance seldom draws {names}. The likely cause is that these images are unlike the base's: check "
                "that it was trained on such images, at the same crop and pixel range, and for long enough."
            )

    def warnings(self) -> list[str]:
        """Classes that are told no better than chance need no other warning."""
        open_to_doubt, found = torch.ones(len(self.classes.names), dtype=torch.bool), []
        if self.is_held_out:
            for member, warning in self._untold():
                open_to_doubt &= ~member
                found.append(warning)
            found += self._confused(open_to_doubt)
        return [*found, *self._undrawn(open_to_doubt)]

"""A call of the public API, which can be made and written out as Python, and its seeds."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from PIL import Image

from ..sampling.generation import derive_seed
from .choices import Label


class Seed(NamedTuple):
    """The image at `place` among those of the command line's `--seed`, which is `run`. It is written `42:3`."""

    run: int
    place: int = 0

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """No text gives a random one."""
        if not (text := (text or "").strip()):
            return cls(secrets.randbelow(1_000_000))
        if not (found := re.fullmatch(r"([0-9]{1,20})(?::([0-9]{1,9}))?", text)):
            raise ValueError(
                f"The seed is {text[:40]!r}. Give a whole number such as 42, an image's seed such as 42:3, or nothing."
            )
        return cls(int(found[1]), int(found[2] or 0))

    def __str__(self) -> str:
        return f"{self.run}:{self.place}" if self.place else str(self.run)

    def onwards(self, count: int) -> list[Seed]:
        return [Seed(self.run, self.place + offset) for offset in range(count)]


class Drawn(NamedTuple):
    image: Image.Image
    label: Label
    eta: float
    seed: Seed
    confidence: float | None


@dataclass(frozen=True)
class Call:
    """An image for each label and its seed, at each of `etas`. With an `image` among `pictures`, it is an edit."""

    labels: Sequence[Label]
    seeds: Sequence[Seed]
    etas: Sequence[float]
    options: Mapping[str, Any] = field(default_factory=dict)
    pictures: Mapping[str, Image.Image] = field(default_factory=dict)  # In the code, each is a file of its name.

    @property
    def _numbers(self) -> list[int]:
        return [derive_seed(*seed) for seed in self.seeds]

    def run(self, pipeline: Any) -> list[Drawn]:
        """The images of each eta are adjacent."""
        function, drawn = pipeline.edit if self.pictures else pipeline, []
        for eta in self.etas:
            generators = [torch.Generator().manual_seed(number) for number in self._numbers]
            output = function(class_label=self.labels, eta=eta, generator=generators, **self.pictures, **self.options)
            sure = [None] * len(self.labels) if output.confidence is None else output.confidence.tolist()
            rows = zip(output.images, self.labels, self.seeds, sure, strict=True)
            drawn += [Drawn(image, label, eta, seed, confidence) for image, label, seed, confidence in rows]
        return drawn

    def code(self) -> str:
        """Python that takes a `pipe`, and leaves what `run` draws in `images`."""
        is_sweep = len(self.etas) > 1
        keywords = {name: f"{name}.png" for name in self.pictures} | dict(self.options)
        arguments = ["class_label=labels", f"eta={'eta' if is_sweep else self.etas[0]}", "generator=generators"]
        arguments += [f"{name}={value!r}" for name, value in keywords.items()]
        call = f"{'pipe.edit' if self.pictures else 'pipe'}({', '.join(arguments)}).images"
        generators = "generators = [torch.Generator().manual_seed(seed) for seed in seeds]"
        lines = [f"labels = {list(self.labels)!r}", f"seeds = {self._numbers}"]
        if is_sweep:
            lines += ["images = []", f"for eta in {list(self.etas)}:", f"    {generators}", f"    images += {call}"]
        else:
            lines += [generators, f"images = {call}"]
        if self.pictures:
            lines.append(f"# Click a picture on the page to save {' and '.join(f'{n}.png' for n in self.pictures)}.")
        return "\n".join(lines)

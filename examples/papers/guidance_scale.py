"""Geometric guidance, sections 5.2 and 5.3 and appendix D: what eta does to equation 10, with the exact score."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.integrate import solve_ivp
from study import Study, mean
from torch import Tensor
from two_classes import BLURRED, SEPARATE, planes, two_classes

from diffusers_geoguide import (
    ClassifierFreeGuidancePipeline,
    ExactMixture,
    LinearGuidancePipeline,
    UniversalGuidancePipeline,
    distance_to_subspace,
    wasserstein,
)

SIZE, T, DELTA = 16, 3.0, 0.01
PLANE = planes(SIZE)[0]
CASES = {"blurred": (90, BLURRED), "separate": (90, SEPARATE), "separate, oblique": (45, SEPARATE)}


def _off_plane(state: Tensor) -> Tensor:
    """`|P X|^2 / 2`, whose gradient is equation 10's `P X`."""
    return state[:, 2:].square().sum(1) / 2


def _euler(
    study: Study, mixture: ExactMixture, noise: Tensor, eta: float, steps: int, loss: Callable[[Tensor], Tensor]
) -> Tensor:
    """The paper's own scheme, with the drift `-eta grad loss`."""
    pipeline = study.ready(UniversalGuidancePipeline(mixture, mixture.make_scheduler(solver="euler", T=T, delta=DELTA)))
    pipeline.loss = lambda state, ids: loss(state)
    call = {"num_inference_steps": steps, "latents": noise, "output_type": "pt"}
    return pipeline([0] * len(noise), eta, method="appendix_d3", **call).images.cpu()


def _sweep(study: Study) -> tuple[Tensor, tuple[int, ...], int]:
    """The starts, the values of eta, and enough steps for Euler's method to be stable at all of them."""
    noise = torch.randn(study.size(400, 2000), SIZE, generator=study.generator(0))
    return noise, study.size((0, 1, 4, 16, 64), (0, 1, 2, 4, 16, 64, 256)), study.size(250, 1000)


def distance(study: Study) -> None:
    (noise, etas, steps), centre, columns = _sweep(study), torch.ones(SIZE) / 2, {}

    def bowl(state: Tensor) -> Tensor:
        return (state - centre.to(state)).square().sum(1) / 2

    for name, (degrees, shape) in CASES.items():
        mixture = two_classes(SIZE, degrees, **shape)
        ends = (_euler(study, mixture, noise, eta, steps, _off_plane) for eta in etas)
        columns[name] = [mean(distance_to_subspace(end, PLANE)) for end in ends]
    columns["universal"] = [
        mean(bowl(_euler(study, two_classes(SIZE, **BLURRED), noise, eta, steps, bowl))) for eta in etas
    ]
    slopes = [math.log(values[-1].value / values[-2].value, etas[-1] / etas[-2]) for values in columns.values()]
    study.table(
        f"Theorem 10: the mean distance of {len(noise)} samples from the class's plane, after {steps} Euler steps. "
        "The last column is Theorem D.1's `E f - min f`, for a quadratic `f` on the blurred classes.",
        ["eta", *columns],
        [*zip(etas, *columns.values(), strict=True), ("last slope, in logarithms", *slopes)],
    )
    linear, universal = study.panels(2)
    for name, values in columns.items():
        (universal if name == "universal" else linear).loglog(etas[1:], [v.value for v in values[1:]], "o-", label=name)
    for axes, title in (linear, "distance from the plane"), (universal, "E f - min f"):
        axes.loglog(etas[1:], 1 / np.array(etas[1:]), "k--", label="1 / eta")
        axes.set(xlabel="eta", title=title)


def target(study: Study) -> None:
    (noise, etas, steps), columns, axes = _sweep(study), [], study.panels(1)
    for name, (degrees, shape) in CASES.items():
        mixture, plain = two_classes(SIZE, degrees, **shape), two_classes(SIZE, degrees, **shape | {"mollification": 0})
        wanted = [plain.sample(len(noise), 0, study.generator(seed)) for seed in (1, 2, 3, 4)]
        ends = [_euler(study, mixture, noise, eta, steps, _off_plane) for eta in etas]
        exact = ClassifierFreeGuidancePipeline(mixture.conditional(), mixture.make_scheduler(), {0: "0", 1: "1"})
        call = {"num_inference_steps": 100, "latents": noise, "output_type": "pt"}
        ends += [study.ready(exact).configure(strength=1.0)([0] * len(noise), **call).images, wanted.pop()]
        # Each third of the samples meets a target set of its own, which gives the interval.
        columns.append([mean(wasserstein(end[i::3], real[i::3]) for i, real in enumerate(wanted)) for end in ends])
        (line,) = axes.plot(etas, [value.value for value in columns[-1][:-2]], "o-", label=name)
        axes.axhline(columns[-1][-2].value, color=line.get_color(), linestyle=":")
    axes.set(xlabel="eta", ylabel="W1 to the class", title="dotted: the exact conditional score", ylim=(0, None))
    axes.set_xscale("symlog", linthresh=1)
    axes.set_xlim(0, None)
    study.table(
        f"Theorem 11: W1 to the class before mollification, between sets of {len(noise) // 3} samples. Only the "
        "blurred classes meet Assumption III, and their floor is mostly the theorem's term in sigma.",
        ["eta", *CASES],
        zip([*etas, "the exact conditional score", "the class itself"], *columns, strict=True),
    )


def _solution(mixture: ExactMixture, noise: Tensor, eta: float) -> Tensor:
    """The guided ODE by SciPy's adaptive solver, which shares only the score with the pipelines."""

    def drift(time: float, values: NDArray) -> NDArray:
        state = torch.from_numpy(values).view_as(noise)
        normal = state - state @ PLANE.double() @ PLANE.double().T
        return (state + mixture.score(state.to(mixture.device), T - time).cpu() - eta * normal).flatten().numpy()

    ends = solve_ivp(drift, (0, T - DELTA), noise.flatten().double().numpy(), t_eval=[T - DELTA], rtol=1e-6, atol=1e-8)
    return torch.from_numpy(ends.y).view_as(noise)


def euler(study: Study) -> None:
    noise, mixture = torch.randn(200, SIZE, generator=study.generator(0)), two_classes(SIZE, **BLURRED)
    counts, rows = study.size((10, 30, 100, 300), (10, 30, 100, 300, 1000)), []
    lengths, panels = [(T - DELTA) / steps for steps in counts], study.panels(2)
    scheduler = mixture.make_scheduler(spacing="uniform", T=T, delta=DELTA)
    ours = study.ready(LinearGuidancePipeline(mixture, scheduler, mixture.make_subspaces()))
    ours.configure(subspace_rank=2, method="equation_10")
    for eta in 4, 16, 64, 256:
        exact, errors = _solution(mixture, noise, eta), np.full((2, len(counts)), np.inf)
        for index, steps in enumerate(counts):
            with suppress(FloatingPointError):
                errors[0, index] = wasserstein(_euler(study, mixture, noise, eta, steps, _off_plane), exact)
            call = {"num_inference_steps": steps, "latents": noise, "output_type": "pt"}
            errors[1, index] = wasserstein(ours([0] * len(noise), eta, **call).images, exact)
        for axes, name, values in zip(panels, ("Euler", "ours"), errors, strict=True):
            rows.append((name, eta, *values.tolist()))
            axes.loglog(lengths, values.clip(max=1e3), "o-", label=f"eta {eta}")
            axes.set(title=name, xlabel="step h", ylabel="W1 to the solution", ylim=(1e-4, 1e2))
    study.table(
        f"Theorem D.6 on the blurred classes: W1 between {len(noise)} samples and the ODE's solution from the same "
        "starts. The theorem needs `h (eta - 1) < 1`. Ours integrates the guidance exactly over each step.",
        ["solver", "eta", *(f"h = {length:.3f}" for length in lengths)],
        sorted(rows),
    )

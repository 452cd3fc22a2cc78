"""Search for one contender's settings, on seeds that the race does not use, and print them.

    python examples/benchmarks/race/tune.py my-folder --contender steering --fit_seconds 60 --output_dir out/race

A rival's are also kept in the output folder, for the race.
Ours are factors on the package's own, by the number of steps.
"""

import json
from functools import partial
from typing import Any

import numpy as np
import torch
from contenders import BUDGETS, RIVALS, Contenders, parser, tuned_path
from rivals import SHARED
from search import Values, search

from diffusers_geoguide import Evaluator
from diffusers_geoguide.evaluation.metrics import KernelDistance
from diffusers_geoguide.guidance.pacing import USUAL


def first_tries(rival: str, ours: Any) -> tuple[list[Any], list[Values]]:
    """The variants and the first settings, of which the best pair is searched from. They suit the data as ours do."""
    settings, taps = ours.settings, ours.manifold_net.config.taps
    shared = {name: getattr(settings, name) for name in SHARED}
    if rival == "classifier":
        return ["cnn"], [shared | {"strength": strength} for strength in (3, 10, 30, 100)]
    shared |= {"low": 2 * settings.guided_sigma_min, "high": 1.3 * settings.guided_sigma_max}
    if rival == "fine-tuning":
        return [0.02, 0.1], [shared | {"strength": strength} for strength in (1.3, 2, 4)]
    amplified = [shared | {"strength": s, "amplification": a} for s, a in ((0.25, 3), (0.7, 2))]
    return [*taps[:2], taps[-1]], [*amplified, *(shared | {"strength": strength} for strength in (0.4, 1.2))]


def loss(evaluator: Evaluator, pipeline: Any, count: int, **call: Any) -> float:
    """The logarithm of the product of the judge's doubt, KID and class KID."""
    ids, scorer, seed = np.arange(count) % len(pipeline.class_names), evaluator.scorer, evaluator.options.seed
    size = None if pipeline.device.type == "cpu" else count
    pipeline.set_progress_bar_config(disable=True)
    output = pipeline(ids, generator=torch.Generator().manual_seed(seed), output_type="pt", max_batch_size=size, **call)
    features = evaluator.extract(output.images)
    doubt, scaled = (
        1 - scorer.judge.predict_proba(features)[np.arange(count), ids].mean(),
        scorer.scaler.transform(features),
    )
    within = np.mean([KernelDistance(scorer.real[scorer.labels == i])(scaled[ids == i]) for i in np.unique(ids)])
    figures = doubt, max(KernelDistance(scorer.real[::2])(scaled), 0) + 0.02, max(within, 0.01)
    print("doubt {:.3f}, KID + 0.02 {:.3f}, class KID {:.3f}".format(*figures), flush=True)
    return float(np.log(figures).sum())


def main() -> None:
    arguments = parser(__doc__, seed=5)
    arguments.add_argument("--contender", choices=("ours", *RIVALS), required=True)
    arguments.add_argument("--num_inference_steps", type=int, default=5, help="of ours")
    arguments.add_argument("--num_samples", type=int, default=400, help="for each try")
    arguments.add_argument("--seconds", type=float, default=100, help="for each search")
    args = arguments.parse_args()
    contenders = Contenders(args, progress=False)
    score = partial(loss, contenders.evaluator, count=args.num_samples)
    result: dict[Any, Any]
    if args.contender == "ours":
        steps, ours = args.num_inference_steps, contenders.ours

        def with_factors(factors: Values) -> float:
            return score(ours.configure(calibration={str(steps): factors}), num_inference_steps=steps, min_confidence=0)

        result = search(with_factors, dict.fromkeys(USUAL, 1.0), args.seconds, width=0.2)
    else:
        variants, starts = first_tries(args.contender, contenders.ours)
        makers = {variant: contenders.prepare(args.contender, variant) for variant in variants}
        pairs = [(variant, start) for variant in variants for start in starts]
        variant, values = min(pairs, key=lambda pair: score(makers[pair[0]](pair[1], BUDGETS[0])))
        result = {"variant": variant}
        for calls in BUDGETS:

            def with_values(values: Values, calls: int = calls) -> float:
                return score(makers[variant](values, calls))

            if calls != BUDGETS[0]:
                values = min([values, *starts], key=with_values)
            result[calls] = values = search(with_values, values, args.seconds)
        tuned_path(args.output_dir, args.contender).write_text(json.dumps(result), encoding="utf-8")
    print(json.dumps(result))


if __name__ == "__main__":
    main()

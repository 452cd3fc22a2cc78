"""Race GeGM against its alternatives: one base, one judge, the same seeds, one run.

    python examples/benchmarks/race/race.py my-folder --fit_seconds 60 --output_dir out/race

Run `tune.py` for each rival first, with the same folder.
Writes `results.md`, `results.json`, a grid for each row, and `against_cost.png`.
"""

import json
from collections.abc import Iterator
from typing import Any

from contenders import BUDGETS, RIVALS, Contenders, parser, tuned_path

from diffusers_geoguide.evaluation.plots import plot_against_cost


def rows(contenders: Contenders) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    for steps in (3, 5, contenders.ours.settings.num_inference_steps):
        yield f"GeGM, {steps} steps", contenders.ours, {"num_inference_steps": steps}
    for rival in RIVALS:
        tuned = json.loads(tuned_path(contenders.args.output_dir, rival).read_text(encoding="utf-8"))
        make = contenders.prepare(rival, tuned["variant"])
        for calls in contenders.args.calls:
            nearest = min(BUDGETS, key=lambda budget: abs(budget - calls))
            yield f"{rival}, {calls} calls", make(tuned[str(nearest)], calls), {}


def main() -> None:
    arguments = parser(__doc__, seed=2108)
    arguments.add_argument("--num_samples", type=int, default=1000)
    arguments.add_argument("--calls", type=int, nargs="+", default=[7, 14, 28], help="each rival's budgets")
    arguments.add_argument("--batch_size", type=int)
    args = arguments.parse_args()
    if missing := [rival for rival in RIVALS if not tuned_path(args.output_dir, rival).exists()]:
        arguments.error(f"{missing} are not tuned yet. Run tune.py for each, with this --output_dir.")
    contenders, runs = Contenders(args, num_samples=args.num_samples, batch_size=args.batch_size), []
    for name, pipeline, call in rows(contenders):
        runs.append(contenders.evaluator.run(pipeline, name=name, **call))
        contenders.evaluator.report(runs).save(contenders.folder)
    plot_against_cost(runs, contenders.folder / "against_cost.png")
    print(contenders.evaluator.report(runs).table())


if __name__ == "__main__":
    main()

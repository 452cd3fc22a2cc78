"""Train classifiers on generated rows of scikit-learn's wine table, and test them on rows that nothing else saw.

Each fold trains a base and fits GeGM, with default options, on its training rows alone.

    python examples/benchmarks/wine.py
    python examples/benchmarks/wine.py --evaluate
"""

import argparse
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import cdist
from scipy.stats import bootstrap
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from diffusers_geoguide import evaluate, fit_gegm, train_base

CLASSIFIERS = {
    "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    "support vector machine": make_pipeline(StandardScaler(), SVC()),
    "random forest": RandomForestClassifier(random_state=0),
}
DRAWS = 5


def nearest(rows: pd.DataFrame, train: pd.DataFrame) -> float:
    """The median distance from one of `rows` to its nearest training row, in the columns' standard deviations."""
    return float(np.median(cdist(rows, train[rows.columns], "seuclidean", V=train[rows.columns].var()).min(1)))


def answers(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> Iterator[pd.DataFrame]:
    """Whether each test row is classed right. Each generated set has as many rows of each class as the real one."""
    pipeline = fit_gegm(train_base(train, seed=seed, progress=False), train, seed=seed, progress=False)
    pipeline.set_progress_bar_config(disable=True)
    labels, generator = train["target"], torch.Generator().manual_seed(seed)
    for _ in range(DRAWS):
        drawn = pipeline([*map(str, labels)], generator=generator, return_dict=False)[0]
        novelty = nearest(drawn, train) / nearest(test[drawn.columns], train)
        for name, classifier in CLASSIFIERS.items():
            sets = {"real": train[drawn.columns], "generated": drawn}
            right = {
                kind: classifier.fit(rows, labels).predict(test[drawn.columns]) == test["target"]
                for kind, rows in sets.items()
            }
            yield pd.DataFrame(right).assign(classifier=name, novelty=novelty)


def with_interval(values: pd.Series) -> str:
    """In points, with a 95% interval from resampling the test rows."""
    points = 100 * values.to_numpy()
    low, high = bootstrap((points,), np.mean, method="percentile", rng=0).confidence_interval
    return f"{points.mean():.1f} ({low:.1f} to {high:.1f})"


def compare(table: pd.DataFrame, seed: int, folds: int, repeats: int) -> None:
    splits = RepeatedStratifiedKFold(n_splits=folds, n_repeats=repeats, random_state=seed).split(table, table["target"])
    parts = [
        part
        for fold, (train, test) in enumerate(splits)
        for part in answers(table.iloc[train], table.iloc[test], seed + fold)
    ]
    results = pd.concat(parts)
    print(f"Each of the {len(table)} rows is tested in {repeats} of {folds * repeats} folds, of {DRAWS} sets each.")
    print(f"Generated rows lie {results['novelty'].mean():.2f} times as far from the training rows as test rows do.")
    print("| classifier | trained on real rows | on generated rows | difference |\n| --- | --- | --- | --- |")
    for name, group in results.groupby("classifier", sort=False):
        rows = group[["real", "generated"]].groupby(level=0).mean()
        figures = rows["real"], rows["generated"], rows["generated"] - rows["real"]
        print(f"| {name} | {' | '.join(map(with_interval, figures))} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=3101)
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=2, help="how many times to shuffle and split the rows")
    parser.add_argument("--evaluate", action="store_true", help="instead, fit on all the rows and evaluate on them")
    args, wine = parser.parse_args(), load_wine(as_frame=True).frame
    if args.evaluate:
        evaluate(fit_gegm(train_base(wine), wine), wine, num_samples=1500, seed=args.seed)
    else:
        compare(wine, args.seed, args.folds, args.repeats)

"""Concepts, numbers, and combinations that the labels never show."""

import re

import numpy as np
import pytest
import torch
from datasets import Dataset
from toys import NAMES, TEMPLATES, bars, images, judge, pictures, seeded

from diffusers_geoguide import add_classes, evaluate, fit_gegm, fit_linear, load_pipeline
from diffusers_geoguide.cli import main

QUICK = {"num_draws": 1500, "max_train_steps": 300, "progress": False}
LABELS = torch.arange(600) % 3
SAMPLES = bars(LABELS, seeded(3))


def place(pixels):
    """The centre of mass of images in [0, 1], along the diagonal."""
    weights = pixels[:, 0].square()
    return (weights * (torch.arange(8)[:, None] + torch.arange(8))).sum((1, 2)) / weights.sum((1, 2))


PLACES = place((SAMPLES + 1) / 2).double().numpy()


def table(rows=slice(None), **columns):
    columns = {name: np.asarray(values)[rows].tolist() for name, values in columns.items()}
    return Dataset.from_dict({"image": pictures(SAMPLES[rows])} | columns)


def quiet(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@pytest.fixture(scope="module")
def rows_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for index, picture in enumerate(pictures(SAMPLES[LABELS == 0][:20])):
        picture.save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def measured(base):
    data = table(shape=[NAMES[label] for label in LABELS], place=PLACES)
    return quiet(fit_gegm(base, data, label_column=["place", "shape"], **QUICK))


def test_a_concept_is_drawn_avoided_and_saved(base, dataset, rows_folder, tmp_path):
    with pytest.raises(ValueError, match="--concept"):
        fit_gegm(base, rows_folder, **QUICK)
    pipeline = quiet(fit_gegm(base, rows_folder, concept="row", output_dir=tmp_path / "fit", **QUICK))
    drawn = images(pipeline, ["row"] * 60)
    assert pipeline.class_names == ["row"] and (judge(drawn) == 0).float().mean() > 0.9
    others = judge(images(pipeline, None, negative_label="row", num_images_per_label=60)).bincount(minlength=3)
    assert others[0] <= 3 and others[1:].min() >= 10
    assert torch.equal(images(quiet(load_pipeline(tmp_path / "fit")), ["row"] * 60), drawn)
    report = evaluate(pipeline, dataset, lambda x: x.flatten(1), num_samples=20, compare_unguided=False, progress=False)
    assert report.runs[0].labels == ["row"] * 20 and report.runs[0].scores.accuracy.value > 0.7


def test_a_concept_is_added_to_a_fit_and_used_as_a_negative_label(base, rows_folder):
    old = fit_linear(base, table(LABELS > 0, label=[NAMES[label] for label in LABELS]), progress=False)
    grown = quiet(add_classes(old, rows_folder, concept="row", progress=False))
    assert grown.class_names == ["column", "square", "row"]
    assert (judge(images(grown, ["row"] * 40)) == 0).float().mean() > 0.9
    assert (judge(images(grown, ["square"] * 40, negative_label="row")) == 2).float().mean() > 0.9


@pytest.mark.parametrize(
    "options, message",
    [({}, "are labelled"), ({"num_background": 0}, "own samples"), ({"concept": " "}, "must be a name")],
)
def test_what_cannot_be_a_concept_is_refused(base, dataset, options, message):
    with pytest.raises(ValueError, match=message):
        fit_gegm(base, dataset, **{"concept": "row"} | options)


def test_a_number_is_drawn_at_its_value_alone_or_with_a_class(measured):
    assert measured.class_names == [f"shape={name}" for name in sorted(NAMES)]
    assert measured.classes.ranges == {"place": (PLACES.min(), PLACES.max())}
    asked = torch.tensor([5.0, 7.0, 9.0]).repeat(15)
    alone = images(measured, [{"place": value} for value in asked])
    both = images(measured, [{"place": value, "shape": "column"} for value in asked])
    for drawn in alone, both:
        assert (place(drawn) - asked).abs().mean() < 0.25 * PLACES.std()
    assert judge(alone).bincount().min() >= 5 and (judge(both) == 1).float().mean() > 0.9
    assert (judge(images(measured, [{"shape": "square"}] * 20)) == 2).float().mean() > 0.9


def test_the_confidence_tells_whether_a_value_was_reached(measured):
    output = measured([{"place": 5.0}] * 60, 0.0, generator=seeded(), output_type="pt")
    off = (place(output.images) - 5).abs().numpy() / PLACES.std()
    assert output.confidence[off < 0.15].mean() > 0.7 and output.confidence[off > 1].mean() < 0.1


def test_a_number_is_saved_and_asked_for_by_the_command(measured, tmp_path):
    measured.save_pretrained(tmp_path / "fit")
    again = quiet(load_pipeline(tmp_path / "fit"))
    assert torch.equal(images(again, "place=6.5"), images(measured, {"place": 6.5}))
    flags = ["--pretrained_model_name_or_path", tmp_path / "fit", "--output_dir", tmp_path / "out"]
    main(
        [*map(str, ["sample", *flags, "--class_label", "shape=row", "place=5", "place=9", "--num_images_per_label", 1])]
    )
    assert len(list((tmp_path / "out" / "images").iterdir())) == 2


@pytest.mark.parametrize("value", [100, -1, float("nan"), "tall", True])
def test_a_value_outside_the_range_is_refused_with_the_range(measured, value):
    with pytest.raises(ValueError, match=re.escape(f"{PLACES.min():.12g} to {PLACES.max():.12g}")):
        measured({"place": value})


def test_the_units_of_a_number_change_no_image(base):
    brief = {"num_draws": 300, "max_train_steps": 100, "num_background": 0, "progress": False, "label_column": "x"}
    plain, scaled = (quiet(fit_gegm(base, table(x=x), **brief)) for x in (PLACES, 1000 * PLACES + 5))
    drawn = images(plain, [{"x": value} for value in [5, 7, 9] * 10])
    assert torch.equal(drawn, images(scaled, [{"x": 1000 * value + 5} for value in [5, 7, 9] * 10]))
    assert (place(drawn).view(10, 3).mean(0).diff() > 1).all()


def tinted(labels, is_dim, seed):
    """Bars at one of two ends of the brightness that the base draws."""
    shapes = TEMPLATES[labels, torch.randint(5, labels.shape, generator=seeded(seed))]
    light = torch.where(is_dim, 0.7, 0.92) + 0.08 * torch.rand(len(labels), generator=seeded(seed + 1))
    return (shapes + 1) * light[:, None, None, None] - 1


def test_a_combination_that_the_labels_never_show_is_drawn(base):
    is_dim = (torch.arange(600) % 2 == 0) & (LABELS != 2)
    columns = {"shape": [NAMES[label] for label in LABELS], "light": np.where(is_dim, "dim", "bright").tolist()}
    data = Dataset.from_dict({"image": pictures(tinted(LABELS, is_dim, 0))} | columns)
    pipeline = quiet(fit_gegm(base, data, label_column=list(columns), **QUICK))
    drawn = images(pipeline, [{"shape": "square", "light": "dim"}] * 60)
    assert ((judge(drawn) == 2) & (drawn.flatten(1).topk(16).values.mean(1) < 0.85)).float().mean() > 0.9


def test_the_confidence_is_low_for_a_combination_that_the_base_cannot_draw(base):
    names = np.array(NAMES)[LABELS]
    data = table(shape=names, spans=np.where(LABELS == 2, "no", "yes"))
    pipeline = quiet(fit_gegm(base, data, label_column=["shape", "spans"], **QUICK))
    possible, impossible = (pipeline([{"shape": "row", "spans": v}] * 30, generator=seeded()) for v in ("yes", "no"))
    assert possible.confidence.mean() > 0.9 and impossible.confidence.mean() < 0.4


def test_evaluate_reports_the_error_of_a_number(measured):
    options = {"label_column": "place", "eta": [0, 1], "num_samples": 42, "progress": False}
    exact, judged = (
        evaluate(measured, table(place=PLACES), lambda x: x.flatten(1), measure, **options) for measure in (place, None)
    )
    for report in exact, judged:
        unguided, guided = (run.scores.value_error.value for run in report.runs)
        assert guided < 0.3 < 0.8 < unguided and "error in standard deviations" in report.table()
    assert exact.judge_error is None and judged.judge_error.value < 0.1

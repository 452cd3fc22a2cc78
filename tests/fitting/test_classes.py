"""Several attributes for each image, and classes that are added later."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from toys import NAMES, TEMPLATES, accuracy, bars_dataset, pictures, seeded

from diffusers_geoguide import add_classes, evaluate, fit_classifier, fit_gegm, fit_linear, load_pipeline, train_base
from diffusers_geoguide.cli import main
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.options import DataOptions

FITS = {
    fit_linear: {},
    fit_gegm: {"num_draws": 1500, "max_train_steps": 300},
    fit_classifier: {"max_train_steps": 200},
}
EVERY = [{"shape": name, "place": place} for name in NAMES for place in range(5)]


def template_of(images):
    """Five times the shape, plus the place."""
    return torch.cdist(images.flatten(1) * 2 - 1, TEMPLATES.flatten(0, 1).flatten(1)).argmin(1)


def placed_bars(templates):
    """Every third image lacks its place."""
    brightness = 0.7 + 0.3 * torch.rand(len(templates), 1, 1, 1, generator=seeded())
    images = pictures((TEMPLATES.flatten(0, 1)[templates] + 1) * brightness - 1)
    places = [None if index % 3 == 1 else template % 5 for index, template in enumerate(templates)]
    return Dataset.from_dict({"image": images, "shape": [NAMES[t // 5] for t in templates], "place": places})


def draw(pipeline, labels, repeats, eta=1.0, **options):
    call = {"num_images_per_label": repeats, "generator": seeded(), "output_type": "pt"}
    return template_of(pipeline(labels, eta, **call, **options).images)


@pytest.fixture(scope="module")
def placed():
    return placed_bars(sorted(list(range(15)) * 30))


@pytest.fixture(scope="module")
def two_attributes(base, placed):
    return fit_gegm(base, placed, label_column=["shape", "place"], **FITS[fit_gegm])


@pytest.mark.parametrize("fit", FITS)
def test_two_attributes_are_asked_for_together(base, placed, fit, tmp_path):
    fit(base, placed, label_column=["shape", "place"], output_dir=tmp_path, **FITS[fit])
    pipeline = load_pipeline(tmp_path)
    assert pipeline.class_names[2:4] == ["shape=square", "place=0"]
    assert pipeline.subspaces.config.class_counts == [150] * 3 + [60] * 5 + [20] * 15
    assert (draw(pipeline, EVERY, 6) == torch.arange(15).repeat_interleave(6)).float().mean() > 0.85


def test_an_attribute_that_is_not_asked_for_stays_free(two_attributes):
    columns, places = draw(two_attributes, {"shape": "column"}, 60), draw(two_attributes, "place=4", 60)
    assert (columns // 5 == 1).float().mean() > 0.9 and len((columns % 5).unique()) > 3
    assert (places % 5 == 4).float().mean() > 0.9 and len((places // 5).unique()) > 1
    blend = draw(two_attributes, {"shape": "row", "place": {0: 1, 4: 1}}, 60).bincount(minlength=15)
    assert min(blend[0], blend[4]) > 10 and blend[[0, 4]].sum() > 45


def test_attributes_add_up_when_no_image_has_both(base, placed):
    rows = placed.to_dict()
    apart = placed.remove_columns("shape").add_column(
        "shape", [shape if place is None else None for shape, place in zip(rows["shape"], rows["place"], strict=True)]
    )
    pipeline = fit_gegm(base, apart, label_column=["shape", "place"], **FITS[fit_gegm])
    assert len(pipeline.class_names) == 8
    assert (draw(pipeline, EVERY, 6) == torch.arange(15).repeat_interleave(6)).float().mean() > 0.6


def test_an_image_is_held_out_with_all_its_labels(placed):
    options = DataOptions(label_column=["shape", "place"])
    training, held = load_labelled_images(placed, (1, 8, 8), options, max_images=999, seed=0).hold_out(seeded())
    assert not torch.isin(held.rows, training.rows).any() and 20 < len(held.rows.unique()) <= 50


def test_mistakes_with_attributes_are_named(two_attributes):
    for label in {"colour": "red"}, {"shape": "ring"}, "row":
        with pytest.raises(ValueError, match="'shape=row'"):
            two_attributes(label)
    with pytest.raises(ValueError, match="avoid a value of 'place'"):
        two_attributes("shape=row", negative_label="place=0")


def test_attributes_on_the_command_line_and_in_an_evaluation(base_folder, placed, tmp_path):
    placed.save_to_disk(tmp_path / "data")
    model, columns = "--pretrained_model_name_or_path", ["--label_column", "shape", "--label_column", "place"]
    fit = "fit", "--guidance", "linear", model, base_folder, "--dataset_name", tmp_path / "data", *columns
    sample = "sample", model, tmp_path / "fit", "--class_label", "shape=row", "shape=square", "place=3"
    for command in (*fit, "--output_dir", tmp_path / "fit"), (*sample, "--output_dir", tmp_path):
        main([str(part) for part in command])
    images = torch.tensor(np.stack([Image.open(path) for path in sorted((tmp_path / "images").iterdir())])) / 255
    assert template_of(images).view(2, 16).mode().values.tolist() == [3, 13]

    options = {"extractor": lambda images: images.flatten(1), "num_samples": 30}
    (run,) = evaluate(tmp_path / "fit", placed, label_column="place", **options).runs
    assert list(run.scores.per_class) == [f"place={place}" for place in range(5)] and run.scores.accuracy.value > 0.7
    with pytest.raises(ValueError, match="attribute to judge"):
        evaluate(tmp_path / "fit", placed, **options)


@pytest.mark.parametrize("fit", FITS)
def test_a_class_is_added_without_the_old_images(base, fit, tmp_path):
    two = bars_dataset((100, 100, 0)).map(lambda row: {"name": NAMES[row["label"]]}).remove_columns("label")
    old = fit(base, two, label_column="name", num_background=300, output_dir=tmp_path / "old", **FITS[fit])
    (tmp_path / "photos" / "square").mkdir(parents=True)
    for index, row in enumerate(bars_dataset((0, 0, 60))):
        row["image"].save(tmp_path / "photos" / "square" / f"{index}.png")
    options = ["--num_replay", 50, "--max_train_steps", 100] * (fit is not fit_linear) + ["--num_draws", 600] * (
        fit is fit_gegm
    )
    sources = "--pretrained_model_name_or_path", tmp_path / "old", "--train_data_dir", tmp_path / "photos"
    main([str(part) for part in ("fit", "--add_classes", *sources, "--output_dir", tmp_path / "new", *options)])

    new = load_pipeline(tmp_path / "new")
    assert (
        type(new) is type(old)
        and new.class_names == [*old.class_names, "square"]
        and replace(new.settings, min_confidence=0) == replace(old.settings, min_confidence=0)
    )
    assert (draw(new, NAMES, 150).view(3, 150) // 5 == torch.arange(3)[:, None]).float().mean(1).min() > 0.9
    x = torch.randn(2, 1, 8, 8, generator=seeded())
    kept = (pipeline.subspaces.select(torch.arange(2), x.device).denoise(x, 0.5) for pipeline in (old, new))
    torch.testing.assert_close(*kept, atol=1e-4, rtol=0)
    if fit is fit_gegm:
        alone = {"guidance_interval": (0, 0.99 * new.configure(linear_weight=0.0).settings.sigma_max)}
        assert (draw(new, "square", 40, **alone) // 5 == 2).float().mean() > 0.7


def test_adding_to_linear_guidance_is_as_good_as_fitting_anew(base, dataset):
    old = fit_linear(base, dataset.select(range(400)), num_background=0)
    grown, whole = add_classes(old, dataset.select(range(400, 600))), fit_linear(base, dataset, num_background=0)
    assert grown.class_names == NAMES and accuracy(grown) > 0.9 and old.classes.available == NAMES[:2]
    torch.testing.assert_close(grown.subspaces.means, whole.subspaces.means, atol=1e-5, rtol=0)
    torch.testing.assert_close(grown.subspaces.spectrum(), whole.subspaces.spectrum(), atol=0.1, rtol=0.05)
    with pytest.raises(ValueError, match=r"has \['row', 'column'\] already"):
        add_classes(old, dataset)
    with pytest.raises(ValueError, match="no fitted classes"):
        add_classes(base, dataset)


def test_adding_to_linear_guidance_cannot_resume_into_another_models_folder(linear, dataset, tmp_path):
    train_base(dataset, model_width=8, max_train_steps=1, checkpointing_steps=1, output_dir=tmp_path)
    with pytest.raises(ValueError, match=r"`resume_from_checkpoint`.*has no net"):
        add_classes(linear, bars_dataset(names=list("abc")), output_dir=tmp_path, resume_from_checkpoint="latest")


def test_a_value_is_added_to_one_attribute(base):
    old = fit_linear(base, placed_bars(sorted(list(range(10)) * 30)), label_column=["shape", "place"], num_background=0)
    grown = add_classes(old, placed_bars(list(range(10, 15)) * 30), label_column="shape")
    assert (
        draw(grown, "shape=square", 20).div(5, rounding_mode="floor").mode().values == 2
        and grown.class_names[-1] == "shape=square"
    )

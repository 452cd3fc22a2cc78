"""Tables, vectors and bands come back with their own names, units, types and shapes."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.stats import ks_2samp, kurtosis, norm
from sklearn.datasets import load_wine
from toys import save_transformer, seeded

from diffusers_geoguide import Evaluator, add_classes, evaluate, fit_gegm, fit_linear, load_pipeline, train_base
from diffusers_geoguide.cli import main
from diffusers_geoguide.models.columns import Column

BRIEF = {"max_train_steps": 2, "model_width": 8, "train_batch_size": 4, "progress": False}
SHORT = {"max_train_steps": 400, "model_width": 64, "progress": False}
LONGER = {"max_train_steps": 1000, "progress": False}  # a third of the default for these rows
FIT = {"num_background": 10, "num_trials": 0, "progress": False}


def people(count=2000):
    random = np.random.default_rng(0)
    columns = {"age": random.uniform(20, 80, count), "rate": 3.7, "income": random.lognormal(10, 1, count)}
    return pd.DataFrame(columns | {"member": random.random(count) < 0.3})


def run(*arguments):
    main([*map(str, arguments)])


@pytest.fixture(scope="module")
def table():
    random, rows = np.random.default_rng(1), people()
    kind = np.where(random.random(len(rows)) < 0.5, "small", "large")
    rows["time"] = 1.7e9 + random.uniform(0, 100, len(rows))
    rows["children"] = (rows["age"] // 20 + random.integers(2, size=len(rows))).astype("int16")
    rows["size"] = (random.normal(size=len(rows)) + 10 * (kind == "large")).astype("float32")
    return rows.assign(kind=kind)


@pytest.fixture(scope="module")
def trained(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    train_base(table, label_column="kind", output_dir=folder, preview_steps=0, checkpointing_steps=0, **LONGER)
    return folder


@pytest.fixture(scope="module")
def drawn(trained):
    return load_pipeline(trained)(4000, generator=seeded()).images


def test_a_table_comes_back_with_its_names_and_types(table, trained, drawn):
    pd.testing.assert_series_equal(drawn.dtypes, table.dtypes.drop("kind"))
    values = load_pipeline(trained)(4000, generator=seeded(), output_type="np").images
    np.testing.assert_allclose(values, drawn.to_numpy(float), rtol=1e-6)
    assert set(values[:, 3]) == {0, 1} and set(values[:, 5]) == {1, 2, 3, 4}


@pytest.mark.parametrize("name", ["age", "income", "time", "size"])
def test_a_column_keeps_its_range_and_shape_with_no_pile_at_the_ends(table, drawn, name):
    low, high = table[name].quantile([0.005, 0.995])
    assert drawn[name].between(table[name].min(), table[name].max()).all()
    assert ks_2samp(drawn[name], table[name]).statistic < 0.06
    assert (~drawn[name].between(low, high)).mean() < 0.025 and drawn[name].value_counts().max() < 4


def test_constants_flags_gaps_and_relations_are_kept(table, drawn):
    assert (drawn["rate"] == 3.7).all() and abs(drawn["member"].mean() - table["member"].mean()) < 0.04
    assert drawn["size"].between(3.5, 6.5).mean() < 0.03
    assert abs(drawn["age"].corr(drawn["children"]) - table["age"].corr(table["children"])) < 0.07


@pytest.mark.parametrize("kind", ["zeros", "codes", "heavy", "rare"])
def test_normal_scores_map_to_a_columns_own_distribution(kind):
    random = np.random.default_rng(0)
    data = {
        "zeros": random.exponential(size=2000) * (random.random(2000) < 0.4),
        "codes": random.choice([1.5, 2.0, 10.0], 2000, p=[0.6, 0.01, 0.39]),
        "heavy": random.lognormal(0, 3, 2000),
        "rare": np.arange(2000) < 3,
    }[kind].astype(float)
    column = Column("", "float64").fitted(data)
    np.testing.assert_allclose(column.to_values(column.to_scores(data)), data, rtol=1e-6)
    values = column.to_values(norm.ppf(np.linspace(0.0005, 0.9995, 4000)))
    assert ks_2samp(values, data).statistic < 0.02
    assert kind in ("zeros", "heavy") or set(values) == set(data)


def test_a_plain_array_learns_a_bounded_column_and_keeps_float64():
    rows = people().to_numpy(float)
    rows = np.column_stack([rows, 1.7e9 + np.random.default_rng(1).uniform(0, 100, len(rows))])
    drawn = train_base(rows, **SHORT | {"model_width": 128})(4000, generator=seeded()).images
    assert isinstance(drawn, np.ndarray) and ((rows.min(0) <= drawn) & (drawn <= rows.max(0))).all()
    for column in 0, 4:  # A uniform has a kurtosis of -1.2, and a Gaussian that is folded into its range -0.8.
        assert kurtosis(drawn[:, column]) < -1.05 and ks_2samp(drawn[:, column], rows[:, column]).statistic < 0.05
        assert len(np.unique(drawn[:, column])) > 3900
    assert train_base(rows[:, :4], **BRIEF)(2).images.dtype == np.float32


def test_a_small_table_is_not_learned_by_heart():
    table = load_wine(as_frame=True).data
    train, test = table.drop(index=table.index[::3]), table[::3]
    drawn = train_base(train, progress=False)(300, generator=seeded()).images
    generated, real = (np.median(cdist(rows, train, "seuclidean", V=train.var()).min(1)) for rows in (drawn, test))
    assert 0.65 * real < generated < 1.3 * real


def test_the_commands_fit_sample_and_evaluate_a_table(table, trained, tmp_path):
    source, model = tmp_path / "rows.csv", tmp_path / "model"
    table[table.columns[::-1]][:300].to_csv(source, sep=";", decimal=",")
    fitting = "--dataset_name", source, "--max_train_steps", 100, "--num_draws", 2000
    run("fit", "--pretrained_model_name_or_path", trained, *fitting, "--output_dir", model)
    for _ in range(2):
        asked = "--class_label", "small", "large", "--num_images_per_label", 30
        run("sample", "--pretrained_model_name_or_path", model, *asked, "--output_dir", tmp_path)
    rows = pd.read_csv(tmp_path / "samples-2.csv")
    assert list(rows) == [*table.columns[:-1], "label"] and [dtype.kind for dtype in rows.dtypes[3:6]] == [*"bfi"]
    assert ((rows["size"] > 5) == (rows["label"] == "large")).mean() > 0.95 and rows["time"].std() > 20
    pipeline = load_pipeline(model)
    assert evaluate(pipeline, source, num_samples=40, compare_unguided=False).runs[0].scores.accuracy.value > 0.9
    evaluator = Evaluator(table[:100], pipeline.class_names, pipeline.image_shape)
    assert evaluator.accuracy(rows[rows.columns[::-1]], list(rows["label"])).value > 0.9
    with pytest.raises(ValueError, match="only pictures can be edited"):
        pipeline.edit(np.zeros((8, 8)), "small")


def test_classes_are_added_and_training_goes_on_from_a_table(table, trained):
    rows = table[:200].drop(columns="kind")
    old, young = rows[rows["age"] > 40], rows[rows["age"] < 30]
    first = fit_linear(trained, (old, old["size"].gt(5).rename("big")), **FIT)
    grown = add_classes(first, young.assign(label="young"), progress=False)
    assert grown(["young"] * 40, generator=seeded()).images["age"].median() < 32
    further = train_base(
        table[table.columns[::-1]], trained, class_conditional=True, label_column="kind", max_train_steps=2
    )
    assert list(further("small").images) == list(rows)


def scenes(bands, dtype, offset=1000, side=8):
    """Each band has a level of its own, and the last tells the two classes apart."""
    labels = np.arange(24) % 2
    images = offset + 10 * np.arange(bands) + np.random.default_rng(0).uniform(0, 4, (24, side, side, bands))
    images[..., -1] += 20 * labels[:, None, None]
    return images.astype(dtype), labels


@pytest.mark.parametrize(
    ("bands", "dtype", "offset"), [(2, "uint8", 9), (3, "uint16", 4000), (13, "int16", -500), (1, "float64", 1.7e9)]
)
def test_bands_come_back_in_their_own_units_and_type(bands, dtype, offset):
    images, _ = scenes(bands, dtype, offset)
    drawn = train_base(images, random_flip=True, **BRIEF)(6, generator=seeded(), num_inference_steps=3).images
    assert drawn.shape == (6, 8, 8, bands) and drawn.dtype == dtype and len(np.unique(drawn[..., -1])) > 4
    np.testing.assert_allclose(drawn.mean((0, 1, 2)), images.mean((0, 1, 2)), atol=6, rtol=0)
    assert (drawn >= images.min((0, 1, 2))).all() and (drawn <= images.max((0, 1, 2))).all()


@pytest.mark.parametrize(("bands", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_eight_bit_arrays_come_back_as_pictures(bands, mode):
    base = train_base(pair := scenes(bands, "uint8", 50), **BRIEF)
    picture = fit_linear(base, pair, **FIT)(1, num_inference_steps=2).images[0]
    assert isinstance(picture, Image.Image) and picture.mode == mode


def test_bands_are_found_first_or_last_and_are_resized():
    images, _ = scenes(5, "float32", side=16)
    first = np.moveaxis(images, -1, 1)
    for source in images, first, torch.from_numpy(first), torch.from_numpy(images):
        pipeline = train_base(source, resolution=8, **BRIEF)
        assert pipeline.image_shape == (5, 8, 8)
        np.testing.assert_allclose(pipeline.image_shape.bands.mean, images.mean((0, 1, 2)), atol=0.1)


def test_bands_are_saved_fitted_sampled_and_evaluated(tmp_path):
    images, labels = scenes(5, "uint16")
    source, base, model = tmp_path / "scenes.npz", tmp_path / "base", tmp_path / "model"
    np.savez(source, images=images, labels=labels)
    train_base(source, output_dir=base, preview_steps=0, checkpointing_steps=0, **BRIEF | {"max_train_steps": 30})
    fit_gegm(base, (images, labels), output_dir=model, max_train_steps=20, num_draws=100, **FIT)
    asked = "--class_label", 0, 1, "--num_images_per_label", 4
    run("sample", "--pretrained_model_name_or_path", model, *asked, "--output_dir", tmp_path)
    drawn = np.load(tmp_path / "samples.npy")
    assert drawn.dtype == np.uint16 and drawn[4:, ..., -1].mean() > drawn[:4, ..., -1].mean() + 8

    save_transformer(tmp_path / "features")
    options = {"feature_model": str(tmp_path / "features"), "cache_dir": tmp_path / "cache", "num_samples": 8}
    report = evaluate(model, source, output_dir=tmp_path / "report", compare_unguided=False, **options)
    assert report.judge_accuracy.value == 1 and report.runs[0].scores.accuracy.value > 0.8
    with pytest.raises(ValueError, match="arrays of 5 bands, and image 0 has 4"):
        fit_linear(base, (images[..., :4], labels))
    with pytest.raises(ValueError, match="Image 1 holds NaN"):
        fit_linear(base, (np.where(labels[:, None, None, None], np.nan, images), labels))
    with pytest.raises(ValueError, match="one image with near copies"):
        fit_linear(base, (images[labels] + np.arange(24)[:, None, None, None] / 100, labels))


def test_further_training_is_not_trapped_in_the_old_range():
    values, brief = np.random.default_rng(0).random((200, 2)), {"max_train_steps": 1, "progress": False}
    tuned = train_base(values + 10, train_base(values, **brief), **brief)
    assert np.allclose(tuned.unet.config.data_range, [values.min(0), values.max(0) + 10])
    with pytest.raises(ValueError, match="outside the base's range"), pytest.warns(UserWarning, match="units"):
        train_base(pd.DataFrame(values + 10), train_base(pd.DataFrame(values), **brief), **brief)


def test_labels_that_could_be_mistaken_for_values_are_refused():
    frame = pd.DataFrame(np.random.default_rng(0).random((30, 3)))
    with pytest.raises(ValueError, match="both named"):
        train_base((frame, pd.DataFrame([0, 1] * 15)))
    with pytest.raises(ValueError, match="Cannot tell which"):
        train_base(frame.rename(columns={0: "class", 1: "target"}))

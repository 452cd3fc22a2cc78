"""Tables and `(X, y)` as sources: which columns are read, and which are refused."""

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from readers import counts, load
from toys import stored

from diffusers_geoguide import train_base
from diffusers_geoguide.data.samples import native_shape, open_samples
from diffusers_geoguide.models.columns import Column
from diffusers_geoguide.models.shapes import Shape
from diffusers_geoguide.options import TrainOptions

RANDOM = np.random.default_rng(0)
VALUES = pd.DataFrame({"size": RANDOM.normal(size=30), "rooms": RANDOM.integers(1, 5, 30), "sold": [True, False] * 15})
KINDS = ["flat", "house", "house"] * 10
SHAPE = Shape([3], [Column("size", "float64"), Column("rooms", "int64"), Column("sold", "bool")])


def learned(source, **options):
    options = TrainOptions(**options)
    return native_shape(*open_samples(source, options, None), None, 0, options).columns


def forms(table, folder):
    table.to_csv(folder / "a.csv")
    table.to_csv(folder / "b.CSV", sep=";", decimal=",", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    table.set_axis(table.index[::-1].tolist()).to_parquet(folder / "a.parquet")
    return table, Dataset.from_pandas(table), folder / "a.csv", str(folder / "b.CSV"), folder / "a.parquet"


def test_every_source_gives_the_same_columns_and_rows(tmp_path):
    table = VALUES.assign(kind=pd.Categorical(KINDS))
    for source in *forms(table, tmp_path), (VALUES, KINDS), (table, table["kind"]):
        assert learned(source, label_column="kind") == SHAPE.columns
        rows = load(source, SHAPE)
        np.testing.assert_array_equal(stored(rows), VALUES.to_numpy(float))
        assert counts(rows) == {"flat": 10, "house": 20}


def test_a_named_index_in_a_parquet_file_is_not_learned_but_can_be_the_labels(tmp_path):
    VALUES.assign(day=RANDOM.normal(size=30), kind=KINDS).set_index(["day", "kind"]).to_parquet(tmp_path / "a.parquet")
    for source in tmp_path / "a.parquet", tmp_path:
        assert learned(source) == learned(source, ignore_columns=["day"]) == SHAPE.columns
        assert counts(load(source, SHAPE, label_column="kind")) == {"flat": 10, "house": 20}


def test_a_table_is_described_in_rows_and_only_its_unused_columns_are_named(tmp_path):
    VALUES.assign(kind=KINDS, note="text").to_csv(tmp_path / "a.csv")
    said = load(tmp_path / "a.csv", SHAPE, label_column="kind").describe()
    assert said.startswith("30 rows in 2 classes") and "Not among the base's columns: 'note'." in said


@pytest.mark.parametrize("name", ["label", "Class", "target"])
def test_a_column_named_as_labels_is_not_learned(name):
    assert learned(table := VALUES.assign(**{name: [0, 1] * 15})) == SHAPE.columns
    assert counts(load(table, (3,))) == {"0": 15, "1": 15}


def test_a_fit_finds_the_bases_columns_by_name():
    table = VALUES.assign(kind=KINDS, note="text")[["note", "sold", "kind", "rooms", "size"]]
    rows = load(table.rename(columns={"size": "Size "}), SHAPE, label_column="kind")
    np.testing.assert_array_equal(stored(rows), VALUES.to_numpy(float))
    with pytest.raises(ValueError, match="'rooms', which this table lacks"):
        load(table.drop(columns="rooms"), SHAPE, label_column="kind")
    with pytest.raises(ValueError, match="--label_column"):
        load(table, SHAPE)
    with pytest.warns(UserWarning, match="draws the label column 'sold' too"):
        load(table, SHAPE, label_column="sold")
    with pytest.raises(ValueError, match="table has 4 columns"):
        load(table, (3,), label_column="kind")
    with pytest.raises(ValueError, match="give the folder that holds it"):
        load(table, label_column="kind")


def test_other_units_than_the_bases_are_warned_of():
    shape = Shape([1], [Column("size", "float64").fitted(VALUES["size"].to_numpy())])
    with pytest.warns(UserWarning, match="'size' lies outside the base's range"):
        load((VALUES + 100, KINDS), shape)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("town", ["Ely", "Rye"] * 15, "'town' holds text, such as 'Ely' in row 1"),
        ("price", [5] * 29 + ["5 kg"], "'price' holds text, such as '5 kg' in row 30"),
        ("customer_id", RANDOM.permutation(10**6)[:30], "'customer_id' looks like ids"),
        ("number", RANDOM.permutation(30) + 1000, "'number' looks like ids"),
        ("age", [1.0, 2.0, np.nan] * 10, "'age' has 10 empty or infinite cells, the first in row 3"),
        ("owned", pd.array([True, None] * 15), "'owned' has 15 empty"),
        ("day", pd.date_range("2020-01-01", periods=30), "'day' holds (text|timestamp)"),
    ],
)
def test_other_columns_are_refused_by_name_and_can_be_left_out(tmp_path, name, values, message):
    table = VALUES.assign(**{name: values})
    table.to_csv(tmp_path / "a.csv", index=False)
    for source in table, tmp_path / "a.csv":
        with pytest.raises(ValueError, match=f"(?s){message}.*--ignore_columns"):
            train_base(source)
        assert learned(source, ignore_columns=name) == SHAPE.columns


def test_measurements_that_never_repeat_are_not_ids():
    assert len(learned(VALUES.assign(pay=RANDOM.permutation(10**5)[:30], time=1.7e9 + np.arange(30)))) == 5


@pytest.mark.parametrize(
    "labels", [[0, 1, 1] * 10, torch.tensor([0, 1, 1] * 10), np.eye(2)[[0, 1, 1] * 10], pd.Series([0, 1, 1] * 10)]
)
def test_pairs_of_samples_and_labels(labels):
    for samples in VALUES.to_numpy(), VALUES.to_numpy(float).tolist(), VALUES.set_axis(range(30, 0, -1)):
        rows = load((samples, labels), SHAPE)
        np.testing.assert_array_equal(stored(rows), VALUES.to_numpy(float))
        assert rows.labels.tolist() == [0, 1, 1] * 10


def test_labels_keep_their_values_and_names():
    numbers = np.array([0.25, -1, np.nan] * 10)
    dataset, _ = open_samples((np.eye(30), numbers), TrainOptions(label_column="contrast"), None)
    np.testing.assert_array_equal(np.array(dataset["contrast"][:], float), numbers)
    both = load((VALUES, pd.DataFrame({"kind": KINDS, "old": [0, 1] * 15})), SHAPE)
    assert both.class_names[:4] == ["kind=flat", "kind=house", "old=0", "old=1"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((VALUES, KINDS[1:]), {}, r"`y` has shape \(29,\), and there are 30"),
        ((VALUES, KINDS, KINDS), {}, "tuple of 3"),
        (VALUES.set_axis(["a", "a", "b"], axis=1), {}, "several columns named 'a'"),
        (VALUES, {"label_column": "kind"}, "no column 'kind'"),
        (VALUES[["size"]], {"label_column": "size"}, "none is left"),
        (VALUES[:1], {}, "at least 2"),
        (np.eye(3), {"ignore_columns": "a"}, "not a table"),
        (np.eye(3), {"label_column": "a"}, "class_conditional"),
        (np.array([["1", "x"]] * 2), {}, "more than numbers"),
        (Dataset.from_pandas(VALUES).to_iterable_dataset(), {}, "read whole"),
    ],
)
def test_bad_sources_are_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        train_base(source, **options)


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(FileNotFoundError, match=r"missing\.csv is not"):
        train_base("missing.csv")

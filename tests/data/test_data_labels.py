"""From a column's values to classes."""

import pytest
from datasets import ClassLabel, Dataset, Features, Value
from datasets import Image as ImageFeature
from readers import counts, load, members, table
from toys import NAMES, bars_dataset, seeded, stored

from diffusers_geoguide import add_classes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:diffusers_geoguide")


def test_several_label_columns_are_asked_about():
    data = table(fine_label=[0, 1, 2], coarse_label=[0, 0, 1]).cast_column("fine_label", ClassLabel(names=NAMES))
    data = data.cast_column("coarse_label", ClassLabel(names=["a", "b"]))
    with pytest.raises(ValueError, match=r"--label_column.*'fine_label', 'coarse_label'"):
        load(data)
    assert counts(load(data, label_column="coarse_label")) == {"a": 2, "b": 1}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["dog", None, "cat", "", "dog"], {"cat": 1, "dog": 2}),
        (["dog", "-1", "cat", "-1.0", "dog"], {"cat": 1, "dog": 2}),
        ([10, -1, 2, None, 10], {"2": 1, "10": 2}),
        ([1.0, float("nan"), 0.0, -1.0, 1.0], {"0": 1, "1": 2}),
    ],
)
def test_unlabelled_rows_are_counted_and_never_a_class(labels, expected):
    images = load(table(label=labels))
    assert counts(images) == expected and images.num_unlabelled == 2
    assert stored(images)[:, 0, 0, 0].tolist() == [0, 2, 4] and images.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0.5, 1.5], "measurements"), ([[0], [1]], "one name or number"), (["a", "a"], "two classes")],
)
def test_columns_that_are_not_classes_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        load(table(label=labels))


def test_too_many_classes_are_refused_before_any_image_is_read():
    features = Features(image=ImageFeature(), label=Value("int64"))
    with pytest.raises(ValueError, match="the limit is 2000"):
        load(Dataset.from_dict({"image": ["missing.png"] * 2001, "label": range(2001)}, features))


def test_limits_and_draws_favour_no_class():
    images = load(bars_dataset((300, 3, 100)), max_images=103)
    assert images.class_counts.tolist() == [50, 3, 50]
    kept, held = images.hold_out(seeded())
    assert held.class_counts.tolist() == [5, 0, 5] and not set(kept.rows.tolist()) & set(held.rows.tolist())
    drawn = images.balanced_indices(150, seeded())
    assert images.labels[drawn].bincount().tolist() == [50] * 3 and len(drawn.unique()) == 103


def test_an_accent_is_one_class_however_it_is_stored():
    assert counts(load(table(label=["caf\u00e9", "cafe\u0301", "bar"]))) == {"bar": 1, "caf\u00e9": 2}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([-1, 1, -1], {"-1": [0, 2], "1": [1]}),
        (["-1.0", "+1", ""], {"-1": [0], "1": [1]}),
        ([-1, -2, 0], {"-1": [0], "-2": [1], "0": [2]}),
        ([-1, 0, 1], {"0": [1], "1": [2]}),
        (["1", "1.0", "0", "1.00E+00", "0,0", "NA"], {"0": [2, 4], "1": [0, 1, 3]}),
        (["TRUE", "true", "true", "False"], {"False": [3], "true": [0, 1, 2]}),
        (["sea lion", " Sea  Lion", "sea\u00a0lion", "no", "No", "no"], {"no": [3, 4, 5], "sea lion": [0, 1, 2]}),
        (["sea_lion", "sea lion", "sea lion", "Dog", "Dog", "Dog."], {"Dog": [3, 4, 5], "sea lion": [0, 1, 2]}),
        (["A-", "A", "A+"], {"A": [1], "A+": [2], "A-": [0]}),
        (["\u22121", "1"], {"-1": [0], "1": [1]}),
        (["a", "A", "b"], {"A": [1], "a": [0], "b": [2]}),
        (["M", "m", "M", "F"], {"F": [3], "M": [0, 1, 2]}),
        (["007", "7"], {"007": [0], "7": [1]}),
        (["cat", "NaN", "N/A", "#N/A", "null", "none"], {"cat": [0], "none": [5]}),
    ],
)
def test_spellings_signs_and_missing_labels(labels, expected, streamed):
    data = table(label=labels)
    images = load(data.to_iterable_dataset() if streamed else data)
    assert members(images) == expected and images.num_unlabelled == len(labels) - len(images)


def test_minus_one_beside_zero_and_one_is_said_to_be_in_doubt():
    with pytest.warns(UserWarning, match="-1 is read as unlabelled"):
        load(table(label=[-1, 0, 1]))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "values",
    [["0.5", "1.5"] * 9, ["0,25", "1"] * 9, list(range(40)), [f"p{row // 2}" for row in range(40)], ["AA", "Aa"]],
)
def test_measurements_ids_and_doubtful_spellings_are_refused_by_column(values, streamed):
    data = table(dose=values)
    with pytest.raises(ValueError, match="Column 'dose'"):
        load(data.to_iterable_dataset() if streamed else data, label_column="dose")


def test_many_classes_of_a_stream_that_was_cut_are_no_measurement():
    images = load(table(label=list(range(20)) * 5).to_iterable_dataset(), max_images=20)
    assert len(images.class_names) == 20 and "Left out 80 beyond `max_images`" in images.describe()


def test_the_names_of_a_class_label_are_kept():
    names = ["Cat", "cat", "-1", "NaN", "0.5"]
    assert load(table(label=range(5)).cast_column("label", ClassLabel(names=names))).class_names == names


def test_spellings_are_matched_to_a_pipelines_names(linear):
    assert members(load(table(label=["DOG ", "1", "x"]), class_names=["1.0", "Dog"])) == {"1.0": [1], "Dog": [0]}
    with pytest.raises(ValueError, match="already"):
        add_classes(linear, table(label=[NAMES[0].upper()] * 4), progress=False)


def numbers(values, streamed=False, **options):
    data = table(dose=values)
    return load(data.to_iterable_dataset() if streamed else data, label_column="dose", takes_numbers=True, **options)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    "values",
    [[-1.0, 0.5, float("nan"), 2.25] * 9, ["-1", "0,5", "#N/A", "2,25"] * 9, ["-1.0", ".5", "NA", "225e-2"] * 9],
)
def test_fractions_are_numbers_of_which_minus_one_is_a_value_and_nan_is_none(values, streamed):
    images = numbers(values, streamed)
    number = images.numbers["dose"]
    assert images.num_unlabelled == 9 and (number.low, number.high) == (-1, 2.25)
    read = sorted((number.mean + number.std * images.values[:, 0]).tolist())
    assert read == pytest.approx([-1] * 9 + [0.5] * 9 + [2.25] * 9, abs=1e-3)


def test_many_whole_numbers_are_what_label_type_says():
    ages = list(range(20, 50)) * 3
    with pytest.raises(ValueError, match="label_type"):
        numbers(ages)
    assert numbers(ages, label_type="number").classes.ranges == {"dose": (20, 49)}
    assert len(numbers(ages, label_type="class").class_names) == 30
    assert numbers([0, 1, 2] * 3).class_names == ["0", "1", "2"]
    assert numbers([0.5, 1.5] * 3, label_type="class").class_names == ["0.5", "1.5"]


@pytest.mark.parametrize(
    "values, message",
    [
        ([0.5] * 9, "only the value 0.5"),
        (["0.5", "1.5", "2.5", "high"], "'high'"),
        ([0.5, 1.5, float("inf")], "finite"),
        (["1,250", "2,500", "900"], "thousands"),
    ],
)
def test_a_column_that_is_no_sound_number_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=f"Column 'dose'.*{message}"):
        numbers(values)

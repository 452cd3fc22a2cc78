"""A CSV file as Windows, a spreadsheet or another locale saves it."""

import pandas as pd
import pytest

from diffusers_geoguide.data.spreadsheets import read_csv
from diffusers_geoguide.pictures.notes import Notes

ROWS = ["âge,weight,member,kind", "31,1234.5,true,café", "45,0.25,false,007", "-2,1e-05,true,tea"]
CLEAN = "\n".join(ROWS) + "\n"
EXPECTED = {
    "âge": [31, 45, -2],
    "weight": [1234.5, 0.25, 1e-5],
    "member": [True, False, True],
    "kind": ["café", "007", "tea"],
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8", notes=None):
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        return read_csv(tmp_path / "a.csv", notes or Notes())

    return read_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("\n", "\r"), "cp1252"),
        (CLEAN.replace(",", "\t").replace("true", "TRUE").replace("e-", "E-"), "utf-16"),
        (GERMAN, "cp1252"),
        ("sep=;\n" + GERMAN.replace("1234", "1.234"), "utf-8"),
        (GERMAN.replace("1234", "1\u00a0234").replace("-2", "\u22122"), "utf-8"),
        (CLEAN.replace("1234.5", '"1,234.50"').replace("31", "31.0"), "utf-8"),
        (CLEAN.replace(",", " , "), "utf-8"),
        ("Members 2024,,,\nExported,2024,,\n,,,\n" + CLEAN + ",,,\n\n", "utf-8"),
        ("\n".join(f",{row},," for row in ROWS), "utf-8"),
        (CLEAN + "Total,1234.75,,\nSource: our files,,,\n", "utf-8"),
        ("\n".join([*ROWS[:2], "", ROWS[0], *ROWS[2:]]), "utf-8"),
    ],
)
def test_every_form_gives_the_clean_table(read, text, encoding):
    assert read(text, encoding).to_dict("list") == EXPECTED


def test_types_follow_the_spelling_and_gaps_stay_gaps(read):
    table = read("a,b,c,d\n1,1.0,TRUE,NA\n#N/A,2.0,,x\n")
    assert [dtype.kind for dtype in table.dtypes[:3]] == ["i", "f", "b"]
    assert table.isna().sum().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("text", ["size\n1.5\n2.25\n3\n", "size\n1,5\n2,25\n3\n", 'size\n"1,5"\n"2,25"\n3\n'])
def test_a_single_column(read, text):
    assert read(text).to_dict("list") == {"size": [1.5, 2.25, 3]}


def test_a_mark_that_could_mean_two_things_is_not_guessed(read):
    assert read("a;b\n1.234;0,5\n2.500;1\n")["a"].tolist() == [1234, 2500]
    assert read("a;b\n1.234;0.5\n2.500;1\n")["a"].tolist() == read("a,b\n1.234,1\n2.500,2\n")["a"].tolist()
    notes = Notes()
    assert pd.api.types.is_string_dtype(read("a;b\n1.234;1\n2.500;2\n", notes=notes)["a"])
    assert "In column 'a', the mark in '1.234'" in notes.doubts[0]


def test_a_first_row_with_a_stray_word_is_not_the_header(read):
    assert read(",a,b\n0,5 kg,1\n1,2,3\n2,4,5\n3,6,7\n")["a"].tolist() == ["5 kg", "2", "4", "6"]


def test_a_table_with_no_header_loses_no_row(read):
    notes = Notes()
    assert read("1.5,2,a\n3.5,4,b\n", notes=notes)["column_1"].tolist() == [1.5, 3.5]
    assert "no header" in notes.doubts[0]
    assert read("0,1,label\n1.5,2,0\n3.5,4,1\n").shape == read("0,1,2\n1.5,2,0\n3.5,4,1\n").shape == (2, 3)


@pytest.mark.parametrize(("text", "message"), [("", "empty"), ("a,b\n1,2\n3,4\n5,6,7\n", r"more cells: \['5'")])
def test_a_broken_file_is_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)

"""From a CSV file, as any program or locale saves it, to columns of numbers, booleans and text."""

import re
from collections import Counter
from pathlib import Path

import pandas as pd

from ..pictures.notes import Notes, some
from .columns import TABLE_LABELS
from .labels import MAYBE_MISSING, MISSING
from .tables import Reading, readings
from .words import plain

# By its decimal mark, the marks that may part a number's thousands.
GROUPINGS = {".": "[,' \u2019\u00a0\u202f]", ",": "[.' \u2019\u00a0\u202f]"}
NUMBERS = {
    mark: f"[+\u2212-]?(?:(?:0|[1-9][0-9]*|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+)(?:[{mark}][0-9]*)?|[{mark}][0-9]+)"
    "(?:[eE][+-]?[0-9]+)?"
    for mark, group in GROUPINGS.items()
}
VALUE = re.compile("|".join([*NUMBERS.values(), "true", "false"]), re.IGNORECASE)
TOTAL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)
PROBED_ROWS, MAX_WHOLE_DIGITS = 200, 18

type Rows = list[list[str]]


def _is_gap(cell: str) -> bool:
    return cell in MAYBE_MISSING or bool(MISSING.fullmatch(cell))


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _width(rows: Rows) -> int:
    return max(Counter(map(len, rows[:PROBED_ROWS])).items(), key=lambda pair: pair[::-1])[0]


def _reading(path: Path) -> Reading:
    """The first that splits the rows into columns, or else the one that leaves them whole."""
    for reading in readings(path):
        if reading.fault:
            raise ValueError(f"Cannot read {path} as a table: {reading.fault}.")
        rows = [row for row in reading.rows if any(row) and not re.fullmatch(r"sep=.?", "".join(row))]
        if not rows:
            break
        # One column of decimal commas has a header with no comma.
        is_single = (
            reading.separator == "," and len(rows[0]) == 1 and all(VALUE.fullmatch(",".join(r)) for r in rows[1:])
        )
        if not reading.separator or (_width(rows) > 1 and not is_single):
            return reading._replace(rows=rows)
    raise ValueError(f"Cannot read {path} as a table: it is empty.")


def _find_header(rows: Rows) -> int | None:
    """Of the rows above the first row of values, the one with the most names. The others are titles."""
    probed = rows[:PROBED_ROWS]
    counts = Counter(place for row in probed for place, cell in enumerate(row) if VALUE.fullmatch(cell))
    numeric = {place for place, count in counts.items() if count >= max(counts.values()) / 2}
    if not numeric or [*filter(None, rows[0])] == [*map(str, range(max(_filled(rows[0]), 3)))]:  # as pandas names them
        return 0
    if _filled(rows[0]) == _width(rows) and any(plain(cell) in TABLE_LABELS for cell in rows[0]):
        return 0

    def holds_values(row: list[str]) -> bool:
        cells = [cell for place, cell in enumerate(row) if place in numeric and not _is_gap(cell)]
        return len(cells) > len(numeric) / 2 and all(map(VALUE.fullmatch, cells))

    first = next((place for place, row in enumerate(probed) if holds_values(row)), None)
    if first is None:
        return 0
    above = [place for place in range(first) if 2 * _filled(rows[place]) >= _filled(rows[first])]
    return max(above, key=lambda place: sum(bool(c) and not VALUE.fullmatch(c) for c in rows[place]), default=None)


def _without_footer(rows: Rows, notes: Notes) -> Rows:
    """Less the totals and remarks at the end."""
    end = len(rows)
    while end > 1:
        first = next(filter(None, rows[end - 1]))
        is_remark = _filled(rows[end - 1]) == 1 < _filled(rows[0]) and not VALUE.fullmatch(first)
        if not (is_remark or TOTAL.fullmatch(first)) or first in rows[0] or sum(first in row for row in rows) > 1:
            break
        end -= 1
    notes.leave_out("rows below the table", [" ".join(row).strip()[:40] for row in rows[end:]], doubt=True)
    return rows[:end]


def _cells(path: Path, rows: Rows, notes: Notes) -> pd.DataFrame:
    if (place := _find_header(rows)) is None:
        header = [f"column_{number + 1}" for number in range(_width(rows))]
        notes.say(f"The table has no header, so its columns are named {some(header)}.", doubt=True)
    else:
        notes.leave_out("rows above the header", [" ".join(row).strip()[:40] for row in rows[:place]])
        header, rows = rows[place], rows[place + 1 :]
        if not all(map(VALUE.fullmatch, header)):  # A row of values may equal a header of numbers.
            rows = [row for row in rows if row != header]
    rows = _without_footer(rows, notes)
    if rows and all(len(row) == len(header) + 1 and row[-1] for row in rows):  # R leaves its row names unnamed.
        header = ["", *header]
    if long := next((row for row in rows if any(row[len(header) :])), None):
        raise ValueError(f"{path} has {len(header)} columns, and a row with more cells: {long}. Repair or remove it.")
    cells = pd.DataFrame([(row + [""] * len(header))[: len(header)] for row in rows], columns=header, dtype=str)
    return cells.loc[:, (cells.columns != "") | (cells != "").any().to_numpy()]


def _numbers(texts: pd.Series, mark: str) -> pd.Series:
    plain = texts.str.replace(GROUPINGS[mark], "", regex=True).str.replace(mark, ".")
    plain = plain.str.removeprefix("+").str.replace("\u2212", "-")
    is_whole = plain.str.fullmatch(rf"-?[0-9]{{1,{MAX_WHOLE_DIGITS}}}").all()
    return plain.astype("Int64" if is_whole else "float64")


def _marks(texts: pd.Series) -> set[str]:
    """The decimal marks under which every one of `texts` is a number."""
    return {mark for mark, pattern in NUMBERS.items() if texts.str.fullmatch(pattern).all()}


def read_csv(path: Path, notes: Notes) -> pd.DataFrame:
    """A column that is not all numbers or all booleans, gaps aside, stays the text that it is."""
    reading = _reading(path)
    cells = _cells(path, reading.rows, notes)
    if reading.encoding == "cp1252":
        notes.say(f"Read {path.name!r} as cp1252, Windows' Western encoding; save as UTF-8 if names look wrong.")
    columns = [column for _, column in cells.items()]
    present = [column[~column.isin([*filter(_is_gap, column.unique())])] for column in columns]
    marks = [*map(_marks, present)]
    evident = {min(own) for own in marks if len(own) == 1}

    def typed(column: pd.Series, texts: pd.Series, own: set[str]) -> pd.Series:
        if len(texts) and texts.str.lower().isin(["true", "false"]).all():
            return (texts.str.lower() == "true").astype("boolean").reindex(column.index)
        if len(own) > 1 and len(evident) == 1:
            own = evident
        elif len(own) > 1 and len(unsure := texts[texts.str.contains("[.,]" if reading.separator == ";" else ",")]):
            example = unsure.iloc[0]
            notes.say(
                f"In column {column.name!r}, the mark in {example!r} may be a decimal one or may part the thousands. "
                "Save the numbers with no thousands mark, and with more or fewer than three decimals.",
                doubt=True,
            )
            own = set()
        return _numbers(texts, max(own)).reindex(column.index) if own else column.mask(column == "")

    return pd.concat(map(typed, columns, present, marks, strict=True), axis=1)

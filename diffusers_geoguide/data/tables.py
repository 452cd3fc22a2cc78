"""From a table's file to rows of text. A file may have several readings, and the pictures decide between them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa
from charset_normalizer import from_bytes
from pyarrow import parquet

from .columns import LABEL_COLUMNS
from .listing import SPREADSHEETS, suffix
from .words import split_named

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
UNNAMED = "column_2"  # what a list with no header, or a map, gives for each picture


class Reading(NamedTuple):
    rows: list[list[str]]
    header: list[str] | None = None  # With none, it may be among the rows.
    spaced: bool = False  # whether it was split at spaces, which a name may hold too
    fault: str = ""  # why it can tell only whether the file lists pictures
    encoding: str = ""
    separator: str = ""


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return _cell(value[0]) if isinstance(value, list) and len(value) == 1 else json.dumps(value, default=str)
    return "" if pd.isna(value) else str(value).strip()


def _records(records: list[dict]) -> Reading:
    header = list(dict.fromkeys(name for record in records for name in record))
    return Reading([[_cell(record.get(name)) for name in header] for record in records], [*map(_cell, header)])


def _record(value: Any, name: str, second: str) -> dict:
    if isinstance(value, list) and len(value) == 2:  # as in StyleGAN's dataset.json
        return {"file": value[0], second: value[1]}
    return value if isinstance(value, dict) else {name: value}


def _coco(content: dict) -> Reading:
    names = {category["id"]: category["name"] for category in content.get("categories", ())}
    files = {image["id"]: image["file_name"] for image in content["images"]}
    pairs = ((files.get(note["image_id"]), note.get("category_id")) for note in content["annotations"])
    return _records([{"file": file, "label": names.get(label, label)} for file, label in pairs])


def _json_readings(content: Any, within: str | None = None) -> Iterator[Reading]:
    second = "label" if within in LABEL_COLUMNS else UNNAMED
    if isinstance(content, list):
        yield _records([_record(item, "file", second) for item in content])
    if not isinstance(content, dict) or not content:
        return
    if {"images", "annotations"} <= content.keys():
        yield _coco(content)
        return
    values = list(content.values())
    yield _records([{"": file} | _record(value, second, second) for file, value in content.items()])
    if all(isinstance(value, dict) for value in values) and len({tuple(value) for value in values}) == 1:
        yield _records([{name: column[key] for name, column in content.items()} for key in values[0]])
    if all(isinstance(value, list) for value in values) and len(values) > 1:
        if len({len(value) for value in values}) == 1 and not any(map(split_named, content)):
            yield _records([dict(zip(content, row, strict=True)) for row in zip(*values, strict=True)])
        group = "split" if all(map(split_named, content)) else second
        yield _records(
            [{group: key} | _record(item, "file", second) for key, items in content.items() for item in items]
        )
    for name, value in content.items() if within is None else ():
        yield from _json_readings(value, name)


def _text_readings(text: str) -> Iterator[Reading]:
    for separator in "\t;|,":
        if separator in text:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            yield Reading([[cell.strip() for cell in row] for row in reader], separator=separator)
    lines = [line.strip().strip('"') for line in text.split("\n")]
    yield Reading([[line] for line in lines])
    yield Reading([line.split() for line in lines], spaced=True)
    yield Reading([line.rsplit(maxsplit=1) for line in lines])
    yield Reading([line.split(maxsplit=1) for line in lines])


def _parquet_readings(path: Path) -> Iterator[Reading]:
    schema = parquet.read_schema(path)
    if not any(pa.types.is_struct(field.type) or "binary" in str(field.type) for field in schema):  # Those are images.
        names = [field.name for field in schema if not pa.types.is_nested(field.type) or "label" in field.name]
        with path.open("rb") as file:
            yield _records(parquet.read_table(file, columns=names).to_pylist())


def readings(path: Path) -> Iterator[Reading]:
    """The likeliest first. A file that cannot be read ends in one that has a `fault`."""
    kind, text = suffix(path.name), ""
    try:
        if kind in SPREADSHEETS:
            raise ValueError("it is a spreadsheet; save it as CSV in UTF-8")
        if kind == ".parquet":
            yield from _parquet_readings(path)
            return
        # With no threshold, all that can decode the bytes are offered. Most UTF-8 is also cp1252, so the order decides.
        matches = from_bytes(path.read_bytes(), cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        if not matches:
            raise ValueError("its encoding is unknown; save it in UTF-8")
        match = min(matches, key=lambda match: ENCODINGS.index(match.encoding))
        text = re.sub(r"\r\n?", "\n", str(match))
        if not text.strip() and kind != ".txt":
            raise ValueError("it is empty")
        if kind in (".jsonl", ".ndjson") or (kind == ".json" and re.match(r"\{.*\}\s*\n\s*\{", text)):
            found = _json_readings([json.loads(line) for line in text.split("\n") if line.strip()])
        elif kind == ".json":
            found = _json_readings(json.loads(text))
        else:
            found = _text_readings(text)
        yield from (reading._replace(encoding=match.encoding) for reading in found)
        fault = ""
    except json.JSONDecodeError as error:
        fault = f"it has a line that is not JSON ({error.msg}): {error.doc.splitlines()[error.lineno - 1 :][:1]}"[:300]
    except (ValueError, OSError, csv.Error) as error:
        fault = str(error).replace(str(path), path.name)
    except (KeyError, TypeError, AttributeError) as error:
        fault = f"it is not laid out as COCO's annotations are ({error!r})"
    if fault or kind == ".json":
        yield Reading([[word] for word in re.findall(r"[\w./\\-]+", text)], [], fault=fault)

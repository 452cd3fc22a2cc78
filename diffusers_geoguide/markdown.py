"""Markdown for reports and model cards."""

import re
from collections.abc import Sequence


def as_text(text: str) -> str:
    """Escape a user's text, so that Markdown shows it as typed and on one line."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [header, ["---"] * len(header), *rows])

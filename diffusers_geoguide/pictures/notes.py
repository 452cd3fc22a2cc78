"""What was used of the data and what was left out, gathered on the way from a source to its samples."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

EXAMPLES = 3


def some(names: Collection[object], limit: int = EXAMPLES) -> str:
    return ", ".join(map(repr, islice(names, limit))) + ", ..." * (len(names) > limit)


@dataclass
class Notes:
    """The sentences name files only by their place within the data's folder."""

    sentences: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # the sentences that a quiet run still warns of
    label_columns: list[str] = field(default_factory=list)  # those that were chosen from a folder's tables
    index_columns: list[str] = field(default_factory=list)  # those that pandas saved as a table's index
    from_folders: bool = False  # whether the labels are the names of folders
    are_arrays: bool = False  # whether the images came as one array, whose type they keep, with their bands last
    num_unlabelled: int = 0  # rows of a stream that were not kept, and have no label
    num_surplus: int = 0  # and those that have one
    token: str | None = field(default=None, repr=False)  # for images that a stream left on the Hub

    def say(self, sentence: str, doubt: bool = False) -> None:
        self.sentences.append(sentence)
        if doubt:
            self.doubts.append(sentence)

    def leave_out(self, kind: str, names: Collection[str], doubt: bool = False) -> None:
        if names:
            self.say(f"Left out {kind}: {len(names)} ({some(names)}).", doubt)

    def error(self, message: str) -> ValueError:
        """With the doubts, since what was left out is often the cause."""
        return ValueError("\n".join([message, *self.doubts]))


def notes_of(dataset: object) -> Notes:
    """A copy, to add to."""
    return deepcopy(getattr(dataset, "notes", None) or Notes())


def with_notes(dataset: Any, notes: Notes) -> Any:
    dataset.notes = notes
    return dataset

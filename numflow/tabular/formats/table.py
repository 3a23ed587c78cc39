"""`Table`, which every file format is read as, and helpers for matching and quoting its names."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError, NotFoundError

# The version of the run format. The format includes the rules by which a file is read, so that a
# run resumes and predicts by the rules that it began with.
VERSION = 2
MAX_COLUMNS = 10_000
CHUNK_CELLS = 2**20

# An Arrow array of numbers or text, or a NumPy array with several numbers in each row.
Cells: TypeAlias = Any


class Chunk(NamedTuple):
    """Some consecutive rows of a table.

    Attributes:
        rows: The rows' numbers as a spreadsheet would show them, so a blank line leaves a gap.
        empty: The positions, in this chunk, of the rows that have separators and nothing else.
    """

    columns: list[Cells]
    rows: Array
    empty: Sequence[int] = ()


@dataclass
class Table:
    """An open file's named columns.

    A column's "place" is its position in `names`.

    Attributes:
        chunks: The rows, which can be read once.
        notes: Lines that tell the user how the file was interpreted.
        aliases: Other names for columns.
        version: The version of the run format whose rules the file is read by.
    """

    path: Path
    names: list[str]
    chunks: Iterator[Chunk]
    first_row: int = 1
    separator: str = ","
    decimal: str | None = "."  # `None` if the first rows do not show it.
    notes: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    version: int = VERSION

    def __post_init__(self) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise InvalidArgumentError(
                f"{self.path} has {len(self.names):,} columns, and the limit is {MAX_COLUMNS:,}; "
                "save wider data as one array in an NPZ file."
            )
        self._places: dict[tuple[int, str], list[int]] = {}
        for place, name in enumerate(self.names):
            for key in enumerate(spellings(name)):
                self._places.setdefault(key, []).append(place)

    def find(self, name: str) -> int:
        """Returns the position of the one column that `name` matches, exactly or loosely."""
        name = self.aliases.get(name, name)
        for key in enumerate(spellings(name)):
            if key[1] and (places := self._places.get(key)):
                if len(places) > 1:
                    raise InvalidArgumentError(
                        f"Columns {places[0] + 1} and {places[1] + 1} of {self.path} are both "
                        f"named {quoted(name)}; rename one."
                    )
                return places[0]
        known = {fold(other): other for other in self.names}
        if len(known) == 1 and fold(name) in next(iter(known)).split():
            advice = "spaces do not separate columns, so save it with commas or tabs."
        elif near := difflib.get_close_matches(fold(name), known, 1):
            advice = f"did you mean {quoted(known[near[0]])}?"
        else:
            advice = f"its header names {listing(self.names)}."
        raise NotFoundError(f"{self.path} has no column {quoted(name)}; {advice}")

    def find_each(self, names: Sequence[str]) -> dict[str, int]:
        """Finds the position of each of `names`, refusing two that match the same column."""
        taken: dict[int, str] = {}
        for name in names:
            if (other := taken.setdefault(self.find(name), name)) != name:
                raise NotFoundError(
                    f"{self.path} has one column for {listing([other, name])}; give it both."
                )
        return {name: place for place, name in taken.items()}


class Column(NamedTuple):
    """Some or all of a column's cells, with what an error needs to point at one."""

    table: Table
    name: str
    cells: Cells
    rows: Array

    def take(self, places: Array) -> Column:
        """Returns the same column with only the rows at `places`."""
        cells = (
            self.cells[places] if isinstance(self.cells, np.ndarray) else self.cells.take(places)
        )
        return self._replace(cells=cells, rows=self.rows[places])

    def fault(self, place: int, value: Any, complaint: str) -> InvalidArgumentError:
        """Makes an error that names the file, row and column of the cell at `place`."""
        return InvalidArgumentError(
            f"{self.table.path}, row {self.rows[place]}, column {quoted(self.name)}: "
            f"{quoted(str(value))} {complaint}."
        )


def tidy(text: str) -> str:
    """Removes invisible differences from text, by normalising its spaces and its Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())


def fold(text: str) -> str:
    """Tidies text and folds its case."""
    return tidy(text).casefold()


def spellings(name: str) -> tuple[str, str, str]:
    """Returns the keys by which a column's name is matched, the strictest first."""
    return name.strip(), fold(name), re.sub(r"[\s_.()\[\]-]", "", fold(name))


def words(name: str) -> str:
    """Splits a name into lower-case words with single spaces: `patientID` gives "patient id"."""
    return fold(re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name))


def quoted(text: str) -> str:
    """Quotes a user's text for a message: short, on one line, and with control codes escaped."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...")


def listing(names: Sequence[str], most: int = 10) -> str:
    """Quotes the first `most` names, and counts the rest."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"

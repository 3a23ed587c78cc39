"""The encodings that a model stores for its columns, which turn new cells into its inputs.

The names of these classes' fields are keys in saved models and in run.json.
"""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.tabular.columns import cells
from numflow.tabular.columns.cells import Spelling
from numflow.tabular.formats.table import VERSION, Column, quoted


@dataclass(frozen=True)
class Numbers:
    """The encoding of a numeric column, which fills one or more columns of the input `numbers`.

    Attributes:
        shape: The shape of one cell, which is empty unless the column is an array.
        mean, scale: For standardising: one entry for all of a cell's values, or one for each.
        gaps: The positions, within a cell, of the values that some training rows lack.
    """

    name: str
    is_date: bool
    shape: list[int]
    mean: list[float]
    scale: list[float]
    gaps: list[int]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, column: Column, spelling: Spelling) -> Array:
        """Parses a column into a matrix with a row for each cell. It is not yet standardised."""
        values = (cells.dates if self.is_date else cells.numbers)(column, spelling)
        if [n for n in values.shape[1:] if n > 1] not in (
            [n for n in self.shape if n > 1],
            [self.size],
        ):
            raise InvalidArgumentError(
                f"{quoted(column.name)} in {column.table.path} has rows of shape "
                f"{list(values.shape[1:])}, and the model takes {self.shape}."
            )
        return values.reshape(len(values), -1)


@dataclass(frozen=True)
class Categories:
    """The encoding of one column of the input `categories`. A key that is not in `ids` is 0."""

    name: str
    ids: dict[str, int]

    def read(self, column: Column, spelling: Spelling) -> Array:
        """Returns the id of each cell's category."""
        texts, codes = cells.texts(column)
        # A spreadsheet saves the code 007 as 7, and takes the quotes off a tab-separated cell.
        known = {key.lstrip("0") or "0": i for key, i in self.ids.items() if key.isdecimal()}
        known |= {key[1:-1]: i for key, i in self.ids.items() if re.fullmatch('".+"', key)}
        known |= self.ids
        ids = [self.ids.get(spelling.exact(x)) or known.get(spelling.key(x), 0) for x in texts]
        return np.array(ids, np.int32)[codes]


@dataclass(frozen=True)
class Target:
    """The encoding of the column to predict.

    Attributes:
        classes: The labels as the file spelled them. A regression has none.
        mean, scale: For standardising the values of a regression.
    """

    name: str
    classes: list[str]
    mean: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Usual:
    """Statistics of a column's training rows, against which drift is measured.

    Attributes:
        filled: The fraction of rows that had a number, or a category that was learnt.
        reach: For each entry of `mean`, a number of standard deviations that no value exceeded.
        size: For each entry, the median magnitude of the nonzero values; 0 if they varied widely.
    """

    filled: float
    reach: list[float] = field(default_factory=list)
    size: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Preprocessing:
    """The encodings that turn a table into inputs. `usual` is by column; version 1 lacks it."""

    spelling: Spelling
    numbers: list[Numbers]
    categories: list[Categories]
    target: Target
    usual: dict[str, Usual] = field(default_factory=dict)
    version: int = VERSION

    @property
    def encodings(self) -> list[Numbers | Categories]:
        """The encoding of every column that the model uses."""
        return [*self.numbers, *self.categories]

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"version": self.version, **dataclasses.asdict(self)}
        stored["spelling"]["missing"] = list(self.spelling.missing)
        del stored["spelling"]["given"]
        if self.version == 1:
            del stored["usual"]
        return stored

    @staticmethod
    def from_json(stored: Any, where: object) -> Preprocessing:
        """Reads what `to_json` gave. Errors name `where` as its source."""
        try:
            if stored["version"] > VERSION:
                raise FailedPreconditionError(f"{where} is from a later numflow; upgrade this one.")
            return Preprocessing(
                Spelling(**stored["spelling"] | {"missing": tuple(stored["spelling"]["missing"])}),
                [Numbers(**column) for column in stored["numbers"]],
                [Categories(**column) for column in stored["categories"]],
                Target(**stored["target"]),
                {name: Usual(**usual) for name, usual in stored.get("usual", {}).items()},
                stored["version"],
            )
        except (AttributeError, KeyError, TypeError):
            raise FailedPreconditionError(
                f"{where} was not made by `numflow train`, so its columns are unknown; run it "
                "with nf.load."
            ) from None

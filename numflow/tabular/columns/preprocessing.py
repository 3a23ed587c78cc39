"""What a model remembers of its columns, and how it turns new cells into its inputs."""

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
    """A column of the input `numbers`, or several if it has a `shape`.

    `mean` and `scale` have one entry, or one for each value. `gaps` are the places of the values
    that some training rows lack.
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
    """A column of the input `categories`. A key that is not in `ids` is 0."""

    name: str
    ids: dict[str, int]

    def read(self, column: Column, spelling: Spelling) -> Array:
        texts, codes = cells.texts(column)
        # A spreadsheet saves the code 007 as 7, and takes the quotes off a tab-separated cell.
        known = {key.lstrip("0") or "0": i for key, i in self.ids.items() if key.isdecimal()}
        known |= {key[1:-1]: i for key, i in self.ids.items() if re.fullmatch('".+"', key)}
        known |= self.ids
        ids = [self.ids.get(spelling.exact(x)) or known.get(spelling.key(x), 0) for x in texts]
        return np.array(ids, np.int32)[codes]


@dataclass(frozen=True)
class Target:
    """`classes` are the labels as the file spelled them. A regression has none."""

    name: str
    classes: list[str]
    mean: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Usual:
    """What a column's training rows were like, to tell when new ones are not.

    Attributes:
        filled: The share of rows that had a number, or a category that was learnt.
        reach: For each entry of `mean`, a number of standard deviations that no value exceeded.
        size: Likewise, the median magnitude of the nonzero values, or 0 if they had no usual one.
    """

    filled: float
    reach: list[float] = field(default_factory=list)
    size: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Preprocessing:
    """How a table becomes a model's inputs. `usual` is by column name; version 1 lacks it."""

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

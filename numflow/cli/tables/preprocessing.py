"""What a model remembers of its columns, and how it turns new cells into its inputs."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.cli.tables import cells
from numflow.cli.tables.cells import Spelling
from numflow.cli.tables.table import Column, quoted
from numflow.errors import FailedPreconditionError, InvalidArgumentError

VERSION = 1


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
        # A spreadsheet saves the code 007 as 7.
        known = {key.lstrip("0") or "0": i for key, i in self.ids.items() if key.isdecimal()}
        known |= self.ids
        return np.array([known.get(spelling.key(text), 0) for text in texts], np.int32)[codes]


@dataclass(frozen=True)
class Target:
    """`classes` are the labels as the file spelled them. A regression has none."""

    name: str
    classes: list[str]
    mean: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Preprocessing:
    spelling: Spelling
    numbers: list[Numbers]
    categories: list[Categories]
    target: Target

    def to_json(self) -> dict[str, Any]:
        spelling = vars(self.spelling) | {"missing": list(self.spelling.missing)}
        return {"version": VERSION, **dataclasses.asdict(self), "spelling": spelling}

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
            )
        except (KeyError, TypeError):
            raise FailedPreconditionError(
                f"{where} was not made by `numflow train`, so its columns are unknown; run it "
                "with nf.load."
            ) from None

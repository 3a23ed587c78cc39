"""The table that `Layer.summary` returns, as text and as HTML."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from numflow.graph.core import Variable

_HEADINGS = "Layer", "Class", "Output", "Parameters", "Trainable"
_TEXT_COLUMNS = 3  # The others hold numbers, and are aligned to the right.


class Row(NamedTuple):
    """One layer of a summary. `depth` is the number of layers that it is inside."""

    depth: int
    name: str
    kind: str
    output: str
    variables: Sequence[Variable]


class Summary(str):
    """A table as a string, which a Python prompt and a notebook both show as a table."""

    __slots__ = ("_html",)
    _html: str

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        """The table of `rows`, the first of which is the whole model."""
        table = [_HEADINGS, *map(_cells, rows)]
        size = sum(_count([v]) * v.dtype.itemsize for v in rows[0].variables)
        footer = f"{_count(rows[0].variables):,} parameters in {size:,} bytes"
        summary = cls(f"{_as_text(table)}\n{footer}")
        summary._html = _as_html(table, footer)
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _count(variables: Sequence[Variable]) -> int:
    return sum(math.prod(size or 0 for size in variable.shape) for variable in variables)


def _cells(row: Row) -> tuple[str, ...]:
    # A line break or a terminal's escape code in a name must not act as one.
    name, kind = (x if x.isprintable() else repr(x) for x in (row.name, row.kind))
    counts = _count(row.variables), _count([v for v in row.variables if v.trainable])
    return "  " * row.depth + name, kind, row.output, *(f"{count:,}" for count in counts)


def _as_text(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(widths[i]) if i < _TEXT_COLUMNS else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        for row in table
    )


def _as_html(table: Sequence[Sequence[str]], footer: str) -> str:
    import html  # Its table of entities is slow to import.

    def line(tag: str, row: Sequence[str]) -> str:
        cells = (
            f'<{tag} style="white-space: pre; '
            f'text-align: {"left" if i < _TEXT_COLUMNS else "right"}">{html.escape(cell)}</{tag}>'
            for i, cell in enumerate(row)
        )
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line("td", row) for row in table[1:])
    return (
        f"<table><thead>{line('th', table[0])}</thead><tbody>{body}</tbody></table><p>{footer}</p>"
    )

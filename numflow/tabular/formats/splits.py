"""Choosing among arrays named as in Keras, such as x_train and x_test: parts of one column."""

from __future__ import annotations

import re
from collections.abc import Sequence

from numflow.tabular.formats.table import fold

_PART = r"(train|test|val)(?:ing|id|idation)?"


def parsed(name: str) -> tuple[str, str]:
    """Splits a name into column and part: ("x", "test") for x_test or test_x, ("x", "") for x."""
    if found := re.fullmatch(rf"(.+)[ _-]{_PART}|([xy]){_PART}", fold(name)):
        return found[1] or found[3], found[2] or found[4]
    if found := re.fullmatch(rf"{_PART}(?:[ _-](.+)|([xy]))", fold(name)):
        return found[2] or found[3], found[1]
    return fold(name), ""


def choose(
    names: Sequence[str], wanted: Sequence[str], parts: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Picks the first of `parts` in which a `wanted` column is found. "" stands for plain names.

    Returns the array for each wanted name, and the arrays of other parts. A name such as p_val is
    an ordinary column, unless p_train exists too or p is wanted.
    """
    arrays = {parsed(name): name for name in names}
    asked = {name: parsed(name) for name in wanted if name}
    split = {column for column, part in [*arrays, *asked.values()] if part == "train"}
    split |= {column for column, part in asked.values() if not part and (column, "") not in arrays}
    asked = {name: pair for name, pair in asked.items() if pair[0] in split}
    columns = {column for column, _ in asked.values()} or split
    chosen = next((x for x in parts if any((column, x) in arrays for column in columns)), None)
    if chosen is None:
        return {}, []
    aliases = {name: arrays[x, chosen] for name, (x, _) in asked.items() if (x, chosen) in arrays}
    others = [name for (x, part), name in arrays.items() if x in split and part not in ("", chosen)]
    return aliases, others if chosen else []

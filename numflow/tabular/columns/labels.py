"""Deciding which spellings of a label or category are the same, and which are missing values."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable

from numflow.tabular.columns.cells import Spelling
from numflow.tabular.formats.table import fold

_LETTERS = re.compile(r"[^\W\d_]+")
_ANSWERS = {"no", "ok", "ja", "si", "sí", "on", "up"}
_SHORT_WORDS = _ANSWERS | {"of", "to", "in", "at", "by", "or", "de", "la", "le", "el"}
# These initials stand for words, so their case does not count.
_INITIALS = {"y", "n"}, {"t", "f"}, {"m", "f"}
_REGIONS = {"EU", "EMEA", "APAC", "APJ", "LATAM"}
# For each spelling of "missing" that may be a label, the pattern of the labels that it fits among:
# codes (North America, Namibia), chemical elements, and punctuation.
_LOOKALIKES = {"NA": "[A-Z]{2}", "na": "[a-z]{2}", "Na": "[A-Z][a-z]?", "?": r"[^\w\s+-]"}


def literal(keyed: Iterable[tuple[str, str]], spelling: Spelling) -> dict[str, str]:
    """Finds the texts of one column that `spelling.key` must not merge or take as missing.

    `keyed` pairs each text with its `spelling.key`. Returns those texts' `spelling.exact` keys.
    """
    groups: dict[str, list[str]] = {}
    for text, key in keyed:
        groups.setdefault(key, []).append(text)
    missing = groups.pop("", [])
    found = [text for text in missing if _is_label(text, groups.values(), spelling)]
    if set(groups) not in _INITIALS:
        for group in groups.values():
            if len(group) > 1 and _case_matters({*map(spelling.exact, group)}):
                found += group
    return {text: spelling.exact(text) for text in found}


def _is_label(text: str, groups: Collection[list[str]], spelling: Spelling) -> bool:
    """Whether a word such as NA is spelt like the column's other labels, as among EU and SA."""
    pattern = _LOOKALIKES.get(word := spelling.exact(text))
    if pattern is None or fold(text) in spelling.given:
        return False
    others = {spelling.exact(group[0]) for group in groups}
    if word == "NA" and others & _REGIONS:
        return True
    alike = [x for x in others if re.fullmatch(pattern, x) and fold(x) not in _ANSWERS]
    return 2 * len(alike) > len(others) and len(word) in map(len, alike)


def _case_matters(forms: set[str]) -> bool:
    """Whether spellings that differ only in case are codes (a, A), not one word (yes, Yes)."""

    def with_codes_folded(text: str) -> str:
        return _LETTERS.sub(lambda run: run[0] if _is_word(run[0]) else run[0].casefold(), text)

    # One irregular spelling is a name such as McDonald. Two are codes, such as AaBb and aaBb.
    irregular = [x for x in forms if not all(map(_is_regular, _LETTERS.findall(x)))]
    return len(irregular) > 1 or len({*map(with_codes_folded, forms)}) < len(forms)


def _is_word(letters: str) -> bool:
    return len(letters) > 2 or letters.casefold() in _SHORT_WORDS


def _is_regular(letters: str) -> bool:
    return letters in (letters.lower(), letters.upper(), letters.capitalize())

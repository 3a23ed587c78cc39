"""What cells mean: numbers, dates and categories, as people spell them."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numflow._memory import Array
from numflow.cli.tables.table import Cells, Column, fold, tidy

FEW = 20  # So many different values may well be categories, whatever they look like.
_LARGEST = 1e100  # Its square is still finite.
_SAMPLE = 10_000
_NO_NUMBER = "none", "nan", "nat", "-", "--", "."  # Among categories, these may be real ones.


def _number(mark: str, group: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}([{group} ']\d{{3}})+"
    return rf"^[+-]?(({whole})([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"


_NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
_ANY_NUMBER = "|".join(_NUMBER.values())
_WITH_UNIT = (
    r"^[-+(<>~≤≥]?(\p{Sc}|[A-Z]{3} )? ?-?\d+([., ']\d{2,3})?([., ']\d{3})*([.,]\d+)?"
    r"( ?(\p{Sc}|[%)+-]|[a-zµ°][\w/]{0,4})| [A-Z][A-Za-z]{0,3})?$"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/]\d\d(\d\d)?|\d\d?\.\d\d?\.\d{4}|"
    rf"\d\d\.\d\d\.\d\d|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})($|[ T,]+\d)"
)


@dataclass(frozen=True)
class Spelling:
    """What the user has said about cells. A model keeps it, to read new files in the same way."""

    missing: tuple[str, ...] = "na", "n/a", "#n/a", "<na>", "nan", "null", "?"
    date_format: str | None = None
    match_case: bool = False

    def key(self, text: str) -> str:
        """The same for each spelling of a category, and empty for a missing one."""
        if fold(text) in self.missing:
            return ""
        text = tidy(text) if self.match_case else fold(text)
        return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", text)) else text


def decimal_mark(text: Cells) -> str | None:
    """The mark of most numbers that can be read in only one way, as 1,5 can and 1,234 cannot."""
    text = pc.utf8_trim_whitespace(text)
    lead = int(_matches(text, _NUMBER["."]).sum()) - int(_matches(text, _NUMBER[","]).sum())
    return "." if lead > 0 else "," if lead else None


def kind_of(column: Column, spelling: Spelling) -> str:
    """What most cells are: "array", "number", "date", "code" (as 007 is) or "text"."""
    if isinstance(column.cells, np.ndarray):
        return "array"
    if column.cells.type != pa.string():
        return "number"
    text = _filled(column.cells, spelling).drop_null()
    if len(text) > _SAMPLE:
        text = text.take(np.random.default_rng(0).integers(len(text), size=_SAMPLE))
    if not len(text):
        return "text"
    is_number = _matches(text, _ANY_NUMBER)
    if is_number.mean() < 0.5 and _matches(text, _DATE).mean() > 0.5:
        return "date"
    if _matches(text, r"^0\d+$").any() and _matches(text, r"^\d+$").mean() > 0.5:
        return "code"
    words, amounts = (len(text.filter(chosen).unique()) for chosen in (~is_number, is_number))
    if words <= FEW:
        return "number" if is_number.mean() >= 0.5 or amounts > FEW else "text"
    # Many amounts like $5 or 5 kg are numbers too, and reading them will say what is wrong.
    return "number" if (is_number | _matches(text, _WITH_UNIT)).mean() > 0.9 else "text"


def numbers(column: Column, spelling: Spelling, advice: str = "") -> Array:
    """As float64, or an array's own type. A missing one is NaN."""
    if isinstance(values := column.cells, np.ndarray):
        if values.dtype.kind != "f":
            return values
    elif values.type == pa.string():
        values = _parse(column, _filled(values, spelling), advice)
    else:
        values = values.to_numpy(zero_copy_only=False).astype(np.float64)
    for word in spelling.missing:
        if re.match(_NUMBER["."], word):
            values = np.where(values == float(re.sub("[, ']", "", word)), np.nan, values)
    is_huge = (values > np.float64(_LARGEST)) | (values < np.float64(-_LARGEST))
    for place in np.argwhere(is_huge)[:1]:
        complaint = "is too large to compute with; correct it, or empty the cell"
        raise column.fault(place[0], values[tuple(place)], complaint)
    return np.asarray(values)


def _parse(column: Column, text: Cells, advice: str) -> Array:
    mark = column.table.decimal or _mark_of(column, text)
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))
    is_stray = ~_matches(text, _NUMBER[mark]) & text.is_valid().to_numpy(zero_copy_only=False)
    for place in np.flatnonzero(is_stray)[:1]:
        if re.match(_ANY_NUMBER, value := text[place].as_py()):
            complaint = f"does not have the file's decimal mark, {mark!r}; correct it"
        else:
            complaint = "is not a plain number; correct it, or list it with --missing"
        raise column.fault(place, value, complaint + advice)
    text = pc.replace_substring_regex(text, "[, ']" if mark == "." else "[. ']", "")
    text = pc.replace_substring(text, ",", ".")
    return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _mark_of(column: Column, text: Cells) -> str:
    """For a file whose first rows did not show it."""
    # Where commas separate cells, a point that groups digits is unheard of.
    marks = "," if column.table.separator == "," else ".,"
    if not _matches(text, f"[{marks}]").any():
        return "."
    if mark := decimal_mark(text):
        return mark
    for place in np.flatnonzero(_matches(text, rf"^[+-]?\d{{1,3}}[{marks}]\d{{3}}$"))[:1]:
        complaint = "may be a fraction or thousands; pass --decimal point or --decimal comma"
        raise column.fault(place, text[place].as_py(), complaint)
    return "."


def dates(column: Column, spelling: Spelling, advice: str = "") -> Array:
    """As days since 1970. A time with no zone is taken as UTC."""
    encoded = _filled(_text(column), spelling).fill_null("").dictionary_encode()
    codes, days = encoded.indices.to_numpy(), []
    for code, text in enumerate(encoded.dictionary.to_pylist()):
        if (moment := _moment(text, spelling.date_format)) is not None:
            days.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400)
        elif not text:
            days.append(np.nan)
        else:
            example = "%m/%d/%Y" if spelling.date_format == "%d/%m/%Y" else "%d/%m/%Y"
            complaint = (
                f"is not a date like 2024-01-31; give its form, as in --date-format {example}"
            )
            raise column.fault(int((codes == code).argmax()), text, complaint + advice)
    return np.asarray(np.take(days, codes))


def _moment(text: str, date_format: str | None) -> datetime | None:
    with contextlib.suppress(ValueError, re.error):
        if date_format:
            return datetime.strptime(text, date_format)
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    return None


def texts(column: Column) -> tuple[list[str], Array]:
    """The different texts as they are spelled, and for each cell its place among them."""
    encoded = _text(column).fill_null("").dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _text(column: Column) -> Cells:
    if isinstance(column.cells, np.ndarray):
        raise column.fault(0, column.cells[0].ravel(), "is several values, where one is needed")
    return column.cells.cast(pa.string())


def _filled(text: Cells, spelling: Spelling) -> Cells:
    """Tidied, and null where a number or date is missing."""
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        text = pc.utf8_normalize(text, "NFKC")
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        text = pc.replace_substring(text, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = pc.ascii_trim_whitespace(text)
    words = pa.array(["", *spelling.missing, *_NO_NUMBER], pa.string())
    is_missing = pc.is_in(pc.utf8_lower(text), words)
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def _matches(text: Cells, pattern: str) -> Array:
    found = pc.match_substring_regex(text, pattern).fill_null(False)
    return np.asarray(found.to_numpy(zero_copy_only=False))

"""Parsing cells as numbers, dates and categories, in the many ways that people spell them."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.tabular.formats.table import Cells, Column, fold, tidy

FEW = 20  # A column with at most this many distinct values may be categories, even if numeric.
LONG = 1e14  # From this size, a float cannot safely tell neighbouring whole numbers apart.
_LARGEST = 1e100  # The largest magnitude that is accepted. Its square is still finite.
_SAMPLE = 10_000
_FEW_ROWS = 200  # A sample of this size is enough to tell what form most cells have.
_NO_NUMBER = "none", "nan", "nat", "-", "--", "."  # Missing as numbers, but not as categories.


def _number(mark: str, group: str) -> str:
    """Makes the pattern of a number with this decimal `mark` and this thousands separator."""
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
    r"|^(19|20)\d{6}T\d{4}"
)
# These formats are only suggested, never assumed: 01/02/2024 may be in January or in February.
_DAYS = "%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y", "%d/%b/%Y", "%d/%b/%y"
_DATE_FORMATS = [
    f"{day}{time}"
    for day in [x.replace("/", mark) for x in _DAYS for mark in "/.- "]
    + ["%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"]
    for time in ("", " %H:%M", " %H:%M:%S", " %H:%M:%S %Z", " %I:%M %p", " %I:%M:%S %p")
]


@dataclass(frozen=True)
class Spelling:
    """The user's rules for reading cells. A model stores them, to read new files in the same way.

    Attributes:
        missing: The case-folded words that mean "no value".
        given: The words of `missing` that the current command named. They are never labels.
    """

    missing: tuple[str, ...] = "na", "n/a", "#n/a", "<na>", "nan", "null", "?"
    date_format: str | None = None
    match_case: bool = False
    given: tuple[str, ...] = field(default=(), compare=False)

    def key(self, text: str) -> str:
        """Returns a key that is the same for all spellings of a category; "" if it is missing."""
        if (folded := fold(text)) in self.missing:
            return ""
        return _without_zeros(tidy(text) if self.match_case else folded)

    def exact(self, text: str) -> str:
        """Returns the key of a category whose case counts, or that looks like a missing value."""
        return "" if self.given and fold(text) in self.given else _without_zeros(tidy(text))


def _without_zeros(text: str) -> str:
    """Drops a fraction of zeros from a whole number, so that 7.0 and 7 are one category."""
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", text)) else text


def decimal_mark(text: Cells) -> str | None:
    """Infers the decimal mark by a vote of the unambiguous numbers: 1,5 is one, 1,234 is not."""
    text = pc.utf8_trim_whitespace(text)
    lead = int(matches(text, _NUMBER["."]).sum()) - int(matches(text, _NUMBER[","]).sum())
    return "." if lead > 0 else "," if lead else None


def kind_of(column: Column, spelling: Spelling) -> str:
    """Classifies a column by most of its cells: "array", "number", "date", "code" or "text".

    A code is a number that is not a quantity, such as 007 or an account number.
    """
    if isinstance(column.cells, np.ndarray):
        return "array"
    if column.table.version > 1 and _are_long_codes(column, spelling):
        return "code"
    if column.cells.type != pa.string():
        return "number"
    text = _filled(column.cells, spelling).drop_null()
    if len(text) > _SAMPLE:
        text = text.take(np.random.default_rng(0).integers(len(text), size=_SAMPLE))
    if not len(text):
        return "text"
    is_number = matches(text, _ANY_NUMBER)
    if is_number.mean() < 0.5 and matches(text, _DATE).mean() > 0.5:
        return "date"
    if matches(text, r"^0\d+$").any() and matches(text, r"^\d+$").mean() > 0.5:
        return "code"
    words, amounts = (len(text.filter(chosen).unique()) for chosen in (~is_number, is_number))
    if words <= FEW:
        return "number" if is_number.mean() >= 0.5 or amounts > FEW else "text"
    # Many amounts like $5 or 5 kg are numbers too, and reading them will say what is wrong.
    return "number" if (is_number | matches(text, _WITH_UNIT)).mean() > 0.9 else "text"


def _are_long_codes(column: Column, spelling: Spelling) -> bool:
    """Whether a column repeats long whole numbers, such as accounts, whose last digits count."""
    if column.cells.type == pa.string() and _longest(column.cells) < 15:
        return False
    texts = sample(column, spelling)
    whole = [found[1] for text in texts if (found := re.fullmatch(r"[+-]?(\d+)(\.0+)?", text))]
    long = [digits for digits in whole if len(digits) >= 15]
    if len(whole) <= 0.9 * len(texts) or all(x.endswith("000") for x in long):  # Timestamps.
        return False
    return 2 * len(column.cells.unique()) <= len(column.cells)


def _longest(text: Cells) -> int:
    return pc.max(pc.binary_length(text)).as_py() or 0


def sample(column: Column, spelling: Spelling) -> list[str]:
    """Samples up to 200 cells that are not missing, as shortened text. An array gives none."""
    if isinstance(text := column.cells, np.ndarray):
        return []
    if len(text) > _FEW_ROWS:
        is_text = text.type == pa.string()
        is_filled = pc.cast(pc.binary_length(text), pa.bool_()) if is_text else text.is_valid()
        places = pc.indices_nonzero(is_filled).to_numpy()
        size = min(len(places), _FEW_ROWS)
        text = text.take(np.random.default_rng(0).choice(places, size, replace=False))
    missing = {"", *spelling.missing, *_NO_NUMBER}
    texts = text.drop_null().cast(pa.string()).to_numpy(zero_copy_only=False)
    return [start for x in texts if (start := x.strip()[:500]).lower() not in missing]


def matching_fraction(texts: list[str], pattern: str) -> float:
    """Returns the fraction of `texts` in which a regular expression is found."""
    return sum(map(bool, map(re.compile(pattern).search, texts))) / max(len(texts), 1)


def readable_numbers(column: Column, spelling: Spelling) -> Array | None:
    """Parses numbers leniently: other cells become NaN. Gives `None` unless most are numbers."""
    with contextlib.suppress(InvalidArgumentError):
        if not isinstance(column.cells, np.ndarray) and column.cells.type == pa.string():
            if matching_fraction([*map(tidy, sample(column, spelling))], _ANY_NUMBER) <= 0.5:
                return None
            with contextlib.suppress(pa.ArrowInvalid):  # Most files need no tidying.
                if column.table.decimal == ".":
                    return numbers(column._replace(cells=column.cells.cast(pa.float64())), spelling)
            text = _filled(column.cells, spelling)
            column = column._replace(cells=pc.if_else(matches(text, _ANY_NUMBER), text, None))
        return numbers(column, spelling)
    return None


def numbers(column: Column, spelling: Spelling, advice: str = "") -> Array:
    """Parses a column as float64, with NaN for a missing value. An array keeps its own dtype.

    A cell that is not a number raises an error, which ends with `advice`.
    """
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
    is_stray = ~matches(text, _NUMBER[mark]) & text.is_valid().to_numpy(zero_copy_only=False)
    for place in np.flatnonzero(is_stray)[:1]:
        if re.match(_ANY_NUMBER, value := text[place].as_py()):
            complaint = f"does not have the file's decimal mark, {mark!r}; correct it"
        elif matches(text[place : place + 1], _WITH_UNIT)[0]:
            complaint = "is not a plain number; remove the unit or sign from the column's cells"
        else:
            complaint = "is not a plain number; correct it, or list it with --missing"
        raise column.fault(place, value, complaint + advice)
    text = pc.replace_substring_regex(text, "[, ']" if mark == "." else "[. ']", "")
    text = pc.replace_substring(text, ",", ".")
    return np.asarray(text.cast(pa.float64()).to_numpy(zero_copy_only=False))


def _mark_of(column: Column, text: Cells) -> str:
    """Infers a column's decimal mark, for a file whose first rows did not show the mark."""
    # Where commas separate cells, a point that groups digits is unheard of.
    marks = "," if column.table.separator == "," else ".,"
    if not matches(text, f"[{marks}]").any():
        return "."
    if mark := decimal_mark(text):
        return mark
    for place in np.flatnonzero(matches(text, rf"^[+-]?\d{{1,3}}[{marks}]\d{{3}}$"))[:1]:
        complaint = "may be a fraction or thousands; pass --decimal point or --decimal comma"
        raise column.fault(place, text[place].as_py(), complaint)
    return "."


def dates(column: Column, spelling: Spelling, advice: str = "") -> Array:
    """Parses a column of dates as days since 1970. A time with no zone is taken as UTC."""
    encoded = _filled(_text(column), spelling).fill_null("").dictionary_encode()
    codes, days = encoded.indices.to_numpy(), []
    for code, text in enumerate(spelled := encoded.dictionary.to_pylist()):
        if (moment := _moment(text, spelling.date_format)) is not None:
            days.append(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400)
        elif not text:
            days.append(np.nan)
        else:
            complaint = f"is not a date like 2024-01-31; {_date_advice(text, spelled, spelling)}"
            raise column.fault(int((codes == code).argmax()), text, complaint + advice)
    return np.asarray(np.take(days, codes))


def _date_advice(text: str, spelled: list[str], spelling: Spelling) -> str:
    """Advises on an unreadable date, suggesting only formats that also read the other dates."""
    others = [x for x in spelled[:: 1 + len(spelled) // 2000] if re.search(_DATE, x)]
    readings: dict[object, str] = {}  # Formats such as %b and %B may agree.
    for form in (form for form in _DATE_FORMATS if _moment(text, form)):
        if all(moments := tuple(_moment(x, form) for x in others)):
            readings.setdefault(moments, f"--date-format {form!r}")
    flags = " or ".join(readings.values())
    if spelling.date_format:
        if flags:
            return f"pass {flags} if all of the file's dates are so, or write them in one form"
        return f"correct it to fit --date-format {spelling.date_format!r}"
    if flags:
        return f"pass {flags}" + ", whichever it means" * (len(readings) > 1)
    return "correct it, or give the form of the column's dates in --date-format"


def _moment(text: str, date_format: str | None) -> datetime | None:
    with contextlib.suppress(ValueError, re.error):
        if date_format:
            return datetime.strptime(text, date_format)
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    return None


def texts(column: Column) -> tuple[list[str], Array]:
    """Returns the distinct texts as they are spelled, and each cell's index among them."""
    encoded = _text(column).fill_null("").dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def single(column: Column) -> Cells:
    """Returns the column's cells, which must hold one value each."""
    if isinstance(column.cells, np.ndarray):
        raise column.fault(0, column.cells[0].ravel(), "is several values, where one is needed")
    return column.cells


def _text(column: Column) -> Cells:
    return single(column).cast(pa.string())


def _filled(text: Cells, spelling: Spelling) -> Cells:
    """Normalises and trims numbers or dates, and makes the missing ones null."""
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        text = pc.utf8_normalize(text, "NFKC")
        text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
        text = pc.replace_substring(text, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = pc.ascii_trim_whitespace(text)
    words = pa.array(["", *spelling.missing, *_NO_NUMBER], pa.string())
    is_missing = pc.is_in(pc.utf8_lower(text), words)
    return pc.if_else(is_missing, None, text) if is_missing.true_count else text


def matches(text: Cells, pattern: str) -> Array:
    """Returns a mask of the texts in which the RE2 `pattern` is found."""
    found = pc.match_substring_regex(text, pattern).fill_null(False)
    return np.asarray(found.to_numpy(zero_copy_only=False))

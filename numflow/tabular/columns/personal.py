"""Recognising personal identifiers, which a model must neither learn nor store by default."""

from __future__ import annotations

import re

from numflow.tabular.columns import cells
from numflow.tabular.formats.table import words

_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMS = {
    "e-mail address": r"[^\s@]@[^\s@]+\.[^\W\d]{2}",
    "international phone number": r"^\+[1-9](\d{8,14}|\d{0,2}[ (-]([ ()./-]*\d){7,13})$",
    "North American phone number": r"^(1[ .-])?\(?\d{3}(\) ?|[ .-])\d{3}[ .-]\d{4}(\s*x\d+)?$",
    "national phone number": r"^\(?0\d{2,4}\)?[ /-]\d{3,4}[ -]?\d{3,4}$|^0\d( \d\d){4}$",
    "social security number": r"^\d{3}-\d\d-\d{4}$",
    "IBAN": r"^[a-z]{2}\d\d ?[a-z\d]{4}( ?\d){7}( ?[a-z\d]){0,19}$",
    "grouped card number": r"^\d{4}([ -]\d{4}){3}$",
    "IPv4 address": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
    "IPv6 address": r"^[\da-f]{1,4}(:[\da-f]{1,4})*::[\da-f:]*$|^([\da-f]{1,4}:){7}[\da-f]{1,4}$",
    "MAC address": r"^([\da-f]{2}[:-]){5}[\da-f]{2}$",
}
_ANY_FORM = "(?i)" + "|".join(_FORMS.values())
_PEOPLE = "user|customer|client|patient|employee|student|member|contact|person"
# Identifiers with no form of their own. The words of the column's name must end with the key, and
# most cells must match the value, since a column named `phone` may also hold yes and no.
_BY_NAME = {
    r"((tele|cell ?)?phone|tel|mobile|fax|ssn|social security|passport|iban|credit card|"
    r"(national|tax) id)( ?(number|num|no|nr))?|(card|account|licen[cs]e) ?(number|num|no|nr)": (
        r"^\D*(\d[ ()/-]*){6,}[^\W\d]?(\.0)?$"
    ),
    rf"(first|last|full|given|family|middle|maiden|sur|{_PEOPLE}) ?name": r"[^\W\d]{2}",
    r"address( line)?( ?1)?": r"^(?=.*\d)(?=.* )(?=.*[^\W\d]{2})",
}


def has_personal_form(text: str) -> bool:
    """Whether the text is or contains an e-mail address, a phone number or the like."""
    return bool(re.search(_ANY_FORM, text))


def is_personal(name: str, texts: list[str]) -> bool:
    """Whether most of a column's cells, of which `texts` are a sample, identify people."""
    forms = [form for key, form in _BY_NAME.items() if re.search(rf"\b({key})$", words(name))]
    if cells.matching_fraction(texts, "|".join([_ANY_FORM, *forms])) > 0.5:
        return True
    is_card = cells.matching_fraction(texts, r"^[2-6]\d{14,15}$") > 0.5
    return is_card and sum(map(_passes_luhn, set(texts))) > 0.8 * len(set(texts))


def _passes_luhn(text: str) -> bool:
    """Whether the text ends with the check digit of a payment card's number."""
    digits = [int(x) for x in reversed(text) if x.isdecimal()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * x, 10)) for x in digits[1::2])) % 10 == 0

"""Finding the back end for a device name, such as "cpu" or "cuda:1".

A back end registers itself when its `Backend` subclass is defined. If a name's back end is not
registered yet, its module is imported: a built-in one, or the one that an installed package names
in the entry-point group `numflow.backends`.
"""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any

# Imported with numflow, so that upgrading numflow under a running process cannot mix two versions.
import numflow.backends.cpu.backend  # noqa: F401
from numflow import discovery
from numflow.backends.interface import BACKENDS, Backend
from numflow.errors import InvalidArgumentError, UnavailableError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_ON_DEMAND = {"cuda": "numflow.backends.cuda.backend"}  # Only its users pay for the import.
_BUILT_IN = "cpu", *_ON_DEMAND


def find(name: Any) -> Backend:
    """The back end for a device name. This opens no hardware, so the process may still fork."""
    if isinstance(name, str):
        kind = re.split(r"[:+]", name)[0]
        if kind not in BACKENDS:
            _import_backend(kind)
        if kind in BACKENDS and re.fullmatch(BACKENDS[kind].suffix, name.removeprefix(kind)):
            return BACKENDS[kind](name)
    others = sorted({*BACKENDS, *_installed()} - {*_BUILT_IN})
    raise InvalidArgumentError(
        f"There is no device {name!r}; use one like 'cpu', 'cuda', 'cuda:1' or 'cuda+tf32'."
        + (f" Other back ends: {', '.join(others)}." if others else "")
    )


def _installed() -> dict[str, EntryPoint]:
    entries = discovery.entry_points("numflow.backends") if discovery.is_on() else ()
    return {entry.name: entry for entry in entries}


def _import_backend(kind: str) -> None:
    if kind in _ON_DEMAND:
        importlib.import_module(_ON_DEMAND[kind])
    elif entry := _installed().get(kind):
        what = f"The back end {kind!r} ({entry.value})"
        try:
            entry.load()
        except Exception as error:
            raise UnavailableError(f"{what} failed to load: {error!r}") from error
        if kind not in BACKENDS:
            raise UnavailableError(f"{what} defines no subclass of Backend with kind={kind!r}.")

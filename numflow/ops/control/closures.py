"""Finds the values that a user's function reads from outside, which Numba compiles as constants."""

from __future__ import annotations

import contextlib
import dis
import hashlib
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np


def outside_values(function: FunctionType) -> dict[str, object]:
    """A comparable summary of each global, closure variable or module attribute `function` names.

    The values that the Numba functions it calls read are included too, under dotted names.
    """
    found: dict[str, object] = {}
    seen: set[object] = set()

    def visit(path: str, value: Any, names: set[str]) -> None:
        if isinstance(value, ModuleType):
            if (value, frozenset(names)) not in seen:
                seen.add((value, frozenset(names)))
                for name in sorted(names & vars(value).keys()):
                    visit(f"{path}.{name}", vars(value)[name], names)
        elif isinstance(callee := getattr(value, "py_func", None), FunctionType):
            found[path] = callee.__code__
            enter(f"{path}.", callee)
        elif (data := _as_data(value)) is not None:
            found[path] = data

    def enter(prefix: str, f: FunctionType) -> None:
        if f not in seen:
            seen.add(f)
            lines = list(_instructions(f.__code__))
            names = {x.argval for x in lines if x.opname in ("LOAD_ATTR", "LOAD_METHOD")}
            for name in filter(f.__globals__.__contains__, globals_read(f.__code__)):
                visit(prefix + name, f.__globals__[name], names)
            for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # It has no value yet.
                    visit(prefix + name, cell.cell_contents, names)

    enter("", function)
    return found


def globals_read(code: CodeType) -> list[str]:
    """The global and built-in names that `code`, or a function nested in it, loads; in order."""
    return sorted({x.argval for x in _instructions(code) if x.opname == "LOAD_GLOBAL"})


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _as_data(value: Any) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, tuple):
        return tuple(map(_as_data, value))
    return repr(value) if isinstance(value, int | float | complex | str | np.generic) else None

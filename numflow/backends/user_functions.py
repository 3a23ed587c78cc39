"""Compiling a user's function, and the Numba functions that it calls, with numflow's own options.

The user's options could bring a stale cache, fast-math or a second pool of threads into a run.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph.dtypes import BOOL, casts_within_kind
from numflow.ops.control.custom import Variant


def code_in(code: CodeType) -> Iterator[CodeType]:
    """Yields `code`, and the code of the functions that are nested in it."""
    yield code
    for inner in code.co_consts:
        yield from code_in(inner) if isinstance(inner, CodeType) else ()


def rebuilt(function: FunctionType, jit: Callable[[FunctionType], Any]) -> Any:
    """Applies `jit` to a copy of `function`, and to copies of the Numba functions that it calls."""
    done: dict[FunctionType, Any] = {}

    def swap(value: Any) -> Any:
        # A Numba function with declared types must keep them, so it is not copied. Numba has no
        # public way to tell.
        is_lazy = getattr(value, "_can_compile", False) is True and not value.locals
        return copy(value.py_func) if is_lazy else value

    def copy(old: FunctionType) -> Any:
        if old not in done:
            scope, closure = dict(old.__globals__), old.__closure__ or ()
            cells = tuple(CellType(cell.cell_contents) for cell in closure)
            done[old] = jit(FunctionType(old.__code__, scope, None, old.__defaults__, cells))
            names = {name for code in code_in(old.__code__) for name in code.co_names}
            scope.update({name: swap(scope[name]) for name in names & scope.keys()})
            for cell in cells:
                cell.cell_contents = swap(cell.cell_contents)
        return done[old]

    return copy(function)


class Copied:
    """A copy of a function that is not compiled yet. `rebuilt` takes it for a Numba function."""

    _can_compile, locals = True, ()

    def __init__(self, function: FunctionType) -> None:
        self.py_func = function


def copied(variant: Variant, device: str) -> Copied:
    """The variant's function and its callees, with the globals and closures that they have now.

    If its code comes from the cache, it may still need compiling later, when those have changed.
    """
    try:
        function: Copied = rebuilt(variant.function, Copied)
    except (TypeError, ValueError) as error:
        raise refusal(variant, device, error) from None
    return function


def refusal(variant: Variant, device: str, reason: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"The custom op {variant.name} cannot be compiled for {device}: {str(reason).strip()}"
        f"\n  first used at {variant.origin}"
    )


def argument_types(variant: Variant, types: Any) -> tuple[Any, ...]:
    """The types of the function's arguments. `types` is Numba's module or numba-cuda's."""
    given = variant.inputs if variant.ranks is None else (*variant.inputs, variant.result)
    numbers = [types.boolean if dtype == BOOL else getattr(types, dtype.name) for dtype in given]
    if variant.ranks is None:
        return tuple(numbers)
    pairs = enumerate(zip(numbers, variant.ranks, strict=True), 1)
    return tuple(types.Array(*pair, "C", readonly=i < len(given)) for i, pair in pairs)


def check_result(variant: Variant, returned: Any) -> None:
    """Raises `TypeError` unless the return type that Numba inferred suits the op."""
    name = str(getattr(returned, "literal_type", returned))
    if variant.ranks is not None:
        if name != "none":
            raise TypeError(f"it must fill its last argument and return nothing, not {name}.")
    elif not re.fullmatch(r"bool|(float|u?int)\d+", name):
        raise TypeError(f"it must return one real number, not {name}.")
    elif not casts_within_kind(np.dtype(name), variant.result):
        raise TypeError(f"it returns {name}, not {variant.result}; cast, or give it a dtype.")

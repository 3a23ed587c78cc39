"""Variables and control flow in a kernel's Python source, as the shared renderer asks for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from numflow.backends.cuda.codegen.source import SourceBuilder
from numflow.graph.dtypes import BOOL, DType


def _operator(form: str) -> Any:
    return lambda *operands: Expression(form.format(*operands))


class Expression:
    """The source of a value. Its operators give the source of their results."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    __add__, __sub__, __rsub__ = map(_operator, ("({} + {})", "({} - {})", "({1} - {0})"))
    __and__, __rshift__, __invert__ = map(_operator, ("({} & {})", "({} >> {})", "(~{})"))
    __gt__, __ne__, __floordiv__ = map(_operator, ("({} > {})", "({} != {})", "quotient({}, {})"))


class Local:
    """A variable, or an element of an array. An array holds booleans as bytes."""

    def __init__(self, code: SourceBuilder, target: str, element: DType | None = None) -> None:
        self._code, self._target = code, target
        self._is_byte = element is not None and element == BOOL

    def get(self) -> Expression:
        return Expression(f"({self._target} != 0)" if self._is_byte else self._target)

    def set(self, value: object) -> None:
        self._code.line(f"{self._target} = {f'uint8({value})' if self._is_byte else value}")


class Registers:
    """One of a few variables, chosen at run time. An array would be in slow local memory."""

    def __init__(self, code: SourceBuilder, names: list[str], position: object) -> None:
        self._code, self._names, self._position = code, names, position

    def get(self) -> Expression:
        chosen = self._names[0]
        for i, name in enumerate(self._names[1:], 1):
            chosen = f"select({self._position} == {i}, {name}, {chosen})"
        return Expression(chosen)

    def set(self, value: object) -> None:
        for i, name in enumerate(self._names):
            self._code.line(f"{name} = select({self._position} == {i}, {value}, {name})")


class SourceFlow:
    """The `ControlFlow` of a `SourceBuilder`."""

    def __init__(self, code: SourceBuilder) -> None:
        self._code = code

    def cell(self, initial: object) -> Local:
        (cell := Local(self._code, self._code.name())).set(initial)
        return cell

    @contextlib.contextmanager
    def range(self, *bounds: object) -> Iterator[Expression]:
        with self._code.range(*bounds) as name:
            yield Expression(name)

    def when(self, condition: Expression) -> contextlib.AbstractContextManager[None]:
        return self._code.under(f"if {condition}")

    def repeat_while(
        self, condition: Callable[[], Expression]
    ) -> contextlib.AbstractContextManager[None]:
        return self._code.under(f"while {condition()}")

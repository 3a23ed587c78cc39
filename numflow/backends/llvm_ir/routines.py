"""Rendering a scalar function's `Routine` as LLVM IR, on scalars or on vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numflow.backends.llvm_ir.values import Value, align, constant, fma, select
from numflow.graph.scalar import Routine

# Computes a primitive whose arguments and result are floats of one dtype.
FloatPrimitive = Callable[..., Value]


def llvm_float(primitive: str, first: Value, *others: Value) -> Value:
    """A `FloatPrimitive` that uses LLVM's own instructions."""
    if primitive == "fma":
        return fma(first, *others)
    function = getattr(operator, primitive, None) if primitive != "pow" else None
    return function(first, *others) if function else first.intrinsic(primitive, *others)


def render(
    routine: Routine, arguments: Sequence[Value], floats: FloatPrimitive = llvm_float
) -> Value:
    """Emits `routine`, and returns its result, which has one lane if all the arguments do.

    `floats(primitive, *arguments)` lets a device spell floating-point arithmetic in its own way.
    """
    values = align(*arguments)
    builder, lanes, loops = values[0].builder, values[0].lanes, list[_Loop]()
    for primitive, name, numbers, literal in routine.steps[len(values) :]:
        dtype, inputs = np.dtype(name), [values[i] for i in numbers]
        match primitive:
            case "literal":
                result = constant(builder, literal, dtype, lanes)
            case "select":
                result = select(*inputs)
            case "convert":
                result = inputs[0].astype(dtype)
            case "bits":
                result = inputs[0].bits_as(dtype)
            case "loop":
                loops.append(_Loop(inputs))
                result = inputs[0]
            case "carried":
                result = next(loops[-1].unread)
            case "end":
                loops.pop().end(inputs)
                result = inputs[0]
            case _ if dtype.kind == "f":
                result = floats(primitive, *inputs)
            case _:
                result = getattr(operator, primitive)(*inputs)
        values.append(result)
    return values[routine.result]


class _Loop:
    """A loop whose body is being emitted. The first carried value says which lanes go on."""

    def __init__(self, initial: Sequence[Value]) -> None:
        self._builder: Any = initial[0].builder
        builder, before = self._builder, self._builder.block
        self._test, body, self._done = (builder.append_basic_block() for _ in range(3))
        builder.branch(self._test)
        builder.position_at_end(self._test)
        self._carried = [x.wrap(builder.phi(x.ir.type)) for x in initial]
        for carried, x in zip(self._carried, initial, strict=True):
            carried.ir.add_incoming(x.ir, before)
        builder.cbranch(self._carried[0].any().ir, body, self._done)
        builder.position_at_end(body)
        self.unread = iter(self._carried)

    def end(self, results: Sequence[Value]) -> None:
        for carried, x in zip(self._carried, results, strict=True):
            carried.ir.add_incoming(select(self._carried[0], x, carried).ir, self._builder.block)
        self._builder.branch(self._test)
        self._builder.position_at_end(self._done)

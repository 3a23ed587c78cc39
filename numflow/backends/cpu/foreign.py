"""Calling a user's function from a kernel.

Each process compiles the function anew, and a cached kernel knows it only by a symbol or an
address. So no edit to the function, or to what it calls, can meet stale code.
"""

from __future__ import annotations

import hashlib
import os
import threading
from typing import Any, NamedTuple

from llvmlite import binding, ir

from numflow.backends.cpu.code import WORD, Code
from numflow.backends.cpu.values import Value, align, call_external, llvm_type
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.tensor import Tensor
from numflow.ops import custom

SLOT_BYTES = 16 * WORD  # The most lanes, of the widest dtype.

COMPILING = threading.RLock()
# A child must not inherit a half-made kernel, or Numba's lock held by a thread that is gone.
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)
_compiled: dict[str, Any] = {}


def _symbol(variant: custom.Variant) -> str:
    return f"numflow_{hashlib.sha256(variant.name.encode()).hexdigest()[:32]}"


def _address(variant: custom.Variant) -> int:
    with COMPILING:
        if variant.name not in _compiled:
            from numflow.backends.cpu import foreign_jit  # Only now is Numba needed.

            function = foreign_jit.compile_variant(variant)
            binding.add_symbol(_symbol(variant), function.address)
            _compiled[variant.name] = function
    return int(_compiled[variant.name].address)


def address(node: Tensor) -> int:
    return _address(custom.VARIANTS[node.op.name])


def link(kernel: Any) -> None:
    """Defines the symbols of the scalar functions that `kernel` calls."""
    for step in kernel.formula.steps if hasattr(kernel, "formula") else ():
        if step.function in custom.VARIANTS:
            _address(custom.VARIANTS[step.function])


def evaluate(code: Code, function: str, arguments: list[Value], count: Value | None) -> Value:
    """A vector of results, or whether each came without an exception.

    The function gets a count of lanes and some stack, with a slot for each input, for the results,
    and for which lanes raised. It never sees the lanes from `count` on: it might not return.
    """
    variant, arguments = custom.VARIANTS[function], align(*arguments)
    inputs, lanes = arguments[-len(variant.inputs) :], arguments[0].lanes
    space = code.reserve((len(inputs) + 2) * SLOT_BYTES)
    results = space + len(inputs) * SLOT_BYTES
    used = code.constant(lanes) if count is None or lanes == 1 else count

    def call() -> None:
        for i, value in enumerate((*inputs, code.constant(0, variant.result, lanes))):
            code.store(space + i * SLOT_BYTES, value)
        call_external(code.builder, _symbol(variant), ir.VoidType(), used.ir, space.ir)

    if not function.endswith(custom.RETURNS):
        call()
        return code.load(results, variant.result, lanes)
    y, ok = arguments[0], code.cell(code.constant(True, BOOL, lanes))
    with code.when((y != y if y.dtype.kind == "f" else y == variant.suspect).any(), likely=False):
        call()
        ok.set(~code.load(results + SLOT_BYTES, BOOL, lanes))
    return ok.get()


class ArrayKernel(NamedTuple):
    """Table: 1, 1, the function, the address of the fault words, the number of the check, then the
    address and the sizes of each array. The function returns whether it raised.
    """

    def emit(self, code: Code) -> None:
        _, _, function, fault, number = code.read(5)
        word = llvm_type(INT64)
        pointer = code.pointer(function, ir.FunctionType(word, [word]))
        raised = number.wrap(code.builder.call(pointer, [(code.table + 5 * WORD).ir]))
        with code.when(raised != 0, likely=False):
            code.claim(fault, number)

"""Calling a user's function from a kernel.

A kernel knows the function only by a symbol or an address, so no edit to the function makes the
kernel stale. The function's own code is cached apart, if `function_keys.py` can give it a key.

Native code can only tell that the function raised. The kernel then calls back into Python, which
calls the function again on the same inputs to get the exception itself.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir

from numflow import _system
from numflow._memory import Array
from numflow.backends import cache, function_keys, user_functions
from numflow.backends.cpu.llvm import object_code
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value, align, call_external, llvm_type
from numflow.compiler.kernel import steps_of
from numflow.compiler.plan import Call, View
from numflow.compiler.plan import Value as PlanValue
from numflow.graph.dtypes import BOOL, INT64, DType
from numflow.ops.control import custom

SLOT_BYTES = 16 * WORD  # The most lanes, of the widest dtype.

COMPILING = threading.RLock()
# A child must not inherit a half-made kernel, or Numba's lock held by a thread that is gone.
_system.on_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
_compiled: dict[str, tuple[int, Any]] = {}  # For each variant, its address and its callback.
_loaded: dict[str, int] = {}  # The addresses of object code, by its key.
_kept: list[Any] = []  # The `cfunc`s that run where Numba has put them.
_exceptions: dict[int, dict[str, BaseException]] = {}  # By a program's fault address, then variant.


def suspect(dtype: DType) -> Any:
    """What a scalar function yields if it raises. It may yield that without raising too."""
    if dtype.kind == "f":
        return math.nan
    return True if dtype == BOOL else np.iinfo(dtype).max


def _symbol(variant: custom.Variant) -> str:
    return f"numflow_{hashlib.sha256(variant.name.encode()).hexdigest()[:32]}"


def _addresses(variant: custom.Variant) -> list[int]:
    with COMPILING:
        if variant.name not in _compiled:
            copy = user_functions.copied(variant, "the CPU")
            compiled = functools.cache(lambda: _jit().compile_function(variant, copy))
            address = _entry(variant, copy, compiled)
            callback = _Callback(functools.partial(_note_exception, variant, compiled))
            binding.add_symbol(_symbol(variant), address)
            binding.add_symbol(f"{_symbol(variant)}_raised", _address_of(callback))
            _compiled[variant.name] = address, callback
    address, callback = _compiled[variant.name]
    return [address, _address_of(callback)]


def _jit() -> Any:
    from numflow.backends.cpu.kernels import user_jit  # It imports Numba.

    return user_jit


def _entry(
    variant: custom.Variant, copy: user_functions.Copied, compiled: Callable[[], Any]
) -> int:
    """The address of the function's code, from the cache or by compiling."""
    digest, folder = function_keys.key_of(variant, copy), object_code.usable_folder()
    key = digest and object_code.key_for(digest)
    stored = cache.read(folder, key) if key and folder else None
    if key and (address := _loaded.get(key) or _load(key, stored)):
        return address
    _kept.append(
        entry := _jit().compile_entry(variant, compiled(), SLOT_BYTES, suspect(variant.result))
    )
    # Compiling may have imported an extension of Numba, or an array may have changed meanwhile.
    is_same = key and function_keys.key_of(variant, copy) == digest
    if key and is_same and (found := _jit().portable(entry, f"user_{key}")):
        stored = " ".join(found[0]).encode() + b"\0" + found[1]
        if address := _load(key, stored):  # So that this process runs what later ones will.
            if folder := object_code.usable_folder():
                cache.write(folder, key, stored)
            return address
    return int(entry.address)


def _load(key: str, stored: bytes | None) -> int | None:
    """Loads a cache entry, which is the symbols that it needs, a zero, and object code."""
    if not stored:
        return None
    names, _, code = stored.partition(b"\0")
    if not all(map(object_code.is_defined, needed := names.decode().split())):
        _jit().load_runtime()
        if not all(map(object_code.is_defined, needed)):
            return None
    _loaded[key] = object_code.load(f"user_{key}", code)
    return _loaded[key]


def _address_of(callback: Any) -> int:
    return ctypes.cast(callback, ctypes.c_void_p).value or 0


def addresses(node: PlanValue) -> list[int]:
    """The addresses of an array op's function, and of the callback for when that has raised."""
    return _addresses(custom.VARIANTS[node.op.name])


def is_in(call: Call[View]) -> bool:
    """Whether the call runs a user's function."""
    names = call.node.op.name, *(step.function for step in call.formula.instructions)
    return any(name in custom.VARIANTS for name in names)


def _array_at(address: int, shape: Any, dtype: DType) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(memory))


def _arguments(variant: custom.Variant, at: int, count: int) -> list[list[Any]]:
    """The arguments of each call that a kernel made: from its slots, or from its table."""
    if variant.ranks is None:
        slots = (_array_at(at + i * SLOT_BYTES, [count], t) for i, t in enumerate(variant.inputs))
        return list(map(list, zip(*slots, strict=True)))
    words = iter(_array_at(at, [len(variant.ranks) + sum(variant.ranks)], INT64).tolist())
    *inputs, out = (
        _array_at(next(words), [next(words) for _ in range(rank)], dtype)
        for dtype, rank in zip((*variant.inputs, variant.result), variant.ranks, strict=True)
    )
    for x in inputs:
        x.flags.writeable = False
    out[...] = 0
    return [[*inputs, out]]


def _note_exception(
    variant: custom.Variant, compiled: Callable[[], Any], fault: int, at: int, count: int
) -> None:
    try:
        with COMPILING:
            function = compiled()
        for arguments in _arguments(variant, at, count):
            function(*arguments)
    except BaseException as error:  # The frames of its traceback hold views of the kernel's stack.
        _exceptions.setdefault(fault, {})[variant.name] = error.with_traceback(None)


def take_exception(fault: int, check: PlanValue) -> BaseException | None:
    """The exception that failed `check`, if that is a custom op's, in the program of `fault`."""
    noted = _exceptions.pop(fault, {})
    variants = (custom.VARIANTS.get(x.op.name) for x in (check, *check.inputs[:1]))
    error = next((noted.get(variant.name) for variant in variants if variant), None)
    if isinstance(error, KeyboardInterrupt):
        raise error
    return error


def link(kernel: Any) -> None:
    """Defines the symbols of the scalar functions that `kernel` calls."""
    for step in steps_of(getattr(kernel, "body", ())):
        if step.function in custom.VARIANTS:
            _addresses(custom.VARIANTS[step.function])


def evaluate(
    code: Code, function: str, arguments: list[Value], count: Value | None, fault: Value
) -> Value:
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
    with code.when((y != y if y.dtype.kind == "f" else y == suspect(y.dtype)).any(), likely=False):
        code.store(results + SLOT_BYTES, code.constant(False, BOOL, lanes))
        call()
        raised = code.load(results + SLOT_BYTES, BOOL, lanes)
        ok.set(~raised)
        with code.when(raised.any() & (code.load(fault) == 0)):
            words = fault.ir, space.ir, used.ir
            call_external(code.builder, f"{_symbol(variant)}_raised", ir.VoidType(), *words)
    return ok.get()


class ArrayKernel(NamedTuple):
    """Table: 1, 1, the two `addresses`, the address of the fault words, the number of the check,
    then the address and the sizes of each array. The function returns whether it raised.
    """

    def emit(self, code: Code) -> None:
        _, _, function, callback, fault, number = code.read(6)
        word, arrays = llvm_type(INT64), code.table + 6 * WORD
        pointer = code.pointer(function, ir.FunctionType(word, [word]))
        raised = number.wrap(code.builder.call(pointer, [arrays.ir]))
        with code.when(raised != 0, likely=False), code.when(code.claim(fault, number)):
            pointer = code.pointer(callback, ir.FunctionType(ir.VoidType(), [word] * 3))
            code.builder.call(pointer, [fault.ir, arrays.ir, word(1)])

"""Floating-point primitives for which this processor has a faster form than LLVM's own."""

from __future__ import annotations

from llvmlite import ir

from numflow.backends.cpu.llvm import processor
from numflow.backends.llvm_ir.routines import llvm_float
from numflow.backends.llvm_ir.values import UINT32, Value, call_external, fma, greater
from numflow.graph.dtypes import FLOAT32

_SMALLEST = 2.0**-78  # Below this, the residual of a root could be flushed to zero.


def primitive(name: str, first: Value, *others: Value) -> Value:
    """Computes a primitive of floats, with the same bits as LLVM's instruction for it."""
    is_wide = (first.dtype, first.lanes) == (FLOAT32, 16) and processor.has("avx512f")
    return _root(first) if name == "sqrt" and is_wide else llvm_float(name, first, *others)


def _root(x: Value) -> Value:
    """The correctly rounded square root, from an estimate and multiply-adds (Markstein's method).

    The instruction takes twice as long as a division and blocks the divider, which Adam and its
    relatives need for a division too. It remains for numbers that are tiny, infinite or negative.
    """
    builder, zero = x.builder, x.like(0)
    arguments = greater(x, _SMALLEST).ir, zero.ir, ir.IntType(16)(-1)
    estimate = x.wrap(
        call_external(builder, "llvm.x86.avx512.rsqrt14.ps.512", x.ir.type, *arguments)
    )
    root, half = x * estimate, estimate * 0.5
    error = fma(-root, half, 0.5)
    root, half = fma(root, error, root), fma(half, error, half)
    root = fma(fma(-root, root, x), half, root)
    low, high = (x.like(bound).bits_as(UINT32) for bound in (_SMALLEST, float("inf")))
    is_outside = (x.bits_as(UINT32) - low >= high - low) & (x != 0)
    usual = builder.block
    with builder.if_then(is_outside.any().ir, likely=False):
        exact, rare = x.intrinsic("sqrt"), builder.block
        # Without this, LLVM would run the instruction in any case, and select.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
    result = builder.phi(x.ir.type)
    result.add_incoming(root.ir, usual)
    result.add_incoming(exact.ir, rare)
    return x.wrap(result)

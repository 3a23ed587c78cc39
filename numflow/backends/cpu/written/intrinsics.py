"""What written kernels need and Python cannot say, as Numba intrinsics."""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numflow._memory import ALIGNMENT
from numflow.backends.cpu.llvm import processor
from numflow.backends.cpu.llvm.builder import CACHE_LINE, Code
from numflow.backends.llvm_ir.values import lesser

BLOCK_BYTES = 512  # Enough for a vectorised loop, and few enough to overlap with the next loads.

_LINE = ir.VectorType(ir.IntType(64), ALIGNMENT // 8)


@intrinsic
def as_pointer(typing_context: Any, address: Any) -> Any:
    """An integer address as a pointer, from which `numba.carray` can make an array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


def _row_operation(adds: bool) -> Any:
    @intrinsic
    def operation(typing_context: Any, target: Any, source: Any, start: Any, stop: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            code, dtype = Code(builder, None, processor.vector_bytes()), np.dtype(target.dtype.name)
            arrays = (
                cgutils.create_struct_proxy(target)(context, builder, x) for x in arguments[:2]
            )
            to, origin = (code.table.wrap(builder.ptrtoint(x.data, ir.IntType(64))) for x in arrays)
            first, last = (code.table.wrap(x) * dtype.itemsize for x in arguments[2:])
            middle = first + ((last - first) & -code.vector_bytes)
            for *bounds, step in (first, middle, code.vector_bytes), (middle, last, dtype.itemsize):
                with code.range(*bounds, step) as at:
                    load = functools.partial(code.load, dtype=dtype, lanes=step // dtype.itemsize)
                    code.store(
                        to + at, load(to + at) + load(origin + at) if adds else load(origin + at)
                    )

        is_row = target == source == types.Array(target.dtype, 1, "C")
        return (types.void(target, source, types.intp, types.intp), emit) if is_row else None

    return operation


# `add_row(a, b, start, stop)` is `a[start:stop] += b[start:stop]`, and `copy_row` assigns. A loop
# does the same, but LLVM vectorises it for long rows, and takes twice as long for one of 16 floats.
add_row, copy_row = _row_operation(adds=True), _row_operation(adds=False)


@intrinsic
def prefetch_row(typing_context: Any, row: Any, start: Any, stop: Any) -> Any:
    """Starts to fetch `row[start:stop]`, or its beginning if it is long."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code, item = Code(builder, None, processor.vector_bytes()), row.dtype.bitwidth // 8
        data = cgutils.create_struct_proxy(row)(context, builder, arguments[0]).data
        origin = code.table.wrap(builder.ptrtoint(data, ir.IntType(64)))
        first, last = (origin + code.table.wrap(x) * item for x in arguments[1:])
        with code.range(first, lesser(last, first + BLOCK_BYTES), CACHE_LINE) as address:
            code.prefetch(address, level=2)

    return types.void(row, types.intp, types.intp), emit


@intrinsic
def stack_block(typing_context: Any) -> Any:
    """A pointer to `BLOCK_BYTES` on the calling function's stack, which start on a cache line."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            block = builder.alloca(ir.ArrayType(ir.IntType(8), BLOCK_BYTES))
        block.align = ALIGNMENT
        return builder.bitcast(block, context.get_value_type(types.voidptr))

    return types.voidptr(), emit


@intrinsic
def stream_block(typing_context: Any, target: Any, source: Any) -> Any:
    """Copies `BLOCK_BYTES` between two cache-aligned addresses, with non-temporal stores."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        hint = builder.module.add_metadata([ir.IntType(32)(1)])
        for offset in range(0, BLOCK_BYTES, ALIGNMENT):
            to, origin = (
                builder.inttoptr(builder.add(address, address.type(offset)), _LINE.as_pointer())
                for address in arguments
            )
            line = builder.load(origin, align=ALIGNMENT)
            builder.store(line, to, align=ALIGNMENT).set_metadata("nontemporal", hint)

    return types.void(types.intp, types.intp), emit


@intrinsic
def fence(typing_context: Any) -> Any:
    """Makes earlier non-temporal stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")

    return types.void(), emit

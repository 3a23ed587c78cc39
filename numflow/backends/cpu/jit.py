"""Compiling a kernel with Numba. Imported only when one is missing from the cache."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

from numflow.backends.cpu.code import Code


def compile_kernel(name: str, emit: Callable[[Code], None], vector_bytes: int) -> tuple[str, bytes]:
    """The symbol and object code of a `cfunc` whose body `emit` writes."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emit(Code(builder, arguments[0], vector_bytes))
        return context.get_dummy_value()

    body = intrinsic(lambda typing_context, table: (types.void(types.int64), lower))

    def kernel(table: int) -> None:
        body(table)

    kernel.__name__ = kernel.__qualname__ = name  # Symbols from different processes must differ.
    # Inlined, the body is seen not to raise, so the wrapper needs no symbol of Numba's runtime and
    # the code loads without it.
    compiled = numba.cfunc(types.void(types.int64), error_model="numpy", forceinline=True)(kernel)
    # Numba's own cache gets the object code this way; there is no public accessor.
    return compiled.native_name, compiled._library._get_compiled_object()

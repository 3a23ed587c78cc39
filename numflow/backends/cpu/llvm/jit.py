"""Compiling a generated kernel with Numba. This is imported only when one is not in the cache.

A generated kernel is not Python code. Numba compiles a stub, and the kernel's `emit` writes the
stub's body in LLVM IR that is already typed and vectorised.

The stub gets a Numba target of its own, for which this module subclasses Numba's internal classes.
The public `cfunc` would make a cold start at least half as long again: it loads all of Numba's
registries, and it hands out no object code, so each kernel would go through LLVM twice.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import (
    ccallback,
    codegen,
    compiler,
    compiler_machinery,
    cpu,
    typed_passes,
    typing,
    untyped_passes,
)
from numba.extending import lower_builtin, type_callable

from numflow.backends.cpu.llvm import machine_code
from numflow.backends.cpu.llvm.builder import Code

_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    typed_passes.NopythonTypeInference,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Optimises once, where Numba would three times, and keeps only the inlined body."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        [entry] = (f.name for f in self._final_module.functions if f.name.startswith("cfunc."))
        machine_code.optimize(self._final_module, entry, _context.is_tuned)

    def _finalize_final_module(self) -> None:
        """Only emits the code. Numba would load it too, with a callback that swallows Ctrl-C."""
        self.object_code = machine_code.emit(self._final_module)
        self._finalized = True


class _Codegen(codegen.JITCPUCodegen):  # type: ignore[misc]
    """Numba's code generator, with this module's library."""

    _library_class = _Library


class _Typing(typing.Context):  # type: ignore[misc]
    """Numba's typing context, without the registries that are slow to load."""

    def load_additional_registries(self) -> None:
        pass


class _Context(cpu.CPUContext):  # type: ignore[misc]
    """Numba's target context for kernels, without its registries and its runtime."""

    emit: Callable[[Any, Any], None]  # Writes the body of the kernel that is being compiled.
    is_tuned: bool  # What that kernel's `Code` said.

    def init(self) -> None:
        self.is32bit, self._internal_codegen = False, _Codegen("numflow")

    def load_additional_registries(self) -> None:
        pass

    def post_lowering(self, module: Any, library: Any) -> None:
        """Leaves out Numba's runtime, because a kernel allocates nothing."""

    def create_cfunc_wrapper(self, library: Any, function: Any, *_: Any) -> None:
        """Writes a wrapper without error handling, so that the kernel loads without Numba."""
        module, word = self.create_module("wrapper"), self.get_value_type(types.int64)
        signature = self.call_conv.get_function_type(function.restype, function.argtypes)
        body = ir.Function(module, signature, function.llvm_func_name)
        entry = ir.Function(
            module, ir.FunctionType(ir.VoidType(), [word]), function.llvm_cfunc_wrapper_name
        )
        builder = ir.IRBuilder(entry.append_basic_block())
        self.call_conv.call_function(builder, body, function.restype, function.argtypes, entry.args)
        builder.ret_void()
        library.add_ir_module(module)


class _Compiler(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's compiler, with only the passes that the stub needs."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("kernel")
        for step in _PASSES:
            passes.add_pass(step)
        passes.finalize()
        return [passes]


_context = _Context(_Typing())


class _CFunc(ccallback.CFunc):
    """Numba's `cfunc`, compiled for this module's target."""

    _targetdescr = SimpleNamespace(
        options=cpu.CPUTargetOptions,
        typing_context=_context.typing_context,
        target_context=_context,
    )


def _body(table: int) -> None:
    """Stands for the code that the kernel emits."""


type_callable(_body)(lambda context: lambda table: types.void)


@lower_builtin(_body, types.int64)  # type: ignore[untyped-decorator]
def _lower_body(context: _Context, builder: Any, signature: Any, arguments: Any) -> Any:
    context.emit(builder, arguments[0])
    return context.get_dummy_value()


def compile_kernel(name: str, emit: Callable[[Code], None], vector_bytes: int) -> tuple[str, bytes]:
    """Compiles a `cfunc` whose body `emit` writes, to (symbol, object code). Not thread-safe."""

    def kernel(table: int) -> None:
        _body(table)

    def write(builder: Any, table: Any) -> None:
        emit(code := Code(builder, table, vector_bytes))
        _context.is_tuned = code.is_tuned

    kernel.__name__ = kernel.__qualname__ = name  # Symbols from different processes must differ.
    _context.emit = write
    options = {"forceinline": True, "_nrt": False, "debug": False}
    compiled: Any = _CFunc(kernel, ((types.int64,), types.void), {}, options, _Compiler)
    compiled.compile()
    return compiled.native_name, compiled._library.object_code

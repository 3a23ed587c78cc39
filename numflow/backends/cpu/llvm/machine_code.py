"""From LLVM IR that Numba has made to object code that loads without Numba."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding

from numflow.backends.cpu.llvm import processor

_OPTIMIZATION_LEVEL = 3


@functools.cache
def _machine() -> Any:
    """LLVM's target: the processor that the cache key names, whatever Numba's settings."""
    name, features = processor.target()
    return binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
        name,
        features,
        _OPTIMIZATION_LEVEL,
        reloc="static" if processor.IS_X86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


def optimize(module: Any, entry: str) -> None:
    """Optimises `module`, and drops all that the function `entry` does not need."""
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name != entry and not value.name.startswith("llvm."):
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=_OPTIMIZATION_LEVEL)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = binding.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(module, passes)


def emit(module: Any) -> bytes:
    return bytes(_machine().emit_object(module))

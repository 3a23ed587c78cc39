"""From LLVM IR that Numba has made to object code that loads without Numba."""

from __future__ import annotations

import functools
from typing import Any

from llvmlite import binding

from numflow.backends.cpu.llvm import processor

_OPTIMIZATION_LEVEL = 3
_FEW_PASSES = (
    "always_inliner",
    "global_dead_code_eliminate",
    "sroa",
    "simplify_cfg",
    "new_gvn",
    "instruction_combine",
    "loop_rotate",
    "simplify_cfg",
)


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


def optimize(module: Any, entry: str, tuned: bool = False) -> None:
    """Optimises `module`, and drops all that the function `entry` does not need.

    A `tuned` module gets only a few passes, which take a quarter of the time.
    """
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name != entry and not value.name.startswith("llvm."):
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(speed_level=_OPTIMIZATION_LEVEL)
    options.loop_vectorization, options.slp_vectorization = True, False
    passes = binding.create_pass_builder(_machine(), options)
    manager = binding.create_new_module_pass_manager() if tuned else passes.getModulePassManager()
    for name in _FEW_PASSES if tuned else ():
        getattr(manager, f"add_{name}_pass")()
    manager.run(module, passes)


def emit(module: Any) -> bytes:
    return bytes(_machine().emit_object(module))

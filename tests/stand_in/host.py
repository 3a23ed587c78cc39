"""Runs the LLVM IR that Numba hands to NVVM, on this processor.

So types, casts, parameters and launch sizes are the GPU's own. Only libdevice's functions are
replaced, by the C library's.
"""

import ctypes
import re
from unittest import mock

from llvmlite import binding

from numflow.backends.cuda.codegen import jit, loader, user_call

_SPECIAL = {
    r"llvm\.nvvm\.read\.ptx\.sreg\.tid\.x": "stand_in_thread_index",
    r"llvm\.nvvm\.read\.ptx\.sreg\.ctaid\.x": "stand_in_block_index",
    r"llvm\.nvvm\.read\.ptx\.sreg\.ntid\.x": "stand_in_block_size",
    r"llvm\.nvvm\.read\.ptx\.sreg\.nctaid\.x": "stand_in_grid_size",
    r"llvm\.nvvm\.barrier0": "stand_in_barrier",
    r'call i32 @"?llvm\.nvvm\.read\.ptx\.sreg\.\w+\.[yz]"?\(\)': "add i32 0, 0",
    "__nv_": "stand_in_",
}
_LLVM_TYPES = {"int64": "i64", "float32": "float", "float64": "double"}
_machine_code = loader.machine_code


class Host:
    """Attributes:
    ptx: Of each kernel that has been loaded.
    """

    threads = 256

    def __init__(self, library):
        self._library, self._functions, self._engines, self.ptx = library, {}, [], {}
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()

    def machine_code(self, kernel, capability):
        """The real thing, which is watched as it compiles."""
        from numba.cuda.cudadrv import nvvm

        modules, texts, compile_ir = [], [], nvvm.compile_ir

        def watch(llvm_ir, **options):
            modules[:] = llvm_ir
            texts.append(compile_ir(llvm_ir, **options))
            return texts[-1]

        with mock.patch.object(nvvm, "compile_ir", watch):
            name, image = _machine_code(kernel, capability)
            if kernel not in self._functions:
                entry = name
                if not modules:  # It came from the cache.
                    user_call.define(kernel)
                    entry = jit.compile_ptx(kernel, "cached", capability)[0]
                self._functions[kernel] = self._load(kernel, entry, modules)
                self.ptx[kernel] = texts[-1].decode()
        return name, image

    def _load(self, kernel, entry, modules):
        kinds = [_LLVM_TYPES.get(kind, "ptr") for kind in kernel.types]
        loads = "".join(
            f"%at{i} = getelementptr ptr, ptr %all, i64 {i}\n%to{i} = load ptr, ptr %at{i}\n"
            f"%p{i} = load {kind}, ptr %to{i}\n"
            for i, kind in enumerate(kinds)
        )
        arguments = ", ".join(f"{kind} %p{i}" for i, kind in enumerate(kinds))
        whole = binding.parse_assembly(
            f"declare void @{entry}({', '.join(kinds)})\n"
            f"define void @unpack(ptr %all) {{\n{loads}"
            f"call void @{entry}({arguments})\nret void\n}}"
        )
        for text in modules:
            text = re.sub(r"(?m)^(target |!nvvm|@\"?llvm\.used).*$", "", text)
            for old, new in _SPECIAL.items():
                text = re.sub(old, new, text)
            for name in set(re.findall(r"stand_in_(\w+)", text)):
                function = ctypes.cast(getattr(self._library, name), ctypes.c_void_p)
                binding.add_symbol(f"stand_in_{name}", function.value)
            whole.link_in(binding.parse_assembly(text))
        target = binding.Target.from_triple(binding.get_process_triple())
        engine = binding.create_mcjit_compiler(whole, target.create_target_machine(opt=0, jit=True))
        engine.finalize_object()
        self._engines.append(engine)
        return ctypes.c_void_p(engine.get_function_address("unpack"))

    def run(self, kernel, blocks, arguments, memory, backwards):
        table = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        assert kernel.threads == self.threads
        diverged = self._library.run_grid(self._functions[kernel], table, blocks, backwards)
        assert not diverged, f"The threads of a block reach different barriers in\n{kernel.text}"

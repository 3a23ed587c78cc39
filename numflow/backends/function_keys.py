"""The cache key of a user's function: a digest of all that Numba would compile into it.

That is its code, and each value that it can reach: defaults, closure, globals, modules' attributes,
and the same for the functions that it calls. A value of a kind that this module does not know means
that there is no key, and that the function is compiled in each process.
"""

from __future__ import annotations

import builtins
import hashlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from numflow.backends.user_functions import Copied, code_in
from numflow.ops.control.closures import globals_read
from numflow.ops.control.custom import Variant

# Numba has its own code for these packages' functions, so their versions stand for them.
_LIBRARIES = {"builtins", "cmath", "math", "numba", "numpy", "operator", "_operator"}
_COMPILERS = _LIBRARIES | {"abc", "numba_cuda", "numflow"}
_PLAIN = type(None), type(...), bool, int, str, bytes
_REGISTRIES = "numba.core.typing.templates", "numba.cuda.typing.templates"


class _Unknown(Exception):
    """A value whose effect on the compiled code cannot be told."""


def key_of(variant: Variant, function: Copied) -> str | None:
    """The key of `function`, compiled for the types of `variant`, or `None` if it has none."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    if _is_numba_extended() or os.path.exists(".numba_config.yaml"):
        return None
    try:
        parts = _Walk(function).parts
    except (_Unknown, RecursionError):
        return None
    types = variant.inputs, variant.result, variant.ranks
    facts = sys.version, np.__version__, settings, types, parts
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _package(value: Any) -> str:
    if isinstance(value, FunctionType):  # A wrapper takes over `__module__`, but not the globals.
        return str(value.__globals__.get("__name__")).partition(".")[0]
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return str(name).partition(".")[0]


def _library_name(value: Any) -> str | None:
    """The full name of a library's function or class, or else `None`."""
    module = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None)
    name = getattr(value, "__name__", None)
    if isinstance(module, str) and isinstance(name, str) and module.split(".")[0] in _LIBRARIES:
        return f"{module}.{name}" if getattr(sys.modules.get(module), name, None) is value else None
    return None


class _Walk:
    """Describes a function and all that it reaches, as the plain data `parts`."""

    def __init__(self, function: Copied) -> None:
        self._numbers: dict[int, int] = {}  # For each function and module, by its id.
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()  # A module may be passed on, so any function's names count.
        self.parts = [self._describe(function)]
        done: set[tuple[int, str]] = set()
        while left := [x for x in self._attributes() if x[:2] not in done]:
            for number, name, value in left:
                done.add((number, name))
                self.parts.append((number, name, self._describe(value)))

    def _attributes(self) -> Iterator[tuple[int, str, Any]]:
        """What the functions may read of the modules, except a library's own parts.

        Those are left out because a library may load them lazily, and the key must not change.
        """
        pending = list(enumerate(self._modules))
        for number, module in pending:
            for name in sorted(self._names & vars(module).keys()):
                value = vars(module)[name]
                if _package(module) not in _LIBRARIES:
                    yield number, name, value
                elif isinstance(value, ModuleType) and value.__name__.endswith(f".{name}"):
                    pending += [] if (number, value) in pending else [(number, value)]
                elif not (_library_name(value) or "").endswith(f".{name}"):
                    yield number, f"{module.__name__}.{name}", value

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in _PLAIN or isinstance(value, np.dtype):
            return repr(value)
        if kind in (float, complex, np.ndarray) or isinstance(value, np.generic):
            if (array := np.asarray(value)).dtype.hasobject:
                raise _Unknown
            layout = array.dtype, array.shape, array.strides, array.flags.aligned
            return kind.__name__, layout, hashlib.sha256(array.tobytes()).hexdigest()
        if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
            return getattr(kind, "_fields", None), [*map(self._describe, value)]
        if kind is frozenset:  # Python makes one of a literal set.
            return "set", sorted(repr(self._describe(item)) for item in value)
        if kind is CodeType:
            return self._code(value)
        if kind in (Copied, ModuleType):
            return self._once(value)
        if name := _library_name(value):
            return "library", name
        if kind.__module__.startswith("numba.") and kind.__module__.endswith(".types.scalars"):
            return "type", str(value)
        if isinstance(value, type) and issubclass(value, BaseException):
            return "exception", [(base.__module__, base.__qualname__) for base in value.__mro__]
        raise _Unknown

    def _once(self, value: Copied | ModuleType) -> object:
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        if isinstance(value, Copied):
            return self._function(value.py_func)
        if "__getattr__" in vars(value) and _package(value) not in _LIBRARIES:
            raise _Unknown
        self._modules.append(value)
        return "module", value.__name__

    def _function(self, function: FunctionType) -> object:
        for code in code_in(function.__code__):  # `getattr` takes a name as a string.
            self._names.update(code.co_names, (x for x in code.co_consts if isinstance(x, str)))
        scope = vars(builtins) | function.__globals__
        read = [(name, scope[name]) for name in globals_read(function.__code__) if name in scope]
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        return self._describe((function.__code__, function.__defaults__, *read, *cells))

    def _code(self, code: CodeType) -> object:
        names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        return code.co_code, code.co_exceptiontable, names, counts, self._describe(code.co_consts)


def _is_numba_extended() -> bool:
    """Whether other code has given Numba its own version of a library's function or method.

    A user's function would then depend on code that it does not name.
    """
    for module in filter(None, map(sys.modules.get, _REGISTRIES)):
        if (registry := getattr(module, "builtin_registry", None)) is None:
            return True
        for template in *registry.functions, *registry.attributes:
            key = getattr(template, "key", None)
            is_shared = isinstance(key, str) or _package(key) in _LIBRARIES or _library_name(key)
            if is_shared and not _COMPILERS.issuperset(map(_package, _definers(template))):
                return True
    return False


def _definers(template: Any) -> Iterator[Any]:
    """The classes and functions that make up a typing template, which Numba keeps private."""
    yield from template.__mro__
    if overload := getattr(template, "_overload_func", None):
        yield overload
    for cell in getattr(vars(template).get("generic"), "__closure__", None) or ():
        yield from [cell.cell_contents] * isinstance(cell.cell_contents, FunctionType)

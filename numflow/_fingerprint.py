"""Comparable summaries of mutable Python state, by which `nf.function` notices a stale trace."""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import sys
import types
import zlib
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

_VALUES = {type(None), bool, int, str, bytes, range}
_SEQUENCES = list, tuple, set, frozenset, collections.deque
# Tensors and dtypes never change. They are the commonest objects in a layer, and so go first.
_LEAVES = {"numflow.graph.tensor", "numflow.ops.state", "numpy.dtypes"}
_LIBRARIES = "site-packages", "dist-packages"
# Code that uses one of these may read attributes that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
# A layer's attributes that no trace depends on once it is built.
_LAYERS_OWN = "_home", "_is_built", "_made", "_frozen", "_initial"
_WHOLE_ARRAY, _SAMPLE = 2**16, 2**10  # In elements.


class _Same:
    """Compares by identity, and keeps its object alive so that no other can get its id."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def of_argument(value: Any) -> Hashable:
    """Summarises everything that `value` holds: its attributes, their contents and so on."""
    return None if type(value) in _VALUES else _Walk(None).summary(value)


def of_surroundings(function: Any, names: set[str]) -> Hashable:
    """Summarises what `function` can read besides its arguments: its closure, globals and `self`.

    Only attributes that the user's code names count, so an unrelated step counter causes no
    retracing. Those names collect in `names`, which the caller keeps for the next time.
    """
    while True:
        known, summary = len(names), _Walk(names).summary(function)
        if len(names) == known:
            return summary


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals that `code` and its nested functions load, and all the names that they use."""
    loaded = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            loaded += _names_in(constant)[0]
            names |= _names_in(constant)[1]
    return tuple(dict.fromkeys(loaded)), frozenset(names)


@functools.lru_cache(maxsize=1024)
def _is_users(module: str | None) -> bool:
    """Whether `module` is neither numflow's, nor Python's, nor an installed package's."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or any(x in file for x in _LIBRARIES)
    return package == "__main__" or not (is_library or package == "numflow")


def _is_layer(kind: type) -> bool:
    return any(base.__module__ == "numflow.nn.layer" for base in kind.__mro__)


class _Walk:
    """One pass over what an object leads to. With `names`, it follows only those attributes."""

    def __init__(self, names: set[str] | None) -> None:
        self._names = names

    def summary(self, root: Any) -> Hashable:
        found: list[Any] = []
        seen: dict[int, tuple[int, Any]] = {}
        pending = [root]
        while pending:
            value = pending.pop()
            if (kind := type(value)) in _VALUES:
                found += kind, value
            elif kind is float or kind is complex:
                found += kind, repr(value)  # NaN equals itself here, and -0.0 differs from 0.0.
            elif kind.__module__ in _LEAVES:
                found.append(_Same(value))
            elif id(value) in seen:
                found += "seen", seen[id(value)][0]
            else:
                seen[id(value)] = len(seen), value
                label, parts = self._open(value)
                count = len(pending)
                pending += parts
                found += label, len(pending) - count
        return tuple(found)

    def _open(self, value: Any) -> tuple[object, Iterable[Any]]:
        """A label for `value`, and the objects in it."""
        kind = type(value)
        if isinstance(value, types.FunctionType):
            return _Same(value), self._read_by(value)
        if isinstance(value, types.MethodType):
            return kind, (value.__func__, value.__self__)
        if isinstance(value, functools.partial):
            return kind, (value.func, value.args, value.keywords)
        if isinstance(value, property):
            return kind, (value.fget,)
        if isinstance(value, staticmethod | classmethod):
            return kind, (value.__func__,)
        if isinstance(value, types.ModuleType | type):
            module = value.__module__ if isinstance(value, type) else value.__name__
            if not _is_users(module):
                return _Same(value), ()
            return _Same(value), [*self._attributes(value), *getattr(value, "__bases__", ())]
        # Another library's array may be on a disk or a GPU, so only an argument's is read.
        is_foreign_array = hasattr(kind, "__array__") and hasattr(kind, "__len__")
        if isinstance(value, np.ndarray | np.generic) or (is_foreign_array and self._names is None):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                return self._array(value)
        if isinstance(value, bytearray):
            return bytes(value), ()
        if isinstance(value, dict | types.MappingProxyType):
            return kind, [*value, *value.values(), *self._members(value)]
        if isinstance(value, _SEQUENCES):
            return kind, [*value, *self._members(value)]
        return _Same(value), self._members(value)

    def _members(self, value: Any) -> list[Any]:
        """The attributes of an instance, and its class."""
        kind = type(value)
        if _is_layer(kind):  # numflow's own code reads a layer's settings.
            if self._names is not None:
                self._names |= {"call", "build"}
            return [kind, *(x for key, x in vars(value).items() if not key.startswith(_LAYERS_OWN))]
        if str(kind.__module__).startswith("numflow."):  # Such as another `nf.function`.
            return [getattr(value, "__wrapped__", None)]
        return [] if kind.__module__ == "logging" else [kind, *self._attributes(value)]

    def _attributes(self, value: Any) -> Iterator[Any]:
        stored = dict(getattr(value, "__dict__", ()))
        for base in type(value).__mro__:
            for key, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(slot, types.MemberDescriptorType):
                    stored[key] = getattr(value, key, None)
        names, is_module = self._names, isinstance(value, types.ModuleType)
        is_open = not is_module and (names is None or not names.isdisjoint(_REFLECTION))
        for key, item in stored.items():
            if str(key).startswith("__") and str(key).endswith("__"):
                is_read = isinstance(item, types.FunctionType) and key != "__init__"
            else:
                is_read = is_open or key in (names or ())
            if is_read and key != "_numflow_functions":
                yield from (key, item)

    def _read_by(self, function: types.FunctionType) -> Iterator[Any]:
        if _is_users(function.__globals__.get("__name__")):
            loaded, names = _names_in(function.__code__)
            if self._names is not None:
                self._names |= names
            yield from map(function.__globals__.get, loaded)
            yield from (function.__defaults__, function.__kwdefaults__)
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # The variable is not set yet.
                    yield cell.cell_contents
        yield getattr(function, "__wrapped__", None)

    def _array(self, value: Any) -> tuple[Hashable, Iterable[Any]]:
        """A large array around a function is sampled: hashing it all would outlast the call."""
        array = np.asarray(value)
        label: tuple[Hashable, ...] = array.dtype, array.shape
        if self._names is not None and array.size > _WHOLE_ARRAY:
            label += (_Same(value),)
            array = array.flat[:: array.size // _SAMPLE | 1]
        if array.dtype.hasobject:
            return label, array.ravel().tolist()
        return (*label, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)), ()

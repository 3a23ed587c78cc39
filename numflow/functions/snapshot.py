"""A record of the Python state that a function can read, by which a stale trace is noticed.

The objects are walked once, after tracing. Each later call only reads the same places again, and
compares what they hold by identity.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import itertools
import operator
import sys
import types
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

_SCALARS = type(None), int, float, complex, str, bytes, range, np.number, np.bool_
_LIBRARIES = "site-packages", "dist-packages"
# Code that uses one of these may read attributes that it does not name.
_REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
# numflow's bookkeeping in users' objects, and the initializers of layers.
_UNWATCHED = "_numflow_functions", "_made", "_initial_weights", "_initial_bias", "_initial_scale"
_LARGE_BYTES, _MANY_VALUES = 2**20, 2**16
_END = (object(),)  # Follows a collection's items, so that a change of length shows.

Place = tuple[int, Any]  # An object's id, and one of its keys or `_END` for all its items.


class _Watch(NamedTuple):
    """Some places in one object, a function that reads them, and what they held."""

    owner: Any
    keys: list[Any] | None  # `None` for all the items of a collection.
    read: Callable[[], Iterable[Any]]
    values: list[Any]


class Snapshot:
    """A record of what `function` can read: its `arguments`, closure, globals and `self`.

    Outside the arguments, only attributes that the user's code names count, so an unrelated step
    counter causes no retracing. The places in `ignored` are left out.
    """

    def __init__(self, function: Any, arguments: Sequence[Any], ignored: Container[Place]) -> None:
        self._ignored, self._names = ignored, set[str]()
        known = -1
        while known < len(self._names):  # A function that is found late may name more attributes.
            known = len(self._names)
            self._walk(function, arguments)
        self._readers = [watch.read for watch in self._watches]
        self._values = [value for watch in self._watches for value in watch.values]
        self._arrays = [(array, _contents(array)) for array in self._found_arrays]

    def is_current(self) -> bool:
        """Whether nothing has changed since the snapshot was taken."""
        try:
            now = [*itertools.chain.from_iterable(map(operator.call, self._readers))]
        except ValueError:  # A variable of the closure was deleted.
            return False
        return _are_equal(now, self._values) and all(_contents(x) == c for x, c in self._arrays)

    def updated_places(self) -> set[Place]:
        """The places that have changed, such as counters and logs, but not lazily filled ones."""
        found: set[Place] = {(id(x), _END) for x, old in self._arrays if _contents(x) != old}
        for owner, keys, read, values in self._watches:
            if keys is not None:
                for key, new, old in zip(keys, read(), values, strict=True):
                    if type(new) is type(old) and not _is_equal(new, old):
                        found.add((id(owner), key))
            elif not _are_equal([*read()], values):
                found.add((id(owner), _END))
        return found

    def slow_part(self) -> str | None:
        """A description of what makes `is_current` slow, if anything does."""
        for array in map(np.asarray, self._found_arrays):
            if array.nbytes > _LARGE_BYTES and array.flags.writeable:
                return f"a writeable array of shape {array.shape}"
        count = len(self._values)
        return f"{count:,} items of lists, dicts and objects" if count > _MANY_VALUES else None

    def _walk(self, function: Any, arguments: Sequence[Any]) -> None:
        self._watches: list[_Watch] = []
        self._found_arrays: list[Any] = []
        seen: dict[int, Any] = {}
        pending = [(function, False), *((x, True) for x in arguments)]
        while pending:
            value, is_argument = pending.pop()
            if isinstance(value, _SCALARS) or seen.get(id(value), (0, -1))[1] >= is_argument:
                continue
            seen[id(value)] = value, is_argument
            is_argument &= not isinstance(value, types.FunctionType | types.ModuleType)
            pending += ((part, is_argument) for part in self._parts(value, is_argument))

    def _parts(self, value: Any, is_argument: bool) -> Iterator[Any]:
        """Watches the places in `value`, and yields the objects that it leads to."""
        kind = type(value)
        # Another library's array may be on a disk or a GPU, so only an argument's is read.
        if isinstance(value, np.ndarray | bytearray) or (is_argument and _is_readable_array(value)):
            if (id(value), _END) not in self._ignored:
                self._found_arrays.append(value)
            if isinstance(value, np.ndarray) and value.dtype == object:
                yield from value.flat
        elif isinstance(value, types.FunctionType):
            yield from self._read_by(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, types.ModuleType | type):
            if _is_users(value.__module__ if isinstance(value, type) else value.__name__):
                yield from (*self._attributes(value, is_argument), *getattr(value, "__bases__", ()))
        elif any(base.__module__ == "numflow.nn.layer" for base in kind.__mro__):
            self._names |= {"call", "build"}
            yield from (kind, *self._attributes(value, True))  # numflow's code reads its settings.
        elif kind in (staticmethod, classmethod) or str(kind.__module__).startswith("numflow."):
            yield getattr(value, "__wrapped__", None)  # An `nf.function` has `__wrapped__` too.
        elif kind.__module__ != "logging":
            if isinstance(value, tuple | frozenset):
                yield from value
            elif isinstance(value, list | set | collections.deque):
                yield from self._watch_items(value, value)
            elif isinstance(value, dict | types.MappingProxyType):
                yield from self._watch_items(value, value)
                yield from self._watch(value, value, value.get)
            yield from (kind, *self._attributes(value, is_argument))

    def _attributes(self, value: Any, takes_all: bool) -> Iterator[Any]:
        stored, kind = getattr(value, "__dict__", {}), type(value)
        takes_all |= kind is not types.ModuleType and not self._names.isdisjoint(_REFLECTION)
        if takes_all and hasattr(value, "__dict__") and not isinstance(value, type):
            self._watch_items(value, stored)

        def is_read(key: str) -> bool:
            if str(key).startswith("__") and str(key).endswith("__"):
                return isinstance(stored.get(key), types.FunctionType) and key != "__init__"
            return key not in _UNWATCHED and ((takes_all and key in stored) or key in self._names)

        inherited = dir(value if isinstance(value, type) else kind)  # These may be overridden.
        yield from self._watch(value, filter(is_read, {*stored, *inherited}), stored.get)
        slots = (
            key
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for key, slot in vars(base).items()
            if isinstance(slot, types.MemberDescriptorType) and (takes_all or key in self._names)
        )
        yield from self._watch(value, slots, lambda key: getattr(value, key, None))

    def _read_by(self, function: types.FunctionType) -> Iterator[Any]:
        yield getattr(function, "__wrapped__", None)
        if not _is_users(function.__globals__.get("__name__")):
            return
        loaded, names = _names_in(function.__code__)
        self._names |= names
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from self._watch(function.__globals__, loaded, function.__globals__.get)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable is not set yet.
                yield from self._watch(cell, ["cell_contents"], functools.partial(getattr, cell))

    def _watch(self, owner: Any, keys: Iterable[Any], get: Callable[[Any], Any]) -> list[Any]:
        if not (kept := [key for key in keys if (id(owner), key) not in self._ignored]):
            return []
        read = functools.partial(map, get, kept)
        self._watches.append(_Watch(owner, kept, read, values := [*read()]))
        return values

    def _watch_items(self, owner: Any, items: Iterable[Any]) -> list[Any]:
        if (id(owner), _END) in self._ignored:
            return []
        read = functools.partial(itertools.chain, items, _END)
        self._watches.append(_Watch(owner, None, read, values := [*read()]))
        return values[:-1]


def _are_equal(new: Sequence[Any], old: Sequence[Any]) -> bool:
    return len(new) == len(old) and (
        all(map(operator.is_, new, old)) or all(map(_is_equal, new, old))
    )


def _is_equal(new: Any, old: Any) -> bool:
    """Compares scalars and tuples by value, and anything else by identity."""
    if new is old or type(new) is not type(old):
        return new is old
    if isinstance(new, float | complex | np.inexact):
        return repr(new) == repr(old)  # NaN equals itself here, and -0.0 differs from 0.0.
    if isinstance(new, tuple):
        return _are_equal(new, old)
    return isinstance(new, _SCALARS) and bool(new == old)


def _is_readable_array(value: Any) -> bool:
    if not (hasattr(type(value), "__array__") and hasattr(type(value), "__len__")):
        return False
    try:
        np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def _contents(value: Any) -> object:
    """An array's elements, or a checksum of a large one's. A large read-only one is not read."""
    array = np.asarray(value)
    data: object = None
    if array.dtype.hasobject and array is not value:  # Each conversion makes new objects.
        data = repr(array.tolist())
    elif array.nbytes <= _LARGE_BYTES or array.dtype.hasobject:
        data = array.tobytes()
    elif array.flags.writeable:
        data = zlib.crc32(array.ravel("K").view(np.uint8).data)
    return array.dtype, array.shape, data


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that `code` and its nested functions load, and all the names that they use."""
    loaded = {x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"}
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            loaded |= _names_in(constant)[0]
            names |= _names_in(constant)[1]
    return frozenset(loaded), frozenset(names)


def _is_users(module: str | None) -> bool:
    """Whether `module` is neither numflow's, nor Python's, nor an installed package's."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or any(x in file for x in _LIBRARIES)
    return package == "__main__" or not (is_library or package == "numflow")

"""The part of a kernel's cache key that identifies the code which generates kernels.

The key must describe the code that this process runs, and the files on disk may be newer: numflow
can be upgraded under an open notebook. So a `Fingerprint` is taken before its modules are imported,
and a process stops using the disk cache as soon as one of their files changes.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


class Fingerprint:
    """A digest of the code generator.

    Args:
        modules: The names of modules that are not imported yet. Their files are hashed.
        values: Modules, enums and constants that are imported already. They are hashed as they are
            in memory. For a module, that means the functions and constants that it defines. A
            value may also be another fingerprint, which this one then includes.
    """

    def __init__(self, modules: Iterable[str], *values: object) -> None:
        self._stamps: dict[str, object] = {}
        contents = [self._content(name) for name in sorted(modules)]
        self._is_valid = bool(contents) and None not in contents
        self._parts = [value for value in values if isinstance(value, Fingerprint)]
        digest = hashlib.sha256(_describe(values).encode())
        for content in contents:
            digest.update(hashlib.sha256(content or b"").digest())
        self.digest = digest.hexdigest()

    def is_current(self) -> bool:
        """Whether the digest still describes the modules. Ask before each read or write of a cache.

        Ask after compiling too, because compiling may have imported one of the modules.
        """
        if any(_stamp(path) != stamp for path, stamp in self._stamps.items()):
            self._is_valid = False
        return self._is_valid and all(part.is_current() for part in self._parts)

    def _content(self, name: str) -> bytes | None:
        """Reads the module's source, or else its bytecode; `None` if its loader gives neither."""
        if (spec := importlib.util.find_spec(name)) is None:
            return None
        loader: Any = spec.loader
        if path := getattr(loader, "archive", spec.origin):  # Only a zip importer has `archive`.
            self._stamps[path] = _stamp(path)
        with contextlib.suppress(AttributeError, OSError):  # A frozen application has no files.
            content: bytes = loader.get_data(spec.origin)
            # Python takes bytecode for current if the source's size and whole seconds are the same.
            # A loader without `get_code`, such as pytest's, does not use Python's bytecode file.
            is_older = spec.cached and 0 < _modified(spec.cached) < _modified(spec.origin)
            is_suspect = is_older and hasattr(loader, "get_code")
            if not is_suspect or loader.get_code(name) == loader.source_to_code(content, name):
                return content
        with contextlib.suppress(AttributeError, ImportError, OSError):
            if code := loader.get_code(name):
                return _describe(code).encode()
        return None


def installed_version(package: str) -> str | None:
    """A package's version, or `None` without metadata (a frozen application, a system toolkit)."""
    import importlib.metadata  # It takes a tenth of the time from a warm start to the first step.

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def numba_version() -> str | None:
    """Text that names Numba's version and commit, found without importing Numba or any metadata."""
    spec = importlib.util.find_spec("numba")
    with contextlib.suppress(OSError):
        if spec and spec.origin:
            text = Path(spec.origin).with_name("_version.py").read_text("utf-8")
            if "version_json = " in text and "def git_" not in text:  # A checkout's file asks git.
                return text
    return installed_version("numba")


def _stamp(path: Any) -> tuple[int, int, int]:
    """Numbers that change when a file is edited or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0, 0
    return status.st_mtime_ns, status.st_size, status.st_ino


def _modified(path: Any) -> int:
    return _stamp(path)[0]


def _describe(value: object) -> str:
    """Text that changes with a value's behaviour, and not with its address or its file's path."""
    if isinstance(value, Fingerprint):
        return value.digest
    if isinstance(value, ModuleType):
        return _describe([x for x in vars(value).items() if _is_defined_by(value, *x)])
    if isinstance(value, FunctionType):
        return _describe((value.__code__, value.__defaults__))
    if isinstance(value, CodeType):
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return _describe((value.co_code, value.co_consts, value.co_names, arguments))
    if isinstance(value, enum.EnumType):
        return repr(dict[str, object](value.__members__))
    if isinstance(value, frozenset):
        return repr(sorted(map(_describe, value)))
    if isinstance(value, tuple | list):
        return f"({','.join(map(_describe, value))})"
    return repr(value)


def _is_defined_by(module: ModuleType, name: str, value: object) -> bool:
    if isinstance(value, FunctionType):
        return value.__module__ == module.__name__
    return name.isupper() and isinstance(value, int | float | str | tuple)

"""Finds and loads installed plugins, through the entry-point group `numflow`."""

from __future__ import annotations

import functools
import os
import warnings
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


class Plugin(NamedTuple):
    """An installed plugin: one entry point, and the outcome of loading it.

    Attributes:
        value: The object that the entry point names, or `None` if loading failed.
        error: The `repr` of the exception that loading raised, or `None`.
    """

    name: str
    package: str
    version: str
    value: object
    error: str | None

    @property
    def failure(self) -> str:
        """A clause for an error message, which names the plugin, its package and `error`."""
        return (
            f"the plugin {self.name!r} of the package {self.package} {self.version} failed to "
            f"load: {self.error}"
        )

    def instance(self) -> object:
        """The plugin object. A class is instantiated each time, so sessions share no state."""
        return self.value() if isinstance(self.value, type) else self.value


def is_on() -> bool:
    """Whether plugins are enabled. `NUMFLOW_PLUGINS=0` disables them."""
    return os.environ.get("NUMFLOW_PLUGINS") != "0"


def entry_points(group: str) -> list[EntryPoint]:
    """The entry points that installed packages have in `group`."""
    import importlib.metadata  # Slow to import, and a plain session never asks.

    return list(importlib.metadata.entry_points(group=group))


def installed_plugins() -> list[Plugin]:
    """The plugins that load, sorted by name. Each plugin that fails gives one warning."""
    return _loaded() if is_on() else []


@functools.cache
def _loaded() -> list[Plugin]:
    for plugin in all_plugins():
        if plugin.error:
            message = f"The plugin {plugin.name!r} failed to load: {plugin.error}"
            warnings.warn(f"{message} (package {plugin.package} {plugin.version})", stacklevel=2)
    return [plugin for plugin in all_plugins() if not plugin.error]


@functools.cache
def all_plugins() -> list[Plugin]:
    """Every installed plugin, sorted by name, including those that fail to load."""
    entries = entry_points("numflow")
    return [_load(entry) for entry in sorted(entries, key=lambda e: (e.name, e.value))]


def _load(entry: EntryPoint) -> Plugin:
    assert entry.dist is not None
    about = entry.name, entry.dist.name, entry.dist.version
    try:
        return Plugin(*about, entry.load(), None)
    except (Exception, SystemExit) as error:  # Someone else's code must not stop the others.
        return Plugin(*about, None, repr(error))

"""Installed plugins, found through the entry-point group `numflow`."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import warnings


def installed_plugins() -> dict[str, object]:
    """Each plugin that loads, in the order of their names. `NUMFLOW_PLUGINS=0` turns them off."""
    return {} if os.environ.get("NUMFLOW_PLUGINS") == "0" else _load()


@functools.cache
def _load() -> dict[str, object]:
    plugins = {}
    for entry in sorted(importlib.metadata.entry_points(group="numflow"), key=lambda e: e.name):
        try:
            plugins[entry.name] = entry.load()
        except Exception as error:  # Someone else's code: it must not keep the others from loading.
            warnings.warn(f"The plugin {entry.name!r} failed to load: {error!r}", stacklevel=2)
    return plugins

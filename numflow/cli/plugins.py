"""The command `numflow plugins`."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator

from numflow import discovery
from numflow.hooks import named
from numflow.hooks.dispatch.adapter import HookAdapter


def list_plugins() -> None:
    """Prints the named hooks that are built in, then each installed plugin and what it offers."""
    print(f"built in (numflow-engine {importlib.metadata.version('numflow-engine')})")
    print(*_offers(named.BUILT_IN), sep="\n")
    if not discovery.is_on():
        print("Installed plugins are turned off by NUMFLOW_PLUGINS=0.")
        return
    for plugin in discovery.all_plugins():
        print(f"{plugin.name} ({plugin.package} {plugin.version})")
        print(*_describe(plugin), sep="\n")


def _describe(plugin: discovery.Plugin) -> list[str]:
    if plugin.error:
        return [f"  failed to load: {plugin.error}"]
    try:
        adapter = HookAdapter(plugin.instance(), plugin.name)
        lines = list(_offers(named.offered_by(adapter)))
    except Exception as error:
        return [f"  is not valid: {error!r}"]
    if specs := [spec for spec in adapter.specs if spec != "numflow_hooks"]:
        lines.append(f"  in every monitored session: {', '.join(specs)}")
    return lines or ["  no hooks"]


def _offers(factories: dict[str, named.Factory]) -> Iterator[str]:
    return (f"  {name}{named.options_of(factory)}" for name, factory in factories.items())

"""A hook, registered with pluggy."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

import pluggy

from numflow.errors import InvalidArgumentError
from numflow.hooks.spec import PROJECT, Hook, hookimpl
from numflow.hooks.triggered import TriggeredHook

_SPECS = [name for name in vars(Hook) if not name.startswith("_")]
_TENSORFLOW = {
    "after_create_session": "after_session_creation",
    "before_run": "before_session_run",
    "after_run": "after_session_run",
}
_DEFAULT_OPTIONS = getattr(hookimpl(lambda: None), f"{PROJECT}_impl")


class _Manager(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and isinstance(plugin, Hook) and name in _SPECS:
            is_inherited = inspect.getattr_static(plugin, name) is vars(Hook)[name]
            return None if is_inherited else _DEFAULT_OPTIONS.copy()
        return options


def _refuse_misspellings(hook: Hook) -> None:
    """An unmarked method with nearly a hookspec's name would never be called."""
    known = [*_SPECS, "on_trigger", "on_first_trigger"]
    for name, _ in inspect.getmembers_static(type(hook), inspect.isfunction):
        near = difflib.get_close_matches(_TENSORFLOW.get(name, name), known, 1, cutoff=0.9)
        if near and near[0] != name and not name.startswith("_"):
            raise InvalidArgumentError(
                f"The hook {type(hook).__name__} has a method {name}; did you mean {near[0]}?"
            )


class Registered:
    """Each hook has a plugin manager to itself.

    A shared one would call hooks in reverse, drop results that are `None` so that the rest could
    not be paired with their hooks, and refuse two hooks that are equal.
    """

    def __init__(self, hook: object, name: str | None = None) -> None:
        self.name = name or type(hook).__name__
        if isinstance(hook, type):
            raise InvalidArgumentError(
                f"Pass an instance of the hook {hook.__name__}, not the class."
            )
        if isinstance(hook, Hook):
            _refuse_misspellings(hook)
        if isinstance(hook, TriggeredHook):
            hook._reset()
        manager = _Manager(PROJECT)
        manager.add_hookspecs(Hook)
        try:
            manager.register(hook, self.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise InvalidArgumentError(f"The hook {self.name} is not valid: {error}") from None
        callers = {spec: getattr(manager.hook, spec) for spec in _SPECS}
        self._callers = {spec: caller for spec, caller in callers.items() if caller.get_hookimpls()}
        if not self._callers and name is None and not isinstance(hook, Hook):
            raise InvalidArgumentError(
                f"{hook!r} is not a hook: subclass nf.hooks.Hook, or mark methods with nf.hookimpl."
            )
        self.has_end = "end" in self._callers
        self.is_scheduled = "next_due" in self._callers
        self.sees_every_run = not self.is_scheduled and any(
            spec in self._callers for spec in ("before_session_run", "after_session_run")
        )

    def call(self, spec: str, **arguments: Any) -> Any:
        caller = self._callers.get(spec)
        try:
            return caller and caller(**arguments)
        except Exception as error:
            error.add_note(f"  in {spec} of the hook {self.name}")
            raise

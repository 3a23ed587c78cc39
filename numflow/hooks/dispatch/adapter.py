"""The adapter through which a session validates one hook with pluggy, and calls it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import difflib
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import pluggy

from numflow.errors import InvalidArgumentError
from numflow.hooks.logger import TensorLogger
from numflow.hooks.spec import PROJECT, Hook, hookimpl
from numflow.hooks.support import interrupts
from numflow.hooks.triggered import TriggeredHook
from numflow.hooks.watcher import is_built_in

_SPECS = [name for name in vars(Hook) if not name.startswith("_")]
_STATE_METHODS = "state_dict", "load_state_dict"
_STEPS_BEFORE_WARNING = 3
_TENSORFLOW_NAMES = {
    "after_create_session": "after_session_creation",
    "before_run": "before_session_run",
    "after_run": "after_session_run",
}
_DEFAULT_OPTIONS = getattr(hookimpl(lambda: None), f"{PROJECT}_impl")


class _HookManager(pluggy.PluginManager):
    """A plugin manager that also takes the unmarked methods of a `Hook` subclass."""

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        if name in _STATE_METHODS:  # Checkpoints call these directly, marked or not.
            return None
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and isinstance(plugin, Hook) and name in _SPECS:
            is_inherited = inspect.getattr_static(plugin, name) is vars(Hook)[name]
            return None if is_inherited else _DEFAULT_OPTIONS.copy()
        return options


def _refuse_misspellings(hook: Hook) -> None:
    """Refuses a method with nearly a hookspec's name, since it would never be called."""
    known = [*_SPECS, *_STATE_METHODS, "on_trigger", "on_first_trigger"]
    for name, _ in inspect.getmembers_static(type(hook), inspect.isfunction):
        near = difflib.get_close_matches(_TENSORFLOW_NAMES.get(name, name), known, 1, cutoff=0.9)
        # One typo changes too much of a short name for that test, and a lower cutoff would take
        # `send` for `end`. So the short names are compared as anagrams.
        letters = sorted(name.lower().removeprefix("on_").removesuffix("s"))
        near += [spec for spec in ("begin", "end") if sorted(spec) == letters]
        if near and near[0] != name and not name.startswith("_"):
            raise InvalidArgumentError(
                f"The hook {type(hook).__name__} has a method {name}; did you mean {near[0]}?"
            )


def _direct_caller(caller: pluggy.HookCaller, spec: str) -> Callable[..., Any]:
    """The hook's method as a function of all of the hookspec's arguments, in order.

    A single implementation is called without pluggy's loop, which takes as long as a tenth of a
    small step, and which passes nothing to an argument that has a default.
    """
    names = list(inspect.signature(getattr(Hook, spec)).parameters)[1:]
    method, *others = caller.get_hookimpls()
    if others or method.wrapper or method.hookwrapper:
        return lambda *values: caller(**dict(zip(names, values, strict=True)))
    function, wanted = method.function, [*method.argnames]
    wanted += itertools.takewhile(names.__contains__, method.kwargnames)
    if wanted == names:
        return function
    places = [names.index(name) for name in wanted]
    if len(places) == 1:
        return lambda *values: function(values[places[0]])
    return lambda *values: function(*[values[place] for place in places])


class HookAdapter:
    """One validated hook, with what the session needs to know in order to call it.

    Each hook has a plugin manager to itself. A shared manager would call hooks in reverse, drop
    results that are `None` so that the rest could not be paired with their hooks, and refuse two
    hooks that are equal.

    Attributes:
        name: The name of the installed plugin, or else of the hook's class.
        methods: For each hookspec that the hook implements, a function of all of its arguments.
        is_stateful: Whether the hook has a state for checkpoints.
        is_scheduled: Whether the hook has `next_due`.
        sees_every_run: Whether the hook takes part in runs and has no `next_due`.
        defers_ctrl_c: Whether a Ctrl-C waits until the hook has seen the run.
        may_warn: Whether to warn if the hook is due on every step.
    """

    def __init__(self, hook: object, name: str | None = None) -> None:
        self.hook, self.name = hook, name or type(hook).__name__
        if isinstance(hook, type):
            raise InvalidArgumentError(
                f"Pass an instance of the hook {hook.__name__}, not the class."
            )
        if isinstance(hook, Hook):
            _refuse_misspellings(hook)
        if isinstance(hook, TriggeredHook):
            hook._reset_for_session()
        manager = _HookManager(PROJECT)
        manager.add_hookspecs(Hook)
        try:
            manager.register(hook, self.name)
            manager.check_pending()
        except pluggy.PluginValidationError as error:
            raise InvalidArgumentError(f"The hook {self.name} is not valid: {error}") from None
        callers = {spec: getattr(manager.hook, spec) for spec in _SPECS}
        self.methods = {s: _direct_caller(c, s) for s, c in callers.items() if c.get_hookimpls()}
        if not self.methods and name is None and not isinstance(hook, Hook):
            raise InvalidArgumentError(
                f"{hook!r} is not a hook: subclass nf.hooks.Hook, or mark methods with nf.hookimpl."
            )
        self.is_stateful = all(callable(getattr(hook, name, None)) for name in _STATE_METHODS)
        if any(hasattr(hook, name) for name in _STATE_METHODS) and not self.is_stateful:
            raise InvalidArgumentError(
                f"The hook {self.name} has only one of state_dict and load_state_dict, so a "
                "resumed job would lose its state. Define both methods, or neither."
            )
        self.is_scheduled = self.implements("next_due")
        self.sees_every_run = not self.is_scheduled and (
            self.implements("before_session_run") or self.implements("after_session_run")
        )
        # Interrupting a hook costs the checkpoint, and these hooks are known to return soon.
        self.defers_ctrl_c = isinstance(hook, TensorLogger) or (
            is_built_in(hook) and self.is_scheduled
        )
        self.may_warn = name is not None  # Nobody chose to have an installed plugin in this job.
        self._streak = 0, -2  # How many steps in a row it has been due on, and the last of them.

    @property
    def specs(self) -> list[str]:
        """The names of the hookspecs that the hook implements."""
        return list(self.methods)

    def implements(self, spec: str) -> bool:
        return spec in self.methods

    def call(self, spec: str, *arguments: Any) -> Any:
        """Calls the hook's `spec`, if it has one, with all of the hookspec's arguments in order."""
        caller = self.methods.get(spec)
        try:
            return caller and caller(*arguments)
        except BaseException as error:
            self.annotate(error, spec)
            raise

    def annotate(self, error: BaseException, spec: str) -> None:
        """Records on `error` that it came out of the hook's method `spec`.

        The code that runs on every step calls `methods` directly and uses this, since going through
        `call` would add a tenth to a small step.
        """
        is_safe = spec == "next_due" or getattr(self.hook, "_is_safe_to_interrupt", False)
        if isinstance(error, Exception):
            error.add_note(f"  in {spec} of the hook {self.name}")
        elif isinstance(error, KeyboardInterrupt) and not is_safe:
            interrupts.mark(error, f"{spec} of the hook {self.name}")

    def answering(self, args: Any) -> HookAdapter:
        """A copy for one run, for which `before_session_run` has already returned `args`."""
        return self._with_before(lambda context: args)

    def without_feeds(self) -> HookAdapter:
        """A copy for a run that takes no new data, which ignores the hook's feeds."""

        def before(context: Any) -> Any:
            with contextlib.suppress(StopIteration):
                args = self.methods["before_session_run"](context)
                return args and dataclasses.replace(args, feeds=None)
            return None

        return self._with_before(before) if self.implements("before_session_run") else self

    def _with_before(self, method: Callable[[Any], Any]) -> HookAdapter:
        adapter = copy.copy(self)
        adapter.methods = self.methods | {"before_session_run": method}
        return adapter

    def note_due_after(self, step: int) -> None:
        """Records that the hook is due for the run after `step`.

        Warns once if that has been so for several steps, since the loop then cannot stay native.
        """
        length, last = self._streak
        self._streak = length + step - last if step - last in (0, 1) else 1, step
        if self.sees_every_run or self._streak[0] >= _STEPS_BEFORE_WARNING:
            self.may_warn = False
            warnings.warn(
                f"The installed plugin {self.name!r} is due on every step, which slows training. "
                "Give it a next_due that skips steps, or pass plugins=False.",
                stacklevel=2,
            )

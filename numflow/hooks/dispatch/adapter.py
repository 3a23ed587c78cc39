"""The adapter that validates one hook with pluggy, and stands for it in a session's manager."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import pluggy

from numflow.errors import InvalidArgumentError
from numflow.hooks.spec import PROJECT, SPECS, Hook, hookimpl
from numflow.hooks.support import interrupts

_STATE_METHODS = "state_dict", "load_state_dict"
_STEPS_BEFORE_WARNING = 3
_TENSORFLOW_NAMES = {
    "after_create_session": "after_session_creation",
    "before_run": "before_session_run",
    "after_run": "after_session_run",
}
_OPTIONS = f"{PROJECT}_impl"  # The attribute in which pluggy's marker keeps its options.
_MARKS = "wrapper", "hookwrapper", "tryfirst", "trylast"


class _Validator(pluggy.PluginManager):
    """Finds and checks a hook's methods. Those of a `Hook` subclass need no marker."""

    def parse_hookimpl_opts(self, plugin: object, name: str) -> Any:
        if name in _STATE_METHODS:  # Checkpoints call these directly, marked or not.
            return None
        if not isinstance(plugin, Hook):
            return super().parse_hookimpl_opts(plugin, name)
        method = inspect.getattr_static(plugin, name, None)
        if method is vars(Hook).get(name) or not inspect.isroutine(method):
            return None
        options = super().parse_hookimpl_opts(plugin, name)
        if options is None and name in SPECS and inspect.isroutine(getattr(plugin, name)):
            # An unmarked override keeps the place in the order that its base class has.
            bases = (getattr(vars(x).get(name), _OPTIONS, None) for x in type(plugin).__mro__)
            marks: dict[str, Any] = next(filter(None, bases), {})
            marker = hookimpl(
                tryfirst=bool(marks.get("tryfirst")), trylast=bool(marks.get("trylast"))
            )
            return getattr(marker(lambda: None), _OPTIONS)
        return options


def _refuse_misspellings(hook: Hook) -> None:
    """Refuses a method with nearly a hookspec's name, since it would never be called."""
    for kind in type(hook).__mro__:
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and (meant := _misspelt_spec(name)):
                raise InvalidArgumentError(
                    f"The hook {type(hook).__name__} has a method {name}; did you mean {meant}?"
                )


@functools.cache  # Fuzzy matching takes longer than the rest of a hook's validation.
def _misspelt_spec(name: str) -> str | None:
    """The method of a hook that `name` seems to be a misspelling of, if any."""
    known = [*SPECS, *_STATE_METHODS, "on_trigger", "on_first_trigger"]
    if name in known or name.startswith("_"):
        return None
    near = difflib.get_close_matches(_TENSORFLOW_NAMES.get(name, name), known, 1, cutoff=0.9)
    # One typo changes too much of a short name for that test, and a lower cutoff would take
    # `send` for `end`. So the short names are compared as anagrams.
    letters = sorted(name.lower().removeprefix("on_").removesuffix("s"))
    near += [spec for spec in ("begin", "end") if sorted(spec) == letters]
    return near[0] if near else None


class Method:
    """One implementation of a hookspec.

    Attributes:
        original: The hook's own function.
        places: The positions of its arguments among the hookspec's.
        function: The same, as a function of all of the hookspec's arguments in order.
        marks: The options of its `hookimpl` marker that decide its place in a call.
    """

    def __init__(self, spec: str, found: pluggy.HookImpl, goes_first: bool) -> None:
        self.spec, self.hook_name = spec, found.plugin_name
        self.name: str = getattr(found.function, "__name__", spec)
        self.marks: dict[str, Any] = {mark: getattr(found, mark) for mark in _MARKS}
        self.marks["tryfirst"] |= goes_first and not found.trylast
        self.is_wrapper, self.is_last = found.wrapper or found.hookwrapper, found.trylast
        names = SPECS[spec]
        wanted = [*found.argnames, *itertools.takewhile(names.__contains__, found.kwargnames)]
        original, places = found.function, tuple(map(names.index, wanted))
        self.original, self.places = original, places
        self.function: Callable[..., Any] = (
            original if wanted == names else lambda *values: original(*[values[i] for i in places])
        )


class HookAdapter:
    """One validated hook. It is the plugin that stands for the hook in a `HookManager`.

    Attributes:
        name: The name of the installed plugin, or else of the hook's class.
        unique_name: That name, numbered if the session has several such hooks.
        methods: The hook's implementations of hookspecs.
        is_stateful: Whether the hook has a state for checkpoints.
        is_scheduled: Whether the hook has `next_due`.
        sees_every_run: Whether the hook takes part in runs and has no `next_due`.
        defers_ctrl_c, saves_on_ctrl_c: The hook's attributes of those names.
        may_warn: Whether to warn if the hook is due on every step.
    """

    def __init__(self, hook: object, name: str | None = None) -> None:
        self.hook = hook
        self.name = self.unique_name = name or type(hook).__name__
        if isinstance(hook, type):
            raise InvalidArgumentError(
                f"Pass an instance of the hook {hook.__name__}, not the class."
            )
        if isinstance(hook, Hook):
            _refuse_misspellings(hook)
        validator = _Validator(PROJECT)
        validator.add_hookspecs(Hook)
        try:
            validator.register(hook, self.name)
            validator.check_pending()
        except pluggy.PluginValidationError as error:
            raise InvalidArgumentError(f"The hook {self.name} is not valid: {error}") from None
        # A reporter ends first, while the hooks that listen to it are still open.
        early = ("after_last_step", "end") if getattr(hook, "reports_metrics", False) else ()
        self.methods = [
            Method(spec, found, spec in early)
            for spec in SPECS
            for found in reversed(getattr(validator.hook, spec).get_hookimpls())
        ]
        self.specs = list(dict.fromkeys(method.spec for method in self.methods))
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
        self.is_scheduled = "next_due" in self.specs
        joins_runs = not {"before_session_run", "after_session_run"}.isdisjoint(self.specs)
        self.sees_every_run = joins_runs and not self.is_scheduled
        self.defers_ctrl_c = bool(getattr(hook, "defers_ctrl_c", False))
        self.saves_on_ctrl_c = bool(getattr(hook, "saves_on_ctrl_c", False))
        # Only installed plugins get the warning: a listed hook's cost is the user's own choice.
        self.may_warn = name is not None and (self.is_scheduled or joins_runs)
        self._streak = 0, -2  # How many steps in a row it has been due on, and the last of them.

    def __repr__(self) -> str:
        return f"<the hook {self.unique_name}>"

    def annotate(self, error: BaseException, spec: str) -> None:
        """Records on `error` that it came out of the hook's method `spec`."""
        if isinstance(error, Exception):
            error.add_note(f"  in {spec} of the hook {self.name}")
        elif isinstance(error, KeyboardInterrupt) and not (
            spec == "next_due" or self.saves_on_ctrl_c
        ):
            interrupts.mark(error, f"{spec} of the hook {self.name}")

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

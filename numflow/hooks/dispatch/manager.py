"""The pluggy manager through which a session calls all of its hooks.

pluggy orders the implementations of a hookspec, runs the wrappers, and traces the call. It gives
every implementation the same arguments, and does not say whose each result is. Hooks need both: a
hook gets the values of its own fetches. So each hook is registered through a `HookAdapter`, whose
methods forward to the hook's, and share the `Call` in progress.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from typing import Any, NoReturn

import pluggy

from numflow.errors import FailedPreconditionError
from numflow.graph.names import Names
from numflow.hooks.dispatch.adapter import HookAdapter, Method
from numflow.hooks.spec import PROJECT, Hook, hookimpl

Answers = list[tuple[HookAdapter, Any]]  # The results that are not `None`, each with its hook.
# Gives the context manager inside which a hook's method, of the given name, is to run.
Scope = Callable[[HookAdapter, str], contextlib.AbstractContextManager[None]]

_ANSWERED = {"step_targets", "next_due", "stops_at", "before_session_run", "narrow_run_args"}
_COMPLETED_BY_SAVES = {"after_session_run", "on_metrics"}
_REACTIONS = {"next_due", "before_session_run", *_COMPLETED_BY_SAVES}
CACHED_SUBSETS = 4096


class Call:
    """One call of a hookspec, while it is in progress.

    Attributes:
        own: Gives the value that a hook gets in place of the hookspec's last argument.
        scope: The context in which each method runs.
        ignored: An exception that `before_session_run` may raise in place of returning `None`.
        check: Is given the answers so far, after each that has feeds.
        reached: The methods that have been called.
        running: The latest of them.
        held: The methods to leave out.
        outer: The call during which this one was made.
    """

    outer: Call | None = None
    scope: Scope | None = None
    running: Method | None = None
    held: Collection[Method] = ()
    ignored: type[Exception] | tuple[()] = ()
    check: Callable[[Answers], None] | None = None

    def __init__(
        self,
        caller: pluggy.HookCaller,
        arguments: dict[str, Any],
        own: Callable[[HookAdapter], Any] | None = None,
    ) -> None:
        self.caller, self.arguments, self.own = caller, arguments, own
        self.answers: Answers = []
        self.reached: set[Method] = set()


class _Calls(threading.local):
    """A thread's innermost call, and the last error that was blamed on a hook."""

    current: Any = None
    blamed = 0  # The error's id.


class HookManager(pluggy.PluginManager):
    """A session's plugin manager, in which each hook is a plugin with the hook's name.

    Attributes:
        implemented, wrapped: The hookspecs that some hook implements, and that some hook wraps.
    """

    def __init__(self, hooks: Sequence[HookAdapter]) -> None:
        super().__init__(PROJECT)
        self.add_hookspecs(Hook)
        self._adapters, self._calls = hooks, _Calls()
        self._subsets: dict[tuple[str, tuple[HookAdapter, ...]], pluggy.HookCaller] = {}
        self.implemented = {method.spec for hook in hooks for method in hook.methods}
        self.wrapped = {x.spec for hook in hooks for x in hook.methods if x.is_wrapper}
        for hook in reversed(hooks):  # pluggy calls the last one registered first.
            names = Names()  # pluggy finds a plugin's methods by their names, in sorted order.
            for method in reversed(hook.methods):
                forward = _forwarder(self._calls, hook, method)
                forward.__wrapped__ = getattr(Hook(), method.spec)  # It has the spec's arguments.
                marker = hookimpl(specname=method.spec, **method.marks)
                setattr(hook, names.claim(method.spec), marker(forward))
            super().register(hook, hook.unique_name)

    @property
    def are_reacting(self) -> bool:
        """Whether this thread is inside a hook's reaction to a run or a report."""
        return (call := self._calls.current) is not None and call.caller.name in _REACTIONS

    def register(self, plugin: object, name: str | None = None) -> NoReturn:
        raise FailedPreconditionError("List a hook in MonitoredSession(graph, hooks) instead.")

    def caller(self, spec: str, hooks: tuple[HookAdapter, ...] | None = None) -> pluggy.HookCaller:
        """The caller of `spec` for all hooks, or only for `hooks`."""
        if hooks is None:
            return getattr(self.hook, spec)  # type: ignore[no-any-return]
        if (found := self._subsets.get((spec, hooks))) is None:
            if len(self._subsets) == CACHED_SUBSETS:
                self._subsets.clear()
            found = self._subsets[spec, hooks] = self.subset(spec, hooks)
        return found

    def subset(self, spec: str, hooks: Iterable[HookAdapter]) -> pluggy.HookCaller:
        """Makes a caller of `spec` for only `hooks`."""
        return self.subset_hook_caller(spec, set(self._adapters).difference(hooks))

    def make(self, call: Call) -> Answers:
        """Makes `call` through pluggy."""
        calls = self._calls
        call.outer, calls.current = calls.current, call
        try:
            call.caller(**call.arguments)
        finally:
            calls.current = call.outer
        return call.answers

    def call(self, spec: str, **arguments: Any) -> Answers:
        """Calls `spec` of every hook."""
        return self.make(Call(self.caller(spec), arguments)) if spec in self.implemented else []

    def call_despite_errors(self, spec: str, **arguments: Any) -> list[tuple[str, BaseException]]:
        """Calls `spec` of every hook, even if some raise. Returns their names and errors."""
        call, failures = Call(self.caller(spec), arguments), []
        while len(call.reached) < len(self._methods(spec, self._adapters)):
            before = len(call.reached)
            try:
                self.make(call)
            except BaseException as error:
                if len(call.reached) == before or not call.running:  # No hook raised it.
                    raise
                failures.append((call.running.hook_name, error))
        return failures

    def complete_calls(self) -> None:
        """Lets the hooks that have yet to hear of the current report and run do so now.

        Hooks marked `trylast` keep their turn, unless it is one of them that is running.
        """
        call = self._calls.current
        while call is not None:
            if call.caller.name in _COMPLETED_BY_SAVES and call.running:
                rest = Call(call.caller, call.arguments, call.own)
                due = {x.plugin for x in call.caller.get_hookimpls()}
                left = set(self._methods(call.caller.name, due)) - call.reached
                rest.reached = call.reached
                rest.held = {x for x in left if x.is_last and not call.running.is_last}
                if left.difference(rest.held):
                    self.make(rest)
            call = call.outer

    def _methods(self, spec: str, hooks: Iterable[Any]) -> list[Method]:
        return [x for hook in hooks for x in hook.methods if x.spec == spec]


def _forwarder(calls: _Calls, hook: HookAdapter, method: Method) -> Any:
    """The function that pluggy calls in place of `method`."""
    function, original, places = method.function, method.original, method.places

    def blame(error: BaseException) -> None:
        # An error that only passes through a wrapper already names the hook that raised it.
        if not (method.is_wrapper and calls.blamed == id(error)):
            calls.blamed = id(error)
            hook.annotate(error, method.spec)

    def ask(argument: Any) -> Any:
        """A faster `forward` for `next_due` and `before_session_run`, which may run each step."""
        try:
            answer = original(argument) if places else original()
        except BaseException as error:
            if isinstance(error, calls.current.ignored):
                return None
            blame(error)
            raise
        if answer is not None:
            (call := calls.current).answers.append((hook, answer))
            if call.check and getattr(answer, "feeds", None):
                call.check(call.answers)
        return answer

    def tell(run_context: Any, run_result: Any) -> None:
        """A faster `forward` for `after_session_run`."""
        call = calls.current
        if method not in call.reached and method not in call.held:
            call.reached.add(method)
            call.running = method
            try:
                if places == (1,):
                    original(call.own(hook))
                else:
                    function(run_context, call.own(hook))
            except BaseException as error:
                blame(error)
                raise

    def forward(*values: Any) -> Any:
        call = calls.current
        if method in call.reached or method in call.held:
            return None
        call.reached.add(method)
        call.running = method
        if call.own:
            values = (*values[:-1], call.own(hook))
        try:
            if call.scope:
                with call.scope(hook, method.name):
                    answer = function(*values)
            else:
                answer = function(*values)
        except BaseException as error:
            blame(error)
            raise
        if answer is not None:
            call.answers.append((hook, answer))
        return answer

    def wrap(*values: Any) -> Generator[None, Any, Any]:
        call = calls.current
        if method in call.reached or method in call.held:
            return (yield)
        call.reached.add(method)
        call.running = method
        if call.own and method.spec != "on_metrics":  # A wrapper may change all hooks' metrics.
            values = (*values[:-1], call.own(hook))
        wrapper = function(*values)
        outcome: Any = None

        def resume(how: Callable[[Any], Any], value: Any, part: str) -> StopIteration | None:
            with call.scope(hook, method.name + part) if call.scope else contextlib.nullcontext():
                try:
                    how(value)
                except StopIteration as stop:
                    return stop
                except BaseException as error:
                    blame(error)
                    raise
            return None

        if resume(wrapper.send, None, ""):
            raise RuntimeError(f"The wrapper {method.name} of {hook.name} did not yield.")
        try:
            outcome = yield
        except BaseException as error:
            stop = resume(wrapper.throw, error, "/after")
        else:
            stop = resume(wrapper.send, outcome, "/after")
        if stop is None:
            raise RuntimeError(f"The wrapper {method.name} of {hook.name} yielded twice.")
        if method.spec in _ANSWERED:
            is_old_style = isinstance(outcome, pluggy.Result)
            if not (is_old_style and outcome.exception):
                results = outcome.get_result() if is_old_style else stop.value
                call.answers = _with_owners(results, call.answers, hook)
                results = [answer for _, answer in call.answers]
                return outcome.force_result(results) if is_old_style else results
        return stop.value

    if method.is_wrapper:
        return wrap
    quick = {"next_due": ask, "before_session_run": ask, "after_session_run": tell}
    return quick.get(method.spec, forward)


def _with_owners(results: Any, before: Answers, wrapper: HookAdapter) -> Answers:
    """Finds the hook of each of a wrapper's `results`, given the answers that it received.

    An item that takes the place of another belongs to that one's hook, and any other new item to
    the wrapper. Anything but a list is the wrapper's own answer, beside the others.
    """
    if not isinstance(results, list):
        return before if results is None else [*before, (wrapper, results)]
    left, owners = list(before), list[HookAdapter | None]()
    for result in results:
        place = next((i for i, (_, answer) in enumerate(left) if answer is result), None)
        owners.append(None if place is None else left.pop(place)[0])
    replaced: Iterable[HookAdapter] = (x for x, _ in left) if len(results) >= len(before) else ()
    heirs = iter(replaced)
    pairs = [(x or next(heirs, wrapper), y) for x, y in zip(owners, results, strict=True)]
    return [(owner, result) for owner, result in pairs if result is not None]

"""A session's hooks, and the calls that need more than pluggy's loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from numflow import _nest, discovery
from numflow.declarations.freezing import Freezing
from numflow.declarations.hook_variables import HookVariables
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Tensor, contents
from numflow.graph.names import Names
from numflow.hooks import named
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.due_times import DueTimes
from numflow.hooks.dispatch.manager import Call, HookManager, Scope
from numflow.runtime import requests
from numflow.runtime.engine import Engine
from numflow.runtime.session import Session


class HookList:
    """A session's hooks: those listed, then installed plugins by name.

    Attributes:
        adapters: The hooks, in that order.
        manager: The plugin manager that calls them.
        due_times: When they are next due.
        owners: Each hook's share of the graph's variables.
        saves_on_ctrl_c: Whether any hook does.
        has_end: Whether any hook may want to see the last step when training ends.
    """

    def __init__(self, graph: Graph, hooks: Iterable[Any], with_plugins: bool) -> None:
        if isinstance(hooks, str) or not isinstance(hooks, Iterable):
            raise InvalidArgumentError(f"hooks must be a list of hooks, not {hooks!r}.")
        listed = [named.make(h, {}, with_plugins) if isinstance(h, str) else h for h in hooks]
        installed = discovery.installed_plugins() if with_plugins else []
        plugins = (HookAdapter(p.instance(), p.name) for p in installed)
        joining = (x for x in plugins if x.is_stateful or {*x.specs} - {"numflow_hooks"})
        self.adapters, names = [*map(HookAdapter, listed), *joining], Names()
        for x in self.adapters:
            x.unique_name = names.claim(x.name)
        self.manager, self._graph = HookManager(self.adapters), graph
        Freezing.of(graph).add_hooks(self.manager)
        owners = HookVariables.of(graph).owners_for([(x.name, x.hook) for x in self.adapters])
        self.owners = dict(zip(self.adapters, owners, strict=True))
        self.saves_on_ctrl_c = any(x.saves_on_ctrl_c for x in self.adapters)
        self.has_end = not self.manager.implemented.isdisjoint(("end", "after_last_step"))
        self.due_times = DueTimes(self.manager, self.adapters)
        self._asked: dict[Any, list[Any]] = {}  # Each optimizer's updates when it was asked about.

    def begin(self) -> None:
        """Calls `begin`. The variables that a hook makes there belong to it."""
        call = Call(self.manager.caller("begin"), {"graph": self._graph})
        call.scope, inside = self._owning(""), contents(self._graph)
        known = len(inside.state)
        self.manager.make(call)
        inside.mark_bookkeeping(*inside.state[known:])

    def add_step_targets(self, engine: Engine) -> None:
        """Calls `step_targets` for each optimizer whose training ops are new to the session."""
        graph, targets = self._graph, engine.step_targets
        for number, optimizer in enumerate(graph.optimizers):
            built = [x.update for x in TrainingOps.of(graph).all if x.optimizer is optimizer]
            if not built or list(map(id, built)) == list(map(id, self._asked.get(optimizer, []))):
                continue
            call = Call(self.manager.caller("step_targets"), {"optimizer": optimizer})
            call.scope = self._owning(f"/{number}", again=optimizer in self._asked)
            effects: dict[Any, Any] = {}
            for hook, answer in self.manager.make(call):
                try:
                    effects |= targets.effects_of(optimizer, requests.find_all(graph, answer))
                except Exception as error:
                    error.add_note(f"  in step_targets of the hook {hook.name}")
                    raise
            targets.set(optimizer, effects)
            self._asked[optimizer] = built
            if effects:
                engine.plans.add_guard(targets.for_run)

    def expected_fetches(self) -> Iterator[Tensor]:
        """The tensors in the hooks' `fetches` attributes, which they are likely to ask for."""
        graph = self._graph
        for x in self.adapters:
            for item in _nest.leaves(getattr(x.hook, "fetches", None) if x.is_scheduled else None):
                node = contents(graph).nodes.get(item) if isinstance(item, str) else item
                if isinstance(node, Tensor) and node.graph is graph:
                    yield node

    def close(self, session: Session, error: BaseException | None) -> None:
        """Calls each hook's `end`, or `on_error` if there is an `error`, even if some raise.

        The first error is the one that the caller gets, and it carries the later ones as notes.
        """
        first = error
        if error is None:
            failures = self.manager.call_despite_errors("end", session=session)
        else:
            failures = self.manager.call_despite_errors("on_error", session=session, error=error)
        for name, failure in failures:
            if first is None:
                first = failure
            elif failure is not first:
                first.add_note(f"  and on closing, the hook {name} raised {failure!r}")
        if first is not None and first is not error:
            raise first

    def _owning(self, place: str, again: bool = False) -> Scope:
        """The scope in which the variables that a hook's method makes become the hook's."""
        record = HookVariables.of(self._graph)
        return lambda hook, method: record.making(self.owners[hook], method + place, again=again)

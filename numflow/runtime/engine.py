"""The state behind a session, and its caches of plans."""

from __future__ import annotations

import collections
import functools
import secrets
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from numflow._memory import Array
from numflow.backends.base import Device
from numflow.compiler.lower import Pruned, Request
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.plan import Plan
from numflow.errors import FailedPreconditionError
from numflow.graph.graph import Graph
from numflow.graph.node import Node, ancestors, explain, predecessors
from numflow.graph.tensor import Tensor
from numflow.ops import sources, state
from numflow.runtime.executable import Executable

V = TypeVar("V")
Turns = tuple[tuple[Request, int], ...]  # The runs of a cycle, each with how often it repeats.
# Given the nodes that a run needs, the checks that are to join it.
Guard = Callable[[Sequence[Node]], Iterable[Node]]

CACHE_ENTRIES = 64
_INPUTS = sources.PLACEHOLDER, state.DRAW


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class Survey(NamedTuple):
    """What a run does, found without compiling it."""

    trains: bool
    advance: int | None  # The most that it adds to the global step, if that is known.
    always_advances: bool
    draws: frozenset[Node]


def _survey(request: Request) -> Survey:
    pruned = Pruned(request)
    draws = frozenset(node for node in pruned.nodes if node.op is state.DRAW)
    steps = pruned.writes.get(request.graph.global_step, [])
    has_predicate = any(len(write.inputs) > 2 for write in steps)
    return Survey(bool(pruned.writes), pruned.advance, bool(steps) and not has_predicate, draws)


def _recall(cache: collections.OrderedDict[Any, V], key: Hashable, make: Callable[[], V]) -> V:
    """A bounded cache that drops what was used longest ago."""
    if (value := cache.get(key)) is not None:
        cache.move_to_end(key)
        return value
    cache[key] = value = make()
    if len(cache) > CACHE_ENTRIES:
        cache.popitem(last=False)
    return value


class Engine:
    """A monitored session and the bare session that its hooks get share one engine.

    Callers hold `lock`, and call `catch_up` before anything else.
    """

    def __init__(self, graph: Graph, device: Device, seed: int | None) -> None:
        self.graph, self.device, self.lock = graph, device, threading.RLock()
        self.is_closed = False
        self.stop_requests = 0
        self.parts: dict[str, Stateful] = {}  # What else goes into checkpoints.
        self.guards: list[Guard] = []
        self.cycle: tuple[int, ...] | None = None  # The length and position of an unfinished cycle.
        self.cycle_to_resume: tuple[int, ...] | None = None  # The same, from a checkpoint.
        self._seed = next(s for s in (seed, graph._seed, secrets.randbits(63)) if s is not None)
        self._surveys: collections.OrderedDict[Request, Survey] = collections.OrderedDict()
        self._plans: collections.OrderedDict[Request, Plan] = collections.OrderedDict()
        self._executables: collections.OrderedDict[Hashable, Executable] = collections.OrderedDict()
        self._latest: tuple[Node, Executable] | None = None
        self._revision, self._initialised, self._generation = -1, 0, 0
        self.catch_up()

    @property
    def step(self) -> int:
        return self.device.step

    def catch_up(self, wanted: Sequence[Node] = ()) -> None:
        """Check that the session is open, and give values to any variables added since."""
        if self.is_closed:
            about = f" for {wanted[0].name!r}" if wanted else ""
            raise FailedPreconditionError(f"The session is closed and cannot be used{about}.")
        if (revision := self.graph._revision) != self._revision:
            self._forget()
            for variable in self.graph._state[self._initialised :]:
                self._initialise(variable)
                self._initialised += 1
            self._revision = revision

    def has_value(self, variable: Tensor) -> bool:
        return (
            not self.is_closed and variable.index <= self.graph._state[self._initialised - 1].index
        )

    def write(self, values: Mapping[Tensor, Any]) -> None:
        """Stores all of `values`, even if Ctrl-C comes in the middle."""

        def store() -> None:
            for variable, value in values.items():
                self.device.write(variable.name, value)

        try:
            store()
        except KeyboardInterrupt:
            store()
            raise

    def survey(self, request: Request) -> Survey:
        return _recall(self._surveys, request, lambda: _survey(request))

    def executable(self, turns: Turns, arrays: Sequence[Array]) -> Executable:
        shapes = tuple([array.shape for array in arrays])

        def link() -> Executable:
            plans = [(self._plan(request), repeat) for request, repeat in turns]
            return Executable(self.device, plans, turns[0][0].feeds, shapes)

        executable = _recall(self._executables, (turns, shapes), link)
        if self.device.generation != self._generation:  # The others hold outgrown memory.
            self._generation = self.device.generation
            self._executables.clear()
            self._latest = None
            self._executables[turns, shapes] = executable
        return executable

    def run(self, request: Request, arrays: Sequence[Array]) -> list[Any]:
        return self.executable(((request, 1),), arrays).run(arrays)

    def run_alone(self, node: Node) -> Any:
        """`run` of one node with no feeds. Repeats, as in a Python loop, skip the caches."""
        if self._latest is None or self._latest[0] is not node:
            fetches, targets = ((node,), ()) if isinstance(node, Tensor) else ((), (node,))
            self._latest = node, self.executable(((Request(self.graph, fetches, targets), 1),), ())
        results = self._latest[1].run(())
        return results[0] if results else None

    def add_guard(self, guard: Guard) -> None:
        if guard not in self.guards:
            self.guards.append(guard)
            self._forget()

    def close(self) -> None:
        self.device.require_idle()
        self.is_closed = True
        self._forget()
        self.device.close()

    def _forget(self) -> None:
        for cache in self._surveys, self._plans, self._executables:
            cache.clear()
        self._latest = None

    def _plan(self, request: Request) -> Plan:
        return _recall(self._plans, request, lambda: compile_plan(self._guarded(request)))

    def _guarded(self, request: Request) -> Request:
        """With the guards' checks, but for any that would need another feed or draw."""
        if not self.guards or request.dry:
            return request
        run = Pruned(request)
        known = set(run.nodes)

        def adds_no_input(check: Node) -> bool:
            new = ancestors([check], lambda n: () if n in run.fed else predecessors(n))
            return all(n in known or n in run.fed or n.op not in _INPUTS for n in new)

        checks = [c for guard in self.guards for c in guard(run.running) if adds_no_input(c)]
        return request._replace(targets=(*request.targets, *checks))

    def _initialise(self, variable: state.Variable) -> None:
        shape: Any = variable.shape
        blame = functools.partial(explain, variable)
        self.device.add_state(variable.name, shape, variable.dtype, blame)
        value: Any = self._seed if variable is self.graph._seed_slot else variable._initial
        if isinstance(value, Tensor):
            plan = compile_plan(Request(self.graph, (value,), dry=True))
            [value] = Executable(self.device, [(plan, 1)], (), ()).run(())
        self.device.write(variable.name, value)

"""Refusing to run an optimizer's op that ignores a later change of `trainable`.

`minimize` decides once which variables its op updates. A later switch is meant for a later
`minimize`, as in a GAN. Until there is one, the ops that would ignore the switch are refused.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from numflow.errors import FailedPreconditionError
from numflow.graph.declarations import Declarations
from numflow.graph.node import Node, ancestors, predecessors, written_by_user
from numflow.graph.op import Kind
from numflow.graph.origin import Origin, caller

if TYPE_CHECKING:
    from numflow.compiler.passes.lower import Request
    from numflow.graph.graph import Graph
    from numflow.ops.stateful.state import Variable

_CACHED_REQUESTS = 64


class _Update(NamedTuple):
    """An optimizer's op, by how the variables behind its loss were set when it was built."""

    trained: set[Variable]
    frozen: set[Variable]


class Freezing(Declarations):
    """A graph's record of the switches of `trainable` that its optimizers' ops do not follow.

    Attributes:
        ignored: For each such variable, the line that switched it and the ops that ignore it.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.ignored: dict[Variable, tuple[Origin, list[Node]]] = {}
        self._updates: dict[Node, _Update] = {}
        self._have_run: set[Node] = set()
        self._ops_of: dict[Request, set[Node]] = {}

    def note_switch(self, variable: Variable, trainable: bool) -> None:
        """Call it before `variable` is frozen or unfrozen."""
        if variable._is_frozen() != trainable:
            return
        self._add_new_ops()
        trained = [op for op, update in self._updates.items() if variable in update.trained]
        frozen = [op for op, update in self._updates.items() if variable in update.frozen]
        following, ignoring = (trained, frozen) if trainable else (frozen, trained)
        if following:  # A GAN's script may switch back after its last `minimize`.
            ignoring = [op for op in ignoring if op in self._have_run]
        self.ignored.pop(variable, None)
        if ignoring:
            self.ignored[variable] = caller(), ignoring
            self.mark_changed()  # Sessions must check even a repeated run again.

    def note_run(self, request: Request) -> None:
        """Records that training has begun for the optimizers' ops in `request`."""
        self._have_run |= self._ops_in(request)

    def check(self, request: Request) -> None:
        """Raises if `request` runs an op that ignores a switch."""
        self._add_new_ops()
        running = self._ops_in(request)
        for variable, (origin, ops) in self.ignored.items():
            for op in running.intersection(ops):
                change, effect = "unfrozen", "would not train it"
                if variable._is_frozen():
                    change, effect = "frozen", "would go on training it"
                raise FailedPreconditionError(
                    f"{variable.name!r} was {change} after this training op was built, and the op "
                    f"{effect}. Call minimize again and run the new op, which keeps the "
                    f"optimizer's state; or undo the change.\n  {change} at {origin}"
                    f"\n  built at {op.origin}"
                )

    def _ops_in(self, request: Request) -> set[Node]:
        if (found := self._ops_of.get(request)) is None:
            if len(self._ops_of) == _CACHED_REQUESTS:
                self._ops_of.clear()
            ops = {op for optimizer in self.graph._optimizers for op, _ in optimizer._applied}
            roots = (*request.fetches, *request.targets) if ops and not request.dry else ()
            found = self._ops_of[request] = ops.intersection(ancestors(roots))
        return found

    def _add_new_ops(self) -> None:
        """Every switch comes here first, so the settings are still those that a new op saw."""
        for optimizer in self.graph._optimizers:
            for op, pairs in optimizer._applied:
                if op in self._updates:
                    continue
                # A gradient need not read its loss, but it names the loss as its source.
                nodes = set(ancestors([op], lambda x: (*predecessors(x), written_by_user(x))))
                effects = (x for x in nodes if x.op.kind is Kind.EFFECT and x.inputs)
                written = {w for _, w in pairs} | {x.inputs[0] for x in effects}
                # A running average takes part through the results that its samples come with.
                used = [
                    v
                    for v in self.graph.variables
                    if not nodes.isdisjoint(getattr(v, "_samples", [v]))
                ]
                self._updates[op] = _Update(
                    trained={v for v in used if v in written and not v._is_frozen()},
                    frozen={v for v in used if v not in written and v._is_frozen()},
                )
                for variable in used:
                    self.ignored.pop(variable, None)

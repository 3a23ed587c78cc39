"""The check that refuses to run a training op which ignores a later change of `trainable`.

`minimize` decides once which variables its op updates. A later switch of `trainable` is meant for a
later `minimize`, as in a GAN. Until there is one, the ops that would ignore the switch are refused.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from numflow.declarations.training_ops import TrainingOps
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph, Node, Variable
from numflow.graph.declarations import Declarations
from numflow.graph.op import Kind
from numflow.graph.origin import Origin, caller
from numflow.graph.walk import ancestors, predecessors, written_by_user

_CACHED_REQUESTS = 64


class Statistic(Variable):
    """The base class of a variable that training ops update from samples, not from a gradient.

    Its `trainable` is always false, so it says by a method whether it is frozen.
    """

    __slots__ = ()

    def is_frozen(self) -> bool:
        """Whether a training op that is built now would leave the variable alone."""
        raise NotImplementedError

    def sampled_results(self) -> Iterable[Node]:
        """The tensors that its samples come with. A loss that uses one of them updates it."""
        raise NotImplementedError


class _Request(Protocol):
    """What the check needs of the compiler's `Request`."""

    @property
    def fetches(self) -> tuple[Node, ...]: ...
    @property
    def targets(self) -> tuple[Node, ...]: ...
    @property
    def dry(self) -> bool: ...


class _Settings(NamedTuple):
    """How the variables behind a training op's loss were set when the op was built."""

    trained: set[Variable]
    frozen: set[Variable]


class Freezing(Declarations):
    """A graph's record of the switches of `trainable` that its training ops do not follow.

    Attributes:
        ignored: For each such variable, the line that switched it and the ops that ignore it.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.ignored: dict[Variable, tuple[Origin, list[Node]]] = {}
        self._settings: dict[Node, _Settings] = {}
        self._have_run: set[Node] = set()
        self._ops_of: dict[_Request, set[Node]] = {}

    def note_switch(self, variable: Variable, trainable: bool) -> None:
        """Records which ops would ignore a switch. Call it before `variable` is switched."""
        if _is_frozen(variable) != trainable:
            return
        self._add_new_ops()
        trained = [op for op, then in self._settings.items() if variable in then.trained]
        frozen = [op for op, then in self._settings.items() if variable in then.frozen]
        following, ignoring = (trained, frozen) if trainable else (frozen, trained)
        if following:  # A GAN's script may switch back after its last `minimize`.
            ignoring = [op for op in ignoring if op in self._have_run]
        self.ignored.pop(variable, None)
        if ignoring:
            self.ignored[variable] = caller(), ignoring
            self.mark_changed()  # Sessions must check even a repeated run again.

    def note_run(self, request: _Request) -> None:
        """Records that training has begun for the training ops in `request`."""
        self._have_run |= self._ops_in(request)

    def check(self, request: _Request) -> None:
        """Raises if `request` runs an op that ignores a switch."""
        self._add_new_ops()
        running = self._ops_in(request)
        for variable, (origin, ops) in self.ignored.items():
            for op in running.intersection(ops):
                change, effect = "unfrozen", "would not train it"
                if _is_frozen(variable):
                    change, effect = "frozen", "would go on training it"
                raise FailedPreconditionError(
                    f"{variable.name!r} was {change} after this training op was built, and the op "
                    f"{effect}. Call minimize again and run the new op, which keeps the "
                    f"optimizer's state; or undo the change.\n  {change} at {origin}"
                    f"\n  built at {op.origin}"
                )

    def _ops_in(self, request: _Request) -> set[Node]:
        if (found := self._ops_of.get(request)) is None:
            if len(self._ops_of) == _CACHED_REQUESTS:
                self._ops_of.clear()
            ops: set[Node] = {training.op for training in TrainingOps.of(self.graph).all}
            roots = (*request.fetches, *request.targets) if ops and not request.dry else ()
            found = self._ops_of[request] = ops.intersection(ancestors(roots))
        return found

    def _add_new_ops(self) -> None:
        """Records the settings of the training ops that were built since the last call.

        Every switch calls this first, so the settings are still those that the new ops saw.
        """
        for training in TrainingOps.of(self.graph).all:
            if training.op in self._settings:
                continue
            # A gradient need not read its loss, but it names the loss as its source.
            nodes = set(ancestors([training.op], lambda x: (*predecessors(x), written_by_user(x))))
            effects = (x for x in nodes if x.op.kind is Kind.EFFECT and x.inputs)
            written = {w for _, w in training.gradients} | {x.inputs[0] for x in effects}
            used = [v for v in self.graph.variables if not nodes.isdisjoint(_read_through(v))]
            self._settings[training.op] = _Settings(
                trained={v for v in used if v in written and not _is_frozen(v)},
                frozen={v for v in used if v not in written and _is_frozen(v)},
            )
            for variable in used:
                self.ignored.pop(variable, None)


def _is_frozen(variable: Variable) -> bool:
    return variable.is_frozen() if isinstance(variable, Statistic) else not variable.trainable


def _read_through(variable: Variable) -> Iterable[Node]:
    """The nodes through which `variable` takes part in a loss."""
    return variable.sampled_results() if isinstance(variable, Statistic) else [variable]

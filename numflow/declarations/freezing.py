"""Which training ops follow a change of `trainable` that comes after they were built.

A switch may also be meant for a later `minimize`, as in a GAN. So a switch is only recorded here,
and a later op that uses the variable cancels it. Sessions call `settle` before they run anything,
which rebuilds the ops that are to follow the remaining switches.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph, Node, Variable, contents
from numflow.graph.declarations import Declarations
from numflow.graph.origin import Origin, caller
from numflow.graph.variables import set_trainable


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


def is_frozen(variable: Variable) -> bool:
    return variable.is_frozen() if isinstance(variable, Statistic) else not variable.trainable


class Rebuildable(Protocol):
    """A training op that can be rebuilt to train other variables. `optimizers/variants.py` has it.

    Attributes:
        op: The operation, which stays the same object.
        key: Its name in checkpoints.
        trained, frozen: The variables behind its loss that it was built to update, and those that
            it leaves alone because they were frozen then.
        fixed_by: If the op cannot be rebuilt, the reason.
    """

    op: Node
    key: str
    fixed_by: str | None

    @property
    def trained(self) -> set[Variable]: ...
    @property
    def frozen(self) -> set[Variable]: ...

    def closeness(self, variable: Variable) -> int | None:
        """How well a variable of `frozen` fits among those trained; `None` if it cannot join."""

    def rebuild(self, flipped: frozenset[Variable]) -> None:
        """Makes the op treat `flipped` in the opposite way to how it was built."""


class LayerSetting(Protocol):
    """A layer's variables, and those that its `trainable = False` froze; `None` if it trains."""

    @property
    def variables(self) -> list[Variable]: ...

    frozen: set[Variable] | None


class Hooks(Protocol):
    """The hooks of one session."""

    @property
    def are_reacting(self) -> bool:
        """Whether this thread is inside a hook's reaction to a run or a report."""


@dataclass
class _Switches:
    """The history of one variable's `trainable`, since the first change that an op had to follow.

    Attributes:
        origin, known: The line of the latest switch, and how many ops there were then.
        ops: The ops that now treat the variable in the opposite way to how they were built.
        reached: All ops that have been in `ops`. They may have optimizer state for the variable.
        refusing: The ops that should follow the latest switch, and cannot.
        is_pending: Whether none of `ops` has run since the latest switch.
        has_run: Whether an op has ever run while it was in `ops`.
        start: `trainable` and `ops` before the first switch that followed the opening of a session.
            Earlier switches are part of building the graph, so checkpoints leave them out.
        is_own: Whether the program itself made the latest such switch, and not a restore or a hook.
            A hook repeats its switch when training repeats those steps, but the program does not.
    """

    origin: Origin
    known: int = 0
    ops: frozenset[Rebuildable] = frozenset()
    reached: set[Rebuildable] = field(default_factory=set)
    refusing: frozenset[Rebuildable] = frozenset()
    is_pending: bool = False
    has_run: bool = False
    start: tuple[bool, frozenset[Rebuildable]] | None = None
    is_own: bool = False


class Freezing(Declarations):
    """A graph's record of the changes of `trainable` that its training ops must follow.

    Attributes:
        layers: The layers that have been called, by path.
        late_state: The optimizers' variables that rebuilding has made. Older checkpoints lack them.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.layers: dict[str, LayerSetting] = {}
        self.late_state: list[Variable] = []
        self._hooks: weakref.WeakSet[Hooks] = weakref.WeakSet()
        self._ops: list[Rebuildable] = []
        self._have_run: set[Rebuildable] = set()
        self._switches: dict[Variable, _Switches] = {}
        self._has_session = self._is_unsettled = False
        self._lock = threading.RLock()

    def add_op(self, new: Rebuildable) -> None:
        """Records a new training op. The pending switches of its variables were meant for it."""
        self._ops.append(new)
        for variable, switches in list(self._switches.items()):
            is_open = switches.is_pending or switches.refusing
            if is_open and (variable in new.trained or variable in new.frozen):
                self._set(switches, frozenset())
                if not switches.has_run:
                    del self._switches[variable]

    def fix(self, op: Node, reason: str) -> None:
        """Follows the switches so far, and then refuses any later one for the training op `op`."""
        self.settle()
        for each in self._ops:
            if each.op is op:
                each.fixed_by = reason

    def add_hooks(self, hooks: Hooks) -> None:
        """Lets the switches that a session's `hooks` make be told from the program's."""
        with self._lock:
            self._hooks.add(hooks)

    def note_switch(self, variable: Variable, trainable: bool) -> None:
        """Decides which ops follow a switch. Call it before `variable` is switched."""
        if not self._ops:
            return
        with self._lock:
            is_own = not any(x.are_reacting for x in self._hooks)
            if is_frozen(variable) != trainable:
                if (switches := self._switches.get(variable)) and switches.start:
                    switches.is_own |= is_own
                return
            switches = self._switches.get(variable) or _Switches(caller())
            before = switches.ops
            wanted = self._opposed(variable, trainable, switches)
            joining = self._closest(variable, wanted) if trainable else wanted
            able = frozenset(x for x in joining if not x.fixed_by)
            # An op that was fixed in an earlier variant must keep that one.
            fixed = frozenset(x for x in before if x.fixed_by)
            if not (wanted or before or switches.refusing):
                return
            self._switches[variable] = switches
            if self._has_session:
                switches.start, switches.is_own = switches.start or (not trainable, before), is_own
            self._set(switches, able | fixed)
            switches.origin, switches.known = caller(), len(self._ops)
            switches.refusing = ((joining or wanted) - able) ^ fixed

    def note_run(self, running: Iterable[Node]) -> None:
        """Records that the nodes `running` are about to train. Raises if one ignores a switch."""
        nodes = set(running)
        ops = {x for x in self._ops if x.op in nodes}
        for variable, switches in self._switches.items():
            for refusing in switches.refusing & ops:
                raise _refusal(variable, switches.origin, refusing)
            if switches.ops & ops:
                switches.is_pending, switches.has_run = False, True
        self._have_run |= ops

    def settle(self) -> None:
        """Rebuilds the ops that have switches to follow. Each session calls it to catch up."""
        with self._lock:
            self._has_session = True
            if self._is_unsettled:
                for op in self._ops:
                    self._rebuild(op, (v for v, x in self._switches.items() if op in x.ops))
                self._is_unsettled = False

    def state_dict(self) -> dict[str, Any]:
        """The switches that were made once a session had been opened, for a checkpoint."""
        variables = {
            variable.name: {
                "trainable": not is_frozen(variable),
                "ops": sorted(op.key for op in switches.ops),
                "reached": sorted(op.key for op in switches.reached),
            }
            for variable, switches in self._switches.items()
            if switches.start
        }
        layers = {
            path: sorted(variable.name for variable in layer.frozen)
            for path, layer in self.layers.items()
            if layer.frozen is not None
        }
        return {"variables": variables, "layers": layers} if variables or layers else {}

    def load_state_dict(self, state: Mapping[str, Any], *, overrides: bool) -> None:
        """Goes back to stored switches. Only with `overrides` does it undo the program's own."""
        stored, by_key = state.get("variables", {}), {op.key: op for op in self._ops}
        variables, changed = {v.name: v for v in self.graph.variables}, set[Variable]()
        with self._lock:
            for name, variable in variables.items():
                switches, entry = self._switches.get(variable), stored.get(name)
                if entry is not None:
                    switches = self._switches.setdefault(variable, switches or _Switches(caller()))
                    switches.start = switches.start or (not is_frozen(variable), switches.ops)
                    switches.reached |= {by_key[x] for x in entry["reached"] if x in by_key}
                if switches and switches.start and (overrides or not switches.is_own):
                    trainable, ops = switches.start
                    if entry is not None:
                        trainable = entry["trainable"]
                        ops = frozenset(by_key[x] for x in entry["ops"] if x in by_key)
                    if (trainable, ops) != (not is_frozen(variable), switches.ops):
                        self._put_back(variable, switches, trainable, ops)
                        changed.add(variable)
            for path, layer in self.layers.items() if changed else ():
                if not changed.isdisjoint(layer.variables):
                    names = state.get("layers", {}).get(path)
                    found = {variables[x] for x in names or () if x in variables}
                    layer.frozen = None if names is None else found

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Undoes any `load_state_dict` inside the block, if the block raises."""
        before = self.state_dict()
        try:
            yield
        except BaseException:
            self.load_state_dict(before, overrides=True)
            raise

    def _put_back(
        self, variable: Variable, switches: _Switches, trainable: bool, ops: frozenset[Rebuildable]
    ) -> None:
        """Makes a switch as a checkpoint has it."""
        set_trainable(variable, trainable and not isinstance(variable, Statistic))
        opposed = frozenset(x for x in ops if variable in (x.frozen if trainable else x.trained))
        able = _able(variable, trainable, ops)
        fixed = frozenset(x for x in switches.ops if x.fixed_by)
        self._set(switches, able | fixed)
        switches.refusing, switches.known = (opposed - able) ^ fixed, len(self._ops)
        switches.is_pending, switches.has_run = False, True
        self._have_run.update(self._ops)

    def replay(self, state: Mapping[str, Any], catch_up: Callable[[], None]) -> None:
        """Lets a session see, for a moment, all that the stored job ever trained as trained.

        Optimizers and hooks then make their variables for a layer that has been frozen again.
        """
        names = state.get("variables", {}).keys()
        stored = {v: x for v, x in self._switches.items() if v.name in names}
        now = {v: x.ops for v, x in stored.items()}
        then = {
            v: frozenset(x for x in switches.ops if x.fixed_by) | _able(v, True, switches.reached)
            for v, switches in stored.items()
        }

        def use(ops: dict[Variable, frozenset[Rebuildable]]) -> None:
            for variable, switches in stored.items():
                switches.ops = ops[variable]
            self._is_unsettled = True
            self.mark_changed()

        if then != now:
            use(then)
            try:
                catch_up()
            finally:
                use(now)

    def _opposed(
        self, variable: Variable, trainable: bool, switches: _Switches
    ) -> frozenset[Rebuildable]:
        """The ops that were built with the other setting, and are to follow a switch."""
        trained = [x for x in self._ops if variable in x.trained]
        frozen = [x for x in self._ops if variable in x.frozen]
        agreeing, opposed = (trained, frozen) if trainable else (frozen, trained)
        if trainable and (switches.ops or switches.refusing):
            # This ends a freeze. A GAN's generator must not start to train the discriminator.
            opposed = [x for x in opposed if x in self._ops[switches.known :]]
        if agreeing:  # A GAN's script may switch back after its last `minimize`.
            opposed = [x for x in opposed if x in self._have_run]
        return frozenset(opposed)

    def _closest(self, variable: Variable, ops: frozenset[Rebuildable]) -> frozenset[Rebuildable]:
        """Those of `ops` among whose variables the unfrozen `variable` fits best."""
        scores = {op: score for op in ops if (score := op.closeness(variable)) is not None}
        return frozenset(op for op in scores if scores[op] == max(scores.values()))

    def _set(self, switches: _Switches, ops: frozenset[Rebuildable]) -> None:
        switches.ops, switches.refusing, switches.is_pending = ops, frozenset(), bool(ops)
        switches.reached |= ops
        self._is_unsettled = True
        self.mark_changed()

    def _rebuild(self, op: Rebuildable, flipped: Iterable[Variable]) -> None:
        state = contents(self.graph).state
        known = len(state)
        op.rebuild(frozenset(flipped))
        self.late_state += state[known:]


def _able(
    variable: Variable, trainable: bool, ops: Iterable[Rebuildable]
) -> frozenset[Rebuildable]:
    """Those of `ops` that were built with the other setting, and can change to `trainable`."""
    free = [x for x in ops if not x.fixed_by]
    if not trainable:
        return frozenset(x for x in free if variable in x.trained)
    return frozenset(x for x in free if variable in x.frozen and x.closeness(variable) is not None)


def _refusal(variable: Variable, origin: Origin, op: Rebuildable) -> FailedPreconditionError:
    change, effect = "unfrozen", "would not train it"
    if is_frozen(variable):
        change, effect = "frozen", "would go on training it"
    reason = op.fixed_by or "it was given a list of other variables, or gradients made by hand"
    return FailedPreconditionError(
        f"{variable.name!r} was {change} after this training op was built, and the op {effect}, "
        f"because {reason}. Call minimize again and run the new op, or undo the change."
        f"\n  {change} at {origin}\n  built at {op.op.origin}"
    )

"""The variants of a training op: one for each set of variables that is frozen or unfrozen later.

The operation that the user holds is a group. Changing the variant replaces what that group runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from numflow.declarations.freezing import Statistic, is_frozen
from numflow.declarations.training_ops import AccumulationWindow, Update
from numflow.graph.core import Node, Operation, Variable
from numflow.graph.walk import ancestors, predecessors, written_by_user
from numflow.optimizers.contribution import Pairs, StepSpec, tensors_in
from numflow.transforms.reverse import gradients


class Variant(NamedTuple):
    """What a training op does for one set of variables.

    Attributes:
        effects: The ops of one run.
        update: The tensors of its update.
        window, flush_effects: Where gradients wait, if they do, and the ops that apply them early.
        pairs: One batch's gradients.
    """

    effects: list[Node]
    update: Update
    window: AccumulationWindow | None = None
    flush_effects: tuple[Node, ...] = ()
    pairs: Pairs = []  # noqa: RUF012 - A named tuple's default, which nothing changes.


class Variants:
    """Builds and keeps the variants of the training op `op`. It is `freezing.Rebuildable`.

    Args:
        spec: What the op was built from.
        can_differentiate: Whether the gradients are those of `spec.loss`, unaltered.
        build: Builds the variant for a `StepSpec`.
        install: Is called with each variant that takes over, to update the records.
    """

    def __init__(
        self,
        op: Operation,
        key: str,
        spec: StepSpec,
        first: Variant,
        can_differentiate: bool,
        build: Callable[[StepSpec], Variant],
        install: Callable[[Variant], None],
    ) -> None:
        self.op: Node = op
        self.key = key
        self.fixed_by: str | None = None
        self._spec, self._can_differentiate = spec, can_differentiate
        self._build, self._install = build, install
        self._was_frozen = {v: is_frozen(v) for v in op.graph.variables}
        self._current = frozenset[Variable]()
        self._built = {self._current: first}

    @functools.cached_property
    def trained(self) -> set[Variable]:
        written = {*(w for _, w in self._spec.pairs), *self._spec.statistics}
        return {v for v in written if v in self._used and not self._was_frozen[v]}

    @functools.cached_property
    def frozen(self) -> set[Variable]:
        given = {w for _, w in self._spec.pairs}
        return {v for v in self._used if self._was_frozen[v] and v not in given}

    def closeness(self, variable: Variable) -> int | None:
        """The depth of the innermost layer that holds both `variable` and a trained variable.

        It is `None` if the op's list of variables left out others of that layer.
        """
        path, given = _path(variable), {w for _, w in self._spec.pairs}
        depth = max(n for w in given for n in range(len(path) + 1) if _path(w)[:n] == path[:n])
        if isinstance(variable, Statistic):
            return depth
        near = (v for v in self._used if _path(v)[:depth] == path[:depth] and v not in given)
        others = [v for v in near if not (self._was_frozen[v] or isinstance(v, Statistic))]
        if self._spec.loss is None or not self._can_differentiate:
            return None
        is_whole = not others or all(g is None for g in gradients(self._spec.loss, others))
        return depth if is_whole else None

    def rebuild(self, flipped: frozenset[Variable]) -> None:
        if flipped == self._current:
            return
        if flipped not in self._built:
            statistics = {v for v in flipped if isinstance(v, Statistic)}
            weights = flipped - statistics
            spec = self._spec._replace(
                statistics=self._spec.statistics ^ statistics,
                frozen=weights & self.trained,
                unfrozen=weights & self.frozen,
            )
            self._built[flipped] = self._build(spec)
        variant, self._current = self._built[flipped], flipped
        self.op.controls = tuple(variant.effects)
        if variant.window:
            variant.window.flush.controls = variant.flush_effects
        self._install(variant)

    @functools.cached_property
    def _used(self) -> set[Variable]:
        """The float variables that take part in the loss, or that the op was told to train."""
        roots = [*tensors_in(self._spec.pairs), *(w for _, w in self._spec.pairs)]
        roots += [] if self._spec.loss is None else [self._spec.loss]
        # A gradient need not read its loss, but it names the loss as its source.
        nodes = set(ancestors(roots, lambda x: (*predecessors(x), written_by_user(x))))
        return {
            v
            for v in self._was_frozen
            if v.dtype.kind == "f"
            and not nodes.isdisjoint(v.sampled_results() if isinstance(v, Statistic) else [v])
        }


def _path(variable: Variable) -> list[str]:
    """The names of the layers that hold `variable`, outermost first."""
    return variable.name.split("/")[:-1]

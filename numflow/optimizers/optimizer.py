"""What all optimizers share: finding gradients, checking them, and naming state."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

import numflow as nf
from numflow._arguments import optional_name
from numflow.declarations.training_ops import AccumulationWindow, TrainingOp, TrainingOps
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import blaming
from numflow.graph.graph import Graph
from numflow.graph.node import Node, Operation, ancestors, explain, predecessors, written_by_user
from numflow.graph.tensor import Tensor, type_of
from numflow.ops.stateful import running_averages
from numflow.ops.stateful.state import Variable
from numflow.optimizers import sparse
from numflow.runtime.accumulators.sparse import IndexedSlices

Gradient = Tensor | IndexedSlices
Pairs = list[tuple[Gradient, Variable]]


class Optimizer(abc.ABC):
    """Turns gradients into an operation that updates variables.

    Attributes:
        loss: What `compute_gradients` or `minimize` was last given.
    """

    def __init__(self, name: str | None) -> None:
        self.loss: Tensor | None = None
        self._name = optional_name(name) or type(self).__name__.lower()
        self._home: tuple[Graph, str] | None = None
        self._last: AccumulationWindow | None = None
        self._state: dict[str, Variable] = {}
        self._applied: list[tuple[Operation, Pairs]] = []  # One for each `apply_gradients`.
        self._losses: dict[Operation, Tensor] = {}  # For those of them whose loss is known.
        self._origins: dict[Tensor, Tensor] = {}  # The loss of each gradient that is unaltered.

    @property
    def lr_scale(self) -> Variable:
        """A float64 variable, at first 1, that multiplies the learning rate. Hooks may set it."""
        if self._home is None:
            self._join(context.graph_of())
        return self._variable("lr_scale", lambda: np.float64(1))

    def minimize(
        self,
        loss: Tensor,
        variables: Iterable[Variable] | None = None,
        *,
        advance_step: bool = True,
        name: str | None = None,
    ) -> Operation:
        """An operation that takes one step down the gradient of the scalar `loss`."""
        pairs = self.compute_gradients(loss, variables)
        return self.apply_gradients(pairs, advance_step=advance_step, name=name)

    def compute_gradients(self, loss: Tensor, variables: Iterable[Variable] | None = None) -> Pairs:
        """(gradient, variable) for those of `variables` that `loss` depends on.

        By default they are all the trainable variables of the graph. The gradient of a sparse
        embedding is an `IndexedSlices` of tensors.
        """
        if not isinstance(loss, Tensor):
            raise InvalidArgumentError(f"The loss must be a tensor, not {loss!r}.")
        if any(size != 1 for size in loss.shape):
            complaint = f"is {type_of(loss)}, but a loss must be a scalar; take its nf.mean"
            raise InvalidArgumentError(explain(loss, complaint))
        if variables is None:
            variables = [variable for variable in loss.graph.variables if variable.trainable]
        if not isinstance(variables, Iterable):
            raise InvalidArgumentError(
                f"Expected variables, such as layer.trainable_variables, not {variables!r}."
            )
        unique = list(dict.fromkeys([variables] if isinstance(variables, Variable) else variables))
        found = zip(nf.gradients(loss, unique), unique, strict=True)
        pairs: Pairs = [
            (sparse.as_slices(g, w) if isinstance(w, Variable) and w._is_sparse else g, w)
            for g, w in found
            if g is not None
        ]
        if not pairs:
            raise InvalidArgumentError(explain(loss, "depends on none of the variables to train"))
        for gradient, w in pairs:
            if isinstance(w, Variable) and w._is_sparse and sparse.comes_from_a_scan(gradient):
                message = f"{w.name!r} is looked up inside a scan, so its gradient is dense"
                warnings.warn(
                    f"{message}, which is slow. Look it up before the scan.", stacklevel=2
                )
        self.loss = loss
        self._origins |= {tensors_of(gradient)[-1]: loss for gradient, _ in pairs}
        return pairs

    def apply_gradients(
        self,
        pairs: Iterable[tuple[Any, Variable]],
        *,
        advance_step: bool = True,
        name: str | None = None,
    ) -> Operation:
        """An operation that updates each variable, and by default advances the global step.

        An `IndexedSlices` updates only its rows, of the variable and of the optimizer's state.
        """
        blame, pairs = blaming(type(self).__name__, name), list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InvalidArgumentError(blame("takes (gradient, variable) pairs"))
        pairs = [(gradient, variable) for gradient, variable in pairs if gradient is not None]
        if not pairs:
            raise InvalidArgumentError(blame("was given no gradients"))
        for _, variable in pairs:
            if not isinstance(variable, Variable) or variable.dtype.kind != "f":
                raise InvalidArgumentError(blame(f"updates float variables, not {variable!r}"))
        graph = context.graph_of(x for g, w in pairs for x in (*tensors_of(g), w))
        with graph, context.setting(context.SCOPE, f"{self._join(graph)}/"):
            checked = [(_checked(gradient, variable), variable) for gradient, variable in pairs]
            for (given, _), (gradient, _) in zip(pairs, checked, strict=True):
                if isinstance(x := tensors_of(given)[-1], Tensor) and x in self._origins:
                    self._origins[tensors_of(gradient)[-1]] = self._origins[x]
            effects = self._apply(checked, advance_step)
        operation = nf.group(effects, running_averages.updates_for(checked), name=name)
        self._applied.append((operation, checked))
        if len(losses := losses_of(x for g, _ in checked for x in tensors_of(g))) == 1:
            self._losses[operation] = losses[0]
        if self not in graph._optimizers:  # A wrapper has taken its place, but it works alone too.
            graph._optimizers.append(self)
        records = TrainingOps.of(graph).all
        records.append(
            TrainingOp(operation, self, checked, self._losses.get(operation), self._last)
        )
        records.sort(key=lambda record: graph.optimizers.index(record.optimizer))
        return operation

    @abc.abstractmethod
    def _apply(self, pairs: Pairs, advance_step: bool) -> list[Node]:
        """The effects of one run, given gradients that fit their variables."""

    def _end_of_data(self, nodes: Container[Node]) -> list[Operation]:
        """What is left to do when the run of `nodes` finds, without notice, that its data ended."""
        return []

    def _join(self, graph: Graph) -> str:
        """The optimizer's path in `graph`, which is the only one that it can serve."""
        if self._home is None:
            self._home = graph, graph._paths.claim(self._name)
            graph._optimizers.append(self)
        if self._home[0] is not graph:
            raise InvalidArgumentError(
                blaming("The optimizer", self._name)("belongs to another graph")
            )
        return self._home[1]

    def _variable(self, role: str, initial: Callable[[], Any]) -> Variable:
        assert self._home is not None
        if role not in self._state:
            with self._home[0], context.setting(context.SCOPE, f"{self._home[1]}/"):
                self._state[role] = Variable(initial(), role, trainable=False)
            self._home[0]._bookkeeping.add(self._state[role])
        return self._state[role]

    def _zeros_for(self, variable: Variable, role: str) -> Variable:
        return self._variable(f"{variable.name}/{role}", lambda: nf.zeros_like(variable))


def tensors_of(gradient: Gradient) -> tuple[Tensor, ...]:
    return gradient[:2] if isinstance(gradient, IndexedSlices) else (gradient,)


def losses_of(gradients: Iterable[Tensor]) -> list[Tensor]:
    """The scalars that `gradients` were derived from."""
    # The nodes of a gradient name those of the forward pass as their sources.
    forward = {written_by_user(x) for x in ancestors(gradients) if x.source is not None}
    inputs = (x for node in forward for x in predecessors(node))
    last = forward.difference(ancestors(inputs, lambda x: (*predecessors(x), written_by_user(x))))
    scalars = (x for x in last if isinstance(x, Tensor) and set(x.shape) <= {1})
    return sorted(scalars, key=lambda x: x.index)


def _checked(value: Any, variable: Variable) -> Gradient:
    if isinstance(value, IndexedSlices):
        return sparse.checked(value, variable)
    gradient = nf.cast(value, variable.dtype)
    sizes = zip(gradient.shape, variable.shape, strict=False)
    if gradient.ndim != variable.ndim or any(have not in (None, want) for have, want in sizes):
        complaint = f"is {type_of(gradient)}, which is no gradient for {variable!r}"
        raise InvalidArgumentError(explain(gradient, complaint))
    return nf.broadcast_to(gradient, variable.shape)

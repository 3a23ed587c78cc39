"""The graph: it names nodes and lists the state that a session holds."""

from __future__ import annotations

import difflib
import itertools
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

import numflow
from numflow._arguments import optional_name, optional_seed
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.graph import context
from numflow.graph.freezing import Freezing
from numflow.graph.node import Node
from numflow.graph.origin import caller
from numflow.graph.tensor import Tensor

if TYPE_CHECKING:
    from numflow.ops.stateful.state import Variable

N = TypeVar("N", bound=Node)


class Names:
    """Hands out each name once, and later as `name_1`, `name_2` and so on."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name


class Graph:
    """A computation. Ops made inside `with graph:`, or from its tensors, join it.

    `seed` fixes initial weights, shuffling and random ops. Without one, each session picks its own.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._seed = optional_seed(seed)
        self._indices = itertools.count()
        self._nodes: dict[str, Node] = {}
        self._names = Names()
        self._paths = Names()  # Of layers, optimizers, datasets and random ops.
        self._ambiguous: set[str] = set()
        self._state: list[Variable] = []  # The variables, the seed and the counters.
        self._trained: set[Node] = set()  # All that a write depends on, other than a metric's.
        self._trained_draws: list[Node] = []  # The draws among those, in the order found.
        self._unfeedable: set[Node] = set()  # What computes the row numbers that datasets trust.
        self._revision = 0  # Changes whenever open sessions have to catch up.
        self._slopes: dict[Tensor, dict[Tensor, Tensor]] = {}  # Forward derivatives, for reuse.
        self._optimizers: list[Any] = []
        self._freezing = Freezing(self)
        # For each call of a layer in training mode: its nodes' indices, its path, and `training`.
        self._training_calls: list[tuple[range, str, Any]] = []
        self._readers: dict[Any, tuple[Tensor, Any]] = {}  # For a dataset: its counter and batch.
        # For a predicate that is false until a count of runs fills a window, or the data ends.
        self._windows: dict[Tensor, tuple[Tensor, int]] = {}
        self._resources: dict[str, Any] = {}  # By path: declarations of what host ops work on.
        state = numflow.ops.stateful.state
        with self, context.setting(context.SCOPE, ""):
            self._global_step = state.Variable(np.int64(0), "global_step", trainable=False)
            self._seed_slot = state.Slot(np.int64(0), "numflow/seed", trainable=False)
        self._bookkeeping = {self._global_step}  # And optimizers' state: all but the model's own.

    @property
    def global_step(self) -> Variable:
        """The int64 count of updates."""
        return self._global_step

    @property
    def variables(self) -> list[Variable]:
        """Every variable in the order made, the step and optimizers' state among them."""
        return [
            slot for slot in self._state if not isinstance(slot, numflow.ops.stateful.state.Slot)
        ]

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers that have been applied in this graph."""
        return list(self._optimizers)

    def __enter__(self) -> Self:
        context.GRAPHS.set((*context.GRAPHS.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        context.GRAPHS.set(context.GRAPHS.get()[:-1])

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __getitem__(self, name: str) -> Any:
        """The tensor or operation called `name`."""
        if name in self._ambiguous:
            raise InvalidArgumentError(
                f"The name {name!r} is ambiguous: it was given more than once, first at "
                f"{self._nodes[name].origin}\n  Use distinct names, or the tensor itself."
            )
        if name not in self._nodes:
            near = difflib.get_close_matches(str(name), self._nodes, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise NotFoundError(f"The graph has nothing named {name!r}.{hint}")
        return self._nodes[name]

    def _add(self, node: N, name: str | None, *, default_name: str | None = None) -> N:
        """Take `node` in. Only a `name` that the user repeats becomes ambiguous."""
        self._stamp(node)
        name = optional_name(name)
        default_name = default_name or f"{context.SCOPE.get()}{node.op.name}:{node.index}"
        node.name = self._names.claim(name or default_name)
        if name and node.name != name:
            self._ambiguous.add(name)
        self._nodes[node.name] = node
        return node

    def _add_tensor(self, tensor: Tensor, name: str | None) -> Tensor:
        """`_add` for the result of an op. The compiler's graph may answer with another tensor."""
        return self._add(tensor, name)

    def _stamp(self, node: Node) -> None:
        node.graph, node.index, node.source = self, next(self._indices), context.SOURCE.get()
        node.origin = caller() if node.source is None else node.source.origin

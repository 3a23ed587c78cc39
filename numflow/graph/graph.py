"""The graph: it names nodes and lists the state that a session holds."""

from __future__ import annotations

import difflib
import importlib
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

import numflow
from numflow._arguments import optional_name, optional_seed
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.graph import context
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


class GraphContents:
    """The nodes, names and variables of a graph: the interface for numflow's own packages.

    `contents(graph)` gives it. Change it only through its methods. What a single feature records
    about a graph belongs in a `Declarations` class of that feature.

    Attributes:
        seed: The seed that the user gave to the graph, if any.
        nodes: Every node by its name, in the order of creation.
        state: All that a session stores: the variables, the seed and the counters.
        seed_slot: The member of `state` that holds the session's seed.
        bookkeeping: The variables that are not the model's, such as the step and optimizers' state.
        optimizers: The optimizers that have been applied.
        revision: A number that changes whenever open sessions must catch up with the graph.
    """

    seed_slot: Variable

    def __init__(self, graph: Graph, seed: int | None) -> None:
        self.seed = seed
        self.nodes: dict[str, Node] = {}
        self.state: list[Variable] = []
        self.bookkeeping: set[Variable] = set()
        self.optimizers: list[Any] = []
        self.revision = 0
        self._graph = graph
        self._indices = itertools.count()
        self._names, self._paths = Names(), Names()
        self._ambiguous: set[str] = set()

    def add(self, node: N, name: str | None = None, *, default_name: str | None = None) -> N:
        """Names `node` and adds it. A `name` that the user gives twice becomes ambiguous."""
        self._stamp(node)
        name = optional_name(name)
        default_name = default_name or f"{context.SCOPE.get()}{node.op.name}:{node.index}"
        node.name = self._names.claim(name or default_name)
        if name and node.name != name:
            self._ambiguous.add(name)
        self.nodes[node.name] = node
        return node

    def add_result(self, tensor: Tensor, name: str | None) -> Tensor:
        """Adds the result of an op, and returns the tensor to use for it."""
        return self._graph._add_tensor(tensor, name)

    def add_variable(self, variable: Variable, name: str | None) -> None:
        """Adds `variable` to the nodes and to the state, with its name in the current scope."""
        scope = context.SCOPE.get()
        self.add(variable, name and scope + name, default_name=scope + "variable")
        self.state.append(variable)
        self.mark_changed()

    def mark_bookkeeping(self, *variables: Variable) -> None:
        """Records that `variables` are not part of the model."""
        self.bookkeeping.update(variables)

    def restrict_state(self, variables: Iterable[Variable]) -> None:
        """Makes the sessions that open from now on store only `variables`."""
        self.state = list(variables)

    def add_optimizer(self, optimizer: object) -> None:
        """Lists `optimizer` in `Graph.optimizers`, unless it is there already."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def remove_optimizer(self, optimizer: object) -> None:
        """Takes `optimizer` out of `Graph.optimizers`, if it is there."""
        if optimizer in self.optimizers:
            self.optimizers.remove(optimizer)

    def claim_path(self, wanted: str) -> str:
        """A unique path for a layer, an optimizer, a dataset or a random op."""
        return self._paths.claim(wanted)

    def reserve_index(self) -> int:
        """A number above the index of every existing node, and below that of every later one."""
        return next(self._indices)

    def mark_changed(self) -> None:
        """Tells open sessions to catch up. Only the owner of a declaration needs to call it."""
        self.revision += 1

    def _stamp(self, node: Node) -> None:
        node.graph, node.index, node.source = self._graph, next(self._indices), context.SOURCE.get()
        node.origin = caller() if node.source is None else node.source.origin


def contents(graph: Graph) -> GraphContents:
    """The internal interface of `graph`."""
    return graph._contents


def _old(module: str, record: str, field: str = "") -> Any:
    def get(graph: Graph) -> Any:
        found = getattr(importlib.import_module(f"numflow.{module}"), record).of(graph)
        return getattr(found, field) if field else found

    return property(get, lambda g, value: get(g).clear())


def _own(field: str) -> Any:
    return property(
        lambda g: getattr(g._contents, field), lambda g, v: setattr(g._contents, field, v)
    )


class Graph:
    """A computation. Ops made inside `with graph:`, or from its tensors, join it.

    `seed` fixes initial weights, shuffling and random ops. Without one, each session picks its own.
    """

    # To be deleted once their users are converted.
    _seed: int | None = _own("seed")
    _indices: Iterator[int] = _own("_indices")
    _nodes: dict[str, Node] = _own("nodes")
    _paths: Names = _own("_paths")
    _state: list[Variable] = _own("state")
    _revision: int = _own("revision")
    _optimizers: list[Any] = _own("optimizers")
    _seed_slot: Variable = _own("seed_slot")
    _bookkeeping: set[Variable] = _own("bookkeeping")
    _trained: set[Node] = _old("declarations.training", "Trained", "nodes")
    _trained_draws: list[Node] = _old("declarations.training", "Trained", "draws")
    _unfeedable: set[Node] = _old("declarations.readers", "Readers", "row_nodes")
    _readers: dict[Any, tuple[Tensor, Any]] = _old("declarations.readers", "Readers", "by_dataset")
    _training_calls: list[tuple[range, str, Any]] = _old(
        "declarations.training", "TrainingCalls", "calls"
    )
    _freezing: Any = _old("declarations.freezing", "Freezing")
    _resources: dict[str, Any] = _old("declarations.resources", "Resources", "by_path")

    def __init__(self, seed: int | None = None) -> None:
        self._contents = own = GraphContents(self, optional_seed(seed))
        self._declarations: dict[type, Any] = {}
        self._windows: dict[Tensor, tuple[Tensor, int]] = {}
        state = numflow.ops.stateful.state
        with self, context.setting(context.SCOPE, ""):
            self._global_step = state.Variable(np.int64(0), "global_step", trainable=False)
            own.seed_slot = state.Slot(np.int64(0), "numflow/seed", trainable=False)
        own.mark_bookkeeping(self._global_step)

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
        if name in self._contents._ambiguous:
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
        return self._contents.add(node, name, default_name=default_name)

    def _add_tensor(self, tensor: Tensor, name: str | None) -> Tensor:
        return self._contents.add(tensor, name)

    def _stamp(self, node: Node) -> None:
        self._contents._stamp(node)

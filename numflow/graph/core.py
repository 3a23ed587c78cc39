"""The graph and its nodes: `Node`, `Operation`, `Tensor`, `Variable` and `Graph`.

These classes share a module because each refers to the others. They are plain data. The methods
that build ops, such as `Tensor.__add__`, look up their functions in `METHODS`, so that this package
does not import the ops.
"""

from __future__ import annotations

import difflib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from numflow._arguments import optional_name, optional_seed
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.graph import context, shapes
from numflow.graph.dtypes import DType, as_dtype
from numflow.graph.names import Names
from numflow.graph.op import REGISTRY, Op
from numflow.graph.origin import Origin, caller
from numflow.graph.shapes import Shape

N = TypeVar("N", bound="Node")

# The functions behind the methods of `Tensor` and `Variable`. `ops/methods.py` fills the table.
METHODS: dict[str, Callable[..., Any]] = {}
_NO_SCANS = frozenset[int]()


class Node:
    """One application of an op: a tensor or an operation. Only `graph` and `name` are public.

    Attributes:
        inputs: The tensors that the op works on.
        controls: The nodes that must run whenever this one does.
        index: The node's position in the order of creation, which is a topological order.
        origin: The line of the user's program that built the node.
        source: The node that this one was derived from, by differentiation or by the compiler.
        is_copy: Whether the node is its source with other inputs, as in the body of a loop.
        scans: The numbers of the scans that the node is inside: its value changes at their steps.
    """

    __slots__ = (
        "attrs",
        "controls",
        "graph",
        "index",
        "inputs",
        "is_copy",
        "name",
        "op",
        "origin",
        "scans",
        "source",
    )

    graph: Graph
    name: str
    index: int
    origin: Origin
    source: Node | None

    def __init__(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: Mapping[str, Any],
        controls: tuple[Node, ...] = (),
    ) -> None:
        self.op, self.inputs, self.attrs, self.controls = op, inputs, attrs, controls
        self.is_copy = False
        self.scans = op.scans(self) if op.scans else scans_of(inputs[: op.reads] + controls)


class Operation(Node):
    """A node that is run for its effects. Fetching it gives `None`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<Operation {self.name!r}>"


def _build(function: str, *arguments: Any) -> Tensor:
    result: Tensor = METHODS[function](*arguments)
    return result


def _operator(function: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return METHODS[function](other, self) if reflected else METHODS[function](self, other)

    return method


def _both_ways(function: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    return _operator(function), _operator(function, reflected=True)


def _method(function: str) -> Callable[..., Tensor]:
    """The method that calls `nf.<function>`, with the tensor as the first argument."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if "out" in kwargs:  # The caller is a function of NumPy's, such as `np.mean`.
            self.__array__()
        result: Tensor = METHODS[function](self, *args, **kwargs)
        return result

    method.__name__, method.__doc__ = function, f"`nf.{function}` of the tensor."
    return method


class Tensor(Node):
    """An array that a session computes. `None` in its `shape` is a size known at run time."""

    __slots__ = ("dtype", "shape")

    # Makes `array + tensor` call `__radd__`. NumPy would otherwise treat the tensor as an element.
    __array_ufunc__ = None

    def __init__(
        self,
        op: Op,
        inputs: tuple[Tensor, ...],
        attrs: Mapping[str, Any],
        dtype: DType,
        shape: Shape,
        controls: tuple[Node, ...] = (),
    ) -> None:
        Node.__init__(self, op, inputs, attrs, controls)
        self.dtype, self.shape = dtype, shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return _build("transpose", self)

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return _build("swapaxes", self, -2, -1)

    @property
    def size(self) -> int | None:
        """The number of elements, or `None` if it is known only at run time."""
        return shapes.product(self.shape)

    @property
    def device(self) -> Graph:
        """The tensor's graph, which the `device` of a function such as `nf.zeros` takes."""
        return self.graph

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The tensor cast to `dtype`, as by `nf.cast`. `copy` makes no difference."""
        return _build("cast", self, dtype)

    def reshape(self, *shape: Any) -> Tensor:
        """The tensor reshaped, as by `nf.reshape`, to a shape or to sizes given one by one."""
        return _build("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """The tensor transposed, as by `nf.transpose`, to an order or to axes given one by one."""
        return _build("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tensor:
        """The elements as a vector, in row-major order."""
        return _build("reshape", self, -1)

    ravel = flatten
    swapaxes, squeeze, repeat, take = map(_method, ["swapaxes", "squeeze", "repeat", "take"])
    sum, prod, mean, var, std = map(_method, ["sum", "prod", "mean", "var", "std"])
    max, min, argmax, argmin = map(_method, ["max", "min", "argmax", "argmin"])
    any, all, cumsum, clip, round = map(_method, ["any", "all", "cumsum", "clip", "round"])
    argsort = _method("argsort")

    def to_device(self, device: Graph) -> Tensor:
        """The tensor itself, if `device` is its graph. The array API standard asks for this."""
        return _build("to_device", self, device)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        METHODS["check_api_version"](api_version)
        return sys.modules["numflow"]

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = Node.__hash__

    def __neg__(self) -> Tensor:
        return _build("negative", self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return _build("abs", self)

    def __invert__(self) -> Tensor:
        return _build("invert", self)

    def __getitem__(self, index: Any) -> Tensor:
        return _build("subscript", self, index)

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise TypeError(f"{self!r} cannot be changed; x.at[index].set(value) gives a new tensor.")

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"{self!r} has no first axis of known size; see nf.shape.")
        return self.shape[0]

    @property
    def at(self) -> Any:
        """`x.at[index].set(v)`, `.add(v)` and `.max(v)` give a copy that is changed at `index`."""
        return METHODS["at"](self)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"{self!r} has no first axis of known size to iterate over.")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no truth value until it is run. To choose, use nf.where; to "
            "combine conditions, use &, | and ~."
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until it is run. To compute with it, use numflow's "
            "functions, such as nf.mean; to see it, fetch it with session.run."
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} {type_of(self)}>"


class Variable(Tensor):
    """A tensor whose value a session keeps between runs.

    `initial` is an array, or a tensor that each session evaluates once. A run reads a variable as
    it was when the run began. Optimizers update the float variables that are `trainable`.
    """

    __slots__ = ("_has_sparse_gradient", "_initial_value", "_member", "_trainable")

    def __init__(self, initial: Any, name: str | None = None, trainable: bool = True) -> None:
        graph, initial = METHODS["checked_initial"](initial, name)
        super().__init__(REGISTRY["variable"], (), {}, initial.dtype, initial.shape)
        self._initial_value, self._trainable = initial, bool(trainable)
        self._has_sparse_gradient: bool | None = None  # It is set only for an embedding's table.
        self._member: Variable | None = None  # In an ensemble, the stand-in for one row.
        contents(graph).add_variable(self, name)

    @property
    def trainable(self) -> bool:
        """Whether optimizers update the variable. A change takes effect from the next run."""
        return stored_as(self)._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        METHODS["note_trainable"](stored := stored_as(self), bool(value))
        stored._trainable = bool(value)

    def assign(self, value: Any, *, name: str | None = None) -> Tensor:
        """An op that stores `value`, and yields it."""
        return _build("assign", self, value, name)

    def assign_add(self, value: Any, *, name: str | None = None) -> Tensor:
        """An op that adds `value`, and yields the old value plus it. Several in one run sum."""
        return _build("assign_add", self, value, name)

    def assign_rows(self, indices: Any, rows: Any) -> Operation:
        """An op that stores `rows` at the vector of `indices`, in place. Other rows cost nothing.

        A negative index is skipped, and of a repeated index the last row is stored.
        """
        operation: Operation = METHODS["assign_rows"](self, indices, rows)
        return operation


def stored_as(variable: Variable) -> Variable:
    """`variable` itself, or for a stand-in of an `Ensemble`, the variable that it is a row of."""
    while variable.inputs and isinstance(whole := variable.inputs[0], Variable):
        variable = whole
    return variable


class Slot(Variable):
    """State that belongs to numflow and not to the model: the session's seed, or a counter."""

    __slots__ = ()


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
        layers: The layers that have been called, by their `id`.
        revision: A number that changes whenever open sessions must catch up with the graph.
        rewrite: Set by the compiler's graph, to choose the tensor that stands for an op's result.
    """

    seed_slot: Variable

    def __init__(self, graph: Graph, seed: int | None) -> None:
        self.seed = seed
        self.nodes: dict[str, Node] = {}
        self.state: list[Variable] = []
        self.bookkeeping: set[Variable] = set()
        self.optimizers: list[Any] = []
        self.layers: dict[int, Any] = {}
        self.revision = 0
        self.rewrite: Callable[[Tensor], Tensor] | None = None
        self._graph = graph
        self._indices = itertools.count()
        self._names, self._paths = Names(), Names()
        self._ambiguous: set[str] = set()

    def add(self, node: N, name: str | None = None, *, default_name: str | None = None) -> N:
        """Names `node` and adds it. A `name` that the user gives twice becomes ambiguous."""
        self._stamp(node)
        name = name if name is None else optional_name(name)
        default_name = default_name or f"{context.SCOPE.get()}{node.op.name}:{node.index}"
        node.name = self._names.claim(name or default_name)
        if name and node.name != name:
            self._ambiguous.add(name)
        self.nodes[node.name] = node
        return node

    def add_result(self, tensor: Tensor, name: str | None) -> Tensor:
        """Adds the result of an op, and returns the tensor to use for it."""
        return self.rewrite(tensor) if self.rewrite else self.add(tensor, name)

    def add_unnamed(self, node: Node) -> None:
        """Makes `node` part of the graph, without a unique name by which it can be looked up."""
        self._stamp(node)
        node.name = node.op.name

    def add_variable(self, variable: Variable, name: str | None) -> None:
        """Adds `variable` to the nodes and to the state, with its name in the current scope."""
        if (stack := context.STACK.get()) and stack(variable, name):
            return
        scope, adopt = context.SCOPE.get(), context.ADOPT.get()
        if adopt and (old := adopt(self._graph, variable, optional_name(name))) is not None:
            self._stamp(variable)
            variable.name, variable.index = old.name, old.index
            place = next(i for i, x in enumerate(self.state) if x.name == old.name)
            self.nodes[old.name] = self.state[place] = variable
            return
        self.add(variable, name and scope + name, default_name=scope + "variable")
        self.state.append(variable)
        self.mark_changed()

    def mark_bookkeeping(self, *variables: Variable) -> None:
        """Records that `variables` are not part of the model."""
        self.bookkeeping.update(variables)

    def add_optimizer(self, optimizer: object) -> None:
        """Lists `optimizer` in `Graph.optimizers`, unless it is there already."""
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def remove_optimizer(self, optimizer: object) -> None:
        """Takes `optimizer` out of `Graph.optimizers`, if it is there."""
        if optimizer in self.optimizers:
            self.optimizers.remove(optimizer)

    def add_layer(self, layer: object) -> None:
        """Lists `layer` in `Graph.layers`, unless it is there already."""
        self.layers.setdefault(id(layer), layer)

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


class Graph:
    """A computation. Ops made inside `with graph:`, or from its tensors, join it.

    `seed` fixes initial weights, shuffling and random ops. Without one, each session picks its own.
    `dtype`, float32 or float64, is the default of layers, Python floats, and the functions that
    create or draw floats.
    """

    def __init__(self, seed: int | None = None, *, dtype: Any = "float32") -> None:
        self._dtype = as_dtype(dtype)
        if self._dtype.kind != "f":
            raise InvalidArgumentError(f"A graph's dtype must be a float, not {self._dtype}.")
        self._contents = own = GraphContents(self, optional_seed(seed))
        self._declarations: dict[type, Any] = {}
        with self, context.setting(context.SCOPE, ""):
            self._global_step = Variable(np.int64(0), "global_step", trainable=False)
            own.seed_slot = Slot(np.int64(0), "numflow/seed", trainable=False)
        own.mark_bookkeeping(self._global_step)

    @property
    def dtype(self) -> DType:
        """The default dtype of floats."""
        return self._dtype

    @property
    def global_step(self) -> Variable:
        """The int64 count of updates."""
        return self._global_step

    @property
    def variables(self) -> list[Variable]:
        """Every variable in the order of creation, including the step and optimizers' state."""
        return [x for x in self._contents.state if not isinstance(x, Slot)]

    @property
    def model_variables(self) -> list[Variable]:
        """The weights and statistics: no step, and no state of an optimizer, metric or hook."""
        return [x for x in self.variables if x not in self._contents.bookkeeping]

    @property
    def layers(self) -> list[Any]:
        """The layers called in this graph, inner ones too, in the order of their first calls."""
        return list(self._contents.layers.values())

    @property
    def optimizers(self) -> list[Any]:
        """The optimizers that have been applied in this graph."""
        return list(self._contents.optimizers)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Graph cannot be pickled or copied, and nor can its tensors, ops and built layers. "
            "Build it again where it is needed, and move its values with session.save."
        )

    def __enter__(self) -> Self:
        if "einops" in sys.modules:  # Importing it here would slow every program.
            METHODS["register_with_einops"]()
        context.GRAPHS.set((*context.GRAPHS.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        context.GRAPHS.set(context.GRAPHS.get()[:-1])

    def __contains__(self, name: object) -> bool:
        return name in self._contents.nodes

    def __getitem__(self, name: str) -> Any:
        """The tensor or operation called `name`."""
        if name in self._contents._ambiguous:
            raise InvalidArgumentError(
                f"The name {name!r} is ambiguous: it was given more than once, first at "
                f"{self._contents.nodes[name].origin}\n  Use distinct names, or the tensor itself."
            )
        if name not in self._contents.nodes:
            near = difflib.get_close_matches(str(name), self._contents.nodes, 1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise NotFoundError(f"The graph has nothing named {name!r}.{hint}")
        return self._contents.nodes[name]


def operands(node: Node) -> tuple[Tensor, ...]:
    """The inputs whose values the node reads. The others are shape inputs."""
    return node.inputs[: node.op.reads]


def scans_of(nodes: Iterable[Node]) -> frozenset[int]:
    """The scans that any of `nodes` is inside."""
    found = _NO_SCANS
    for node in nodes:
        if node.scans:
            found |= node.scans
    return found


def type_of(tensor: Tensor, shape: Shape | None = None) -> str:
    """The dtype and shape of `tensor` for a message, such as `float32[32, 10]`."""
    return f"{tensor.dtype}{shapes.show(tensor.shape if shape is None else shape)}"

"""`nf.function`, `nf.grad` and `nf.value_and_grad`: Python functions of tensors, called on arrays.

A call traces the function into a graph, once for each kind of arguments, and runs it in a session.
The classes are defined here because pickles of a `Function` name this module.
"""

from __future__ import annotations

import functools
import os
import secrets
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from numflow import _nest
from numflow._arguments import integer
from numflow._memory import ErrorContext
from numflow.backends import registry
from numflow.errors import InvalidArgumentError
from numflow.functions.snapshot import Snapshot
from numflow.graph import context, dtypes
from numflow.graph.build import error_context
from numflow.graph.core import Graph, Node, Tensor, contents, type_of
from numflow.graph.walk import MixedGraphs, explain, graph_of
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import filling
from numflow.runtime import options as run_options
from numflow.runtime.session import Session
from numflow.tracing.graphs import graph_def
from numflow.transforms.reverse import gradients

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

MAX_TRACES = 256
_STATES = 4  # The traces kept for the same arguments, so that a switch can go back and forth.


class _TraceGraph(Graph):
    """A graph that holds traces. Once it has weights, it refers to the workspace that has them."""

    workspace: _Workspace | None = None


class _Workspace:
    """A graph of traces and its session. Functions that use the same layers share a workspace."""

    def __init__(self, device: str, dtype: dtypes.DType) -> None:
        self.device, self.graph, self.lock = device, _TraceGraph(dtype=dtype), threading.RLock()
        self.session, self.traces = Session(self.graph, device=device), 0
        self._process = os.getpid()

    def reseed_after_fork(self) -> None:
        """Gives a forked child its own random seed. The child keeps its parent's weights."""
        if self._process != os.getpid():
            self.session.set({contents(self.graph).seed_slot: secrets.randbits(63)})
            self._process = os.getpid()


class _Home:
    """The state that a function shares with the functions for its gradients."""

    def __init__(self, device: str, dtype: dtypes.DType | None = None) -> None:
        self.device, self.dtype, self.lock = device, dtype, threading.RLock()
        self.workspace: _Workspace | None = None
        self.makes_variables = False  # Whether a trace made variables that the next cannot reuse.

    def __reduce__(self) -> Any:
        return _Home, (self.device, self.dtype)

    @property
    def default_float(self) -> dtypes.DType:
        """The dtype of the graph in which the function is traced."""
        if self.workspace:
            return self.workspace.graph.dtype
        return dtypes.FLOAT32 if self.dtype is None else self.dtype


class _Trace(NamedTuple):
    """One trace of a function: its placeholders, and its nested results."""

    workspace: _Workspace
    inputs: list[Tensor]
    outputs: Any


class _Methods(dict[Any, Any]):
    """An object's traced methods. A copy of the object starts without them."""

    def __reduce__(self) -> Any:
        return _Methods, ()


class Function:
    """A traced function, from `function`. Its traces share a graph, a session and layers."""

    def __init__(self, f: Callable[..., Any], home: _Home) -> None:
        if not callable(f):
            raise InvalidArgumentError(f"Expected a function, not {f!r}.")
        functools.update_wrapper(self, f, updated=())
        self._f, self._home, self._name = f, home, getattr(f, "__name__", type(f).__name__)
        self._recipe: Any = Function, (f, home)
        self._traces: dict[Hashable, list[tuple[Snapshot, _Trace]]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs, None, None)

    def run(
        self,
        /,
        *args: Any,
        options: RunOptions | None = None,
        run_metadata: RunMetadata | None = None,
        **kwargs: Any,
    ) -> Any:
        """Calls the function with `Session.run`'s options. Metadata includes `function_graphs`."""
        run_options.check(options, run_metadata)
        return self._call(args, kwargs, options, run_metadata)

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """Binds a decorated method. Each instance gets a `Function` of its own."""
        if instance is None:
            return self
        if not hasattr(instance, "__dict__"):
            raise InvalidArgumentError(f"The method {self._name} needs a class without __slots__.")
        bound = vars(instance).setdefault("_numflow_functions", _Methods())
        # A copied instance may still hold the methods that were bound to the original.
        if self not in bound or bound[self][0] is not instance:
            method = functools.update_wrapper(functools.partial(self._f, instance), self._f)
            bound[self] = instance, Function(method, _Home(self._home.device, self._home.dtype))
        return bound[self][1]  # type: ignore[no-any-return]

    def __reduce__(self) -> Any:
        """Pickles without the traces, and by name if it decorates a module's function."""
        module = sys.modules.get(self.__module__)
        is_global = getattr(module, self._name, None) is self
        return self._name if is_global else self._recipe

    def _call(
        self, args: Any, kwargs: Any, options: RunOptions | None, metadata: RunMetadata | None
    ) -> Any:
        arguments = args, kwargs
        leaves = _nest.leaves(arguments)
        if context.TRACE.get() or any(isinstance(leaf, Node) for leaf in leaves):
            found: _Trace | Graph = graph_of(leaves)
        else:
            arrays = self._arrays(leaves)
            before = self._home.default_float
            found = self._trace_for(arguments, leaves, arrays)
            if self._home.default_float != before:  # `f` uses the layers of a float64 function.
                return self._call(args, kwargs, options, metadata)
        if isinstance(found, Graph):
            if options is not None or metadata is not None:
                raise InvalidArgumentError(
                    self._in_context("takes options only in a call on arrays")
                )
            self._check_dtype(found)
            with found:
                values = [sources.constant(x) if is_array(x) else x for x in leaves]
                real = _real_for((x for x in values if isinstance(x, Tensor)), found.dtype)
                values = [sources.constant(x, real) if type(x) is float else x for x in values]
                args, kwargs = _nest.refill(arguments, values)
                return self._f(*args, **kwargs)
        workspace, inputs, outputs = found
        workspace.reseed_after_fork()
        session, feeds = workspace.session, dict(zip(inputs, arrays.values(), strict=True))
        if metadata is None or options is None or not run_options.asks_for_metadata(options):
            return session.run(outputs, feeds, options=options, run_metadata=metadata)
        everything = run_options.merge([options])
        everything.output_partition_graphs = True
        results = session.run(outputs, feeds, options=everything, run_metadata=metadata)
        _add_graphs(metadata, session.graph, [*inputs, *_nest.leaves(outputs)])
        if not options.output_partition_graphs:
            metadata.ClearField("partition_graphs")
        return results

    def _arrays(self, leaves: list[Any]) -> dict[int, Any]:
        """The arguments that become tensors, by their positions among `leaves`, in order."""
        found = {}
        for i, x in enumerate(leaves):
            if type(x) is np.ndarray and x.dtype in dtypes.DTYPES:  # The usual case, made quick.
                found[i] = x
            elif is_array(x):
                found[i] = dtypes.to_array(x, self._in_context)
        if floats := [i for i, x in enumerate(leaves) if type(x) is float]:
            real = _real_for(found.values(), self._home.default_float)
            found |= {i: dtypes.convert(leaves[i], real, self._in_context) for i in floats}
        return dict(sorted(found.items()))

    def _trace_for(
        self, arguments: Any, leaves: list[Any], arrays: Mapping[int, Any]
    ) -> _Trace | Graph:
        """The trace for these arguments, or the user's graph if `f` uses its tensors or layers."""
        kinds = [
            (arrays[i].dtype, arrays[i].shape) if i in arrays else _static(x, self._in_context)
            for i, x in enumerate(leaves)
        ]
        key = _structure(arguments), *kinds
        with self._home.lock:
            for snapshot, trace in self._traces.get(key, ()):
                if snapshot.is_current():
                    return trace
            objects = [x for i, x in enumerate(leaves) if i not in arrays]
            before = Snapshot(self._f, objects, ())
            found = self._trace_or_move(arguments, leaves, arrays)
            if isinstance(found, Graph):
                return found
            # A counter or log that tracing updates would make each trace outdate the others.
            snapshot = Snapshot(self._f, objects, before.updated_places())
            self._traces[key] = [(snapshot, found), *self._traces.get(key, ())][:_STATES]
            if slow_part := snapshot.slow_part():
                warnings.warn(
                    f"Each call of the function {self._name} is slowed by looking for changes in "
                    f"{slow_part}. Pass such data as an array argument; or, if it never changes, "
                    "make it a tuple or set the array's flags.writeable = False.",
                    stacklevel=4,
                )
            return found

    def _trace_or_move(
        self, arguments: Any, leaves: list[Any], arrays: Mapping[int, Any]
    ) -> _Trace | Graph:
        """Traces in the function's own graph, unless `f` turns out to belong in another."""
        home = self._home
        own = home.workspace
        # A graph only grows. One that holds no weights can be replaced.
        if own is None or (own.traces >= MAX_TRACES and not own.graph.workspace):
            own, self._traces = _Workspace(home.device, home.default_float), {}
        home.workspace, record = own, context.TraceRecord()
        try:
            return self._trace(own, record, arguments, leaves, arrays)
        except MixedGraphs as error:
            others = [graph for graph in error.graphs if graph is not own.graph]
            if len(others) > 1 or own.graph.workspace:
                raise
            shared = getattr(other := others[0], "workspace", None)
            if isinstance(other, _TraceGraph) and (not shared or shared.device != home.device):
                raise
        for undo in reversed(record.undo):
            undo()
        self._check_dtype(other)
        home.workspace = shared
        return (
            self._trace(shared, context.TraceRecord(), arguments, leaves, arrays)
            if shared
            else other
        )

    def _trace(
        self,
        workspace: _Workspace,
        record: context.TraceRecord,
        arguments: Any,
        leaves: list[Any],
        arrays: Mapping[int, Any],
    ) -> _Trace:
        graph = workspace.graph

        def result(value: Any) -> Node:
            if isinstance(value, Node) and value.graph is not graph:
                raise InvalidArgumentError(explain(value, f"was made outside {self._name}"))
            return value if isinstance(value, Node) else sources.constant(value)

        with (
            workspace.lock,
            graph,
            context.setting(context.TRACE, record),
            context.setting(context.SCOPE, ""),
        ):
            known = len(graph.variables)
            workspace.traces += 1
            inputs = {i: sources.placeholder(x.dtype, x.shape) for i, x in arrays.items()}
            args, kwargs = _nest.refill(arguments, (inputs.get(i, x) for i, x in enumerate(leaves)))
            outputs = _nest.map_leaves(result, self._f(*args, **kwargs))
            made = graph.variables[known:]
        if len(graph.variables) > 1:
            graph.workspace = workspace
        if new := [variable for variable in made if variable not in record.lasting]:
            if self._home.makes_variables:
                complaint = (
                    f"is made by the function {self._name} each time that it is traced, so this "
                    "call would have other weights than the earlier ones; create the layer outside "
                    "the function, or the variable in the build() of such a layer"
                )
                raise InvalidArgumentError(explain(new[0], complaint))
            self._home.makes_variables = True
        return _Trace(workspace, list(inputs.values()), outputs)

    def _check_dtype(self, graph: Graph) -> None:
        """Refuses to add ops to a graph that would ignore the dtype that the function was given."""
        if (dtype := self._home.dtype) is not None and dtype != graph.dtype:
            raise InvalidArgumentError(
                f"The function {self._name} has the dtype {dtype}, but joins a graph or function "
                f"whose dtype is {graph.dtype}. Give both the same dtype."
            )

    def _in_context(self, complaint: str) -> str:
        return error_context("An argument of the function", self._name)(complaint)


def is_array(value: Any) -> bool:
    """Whether `value` is an array of some library, and so becomes a tensor."""
    is_like_one = hasattr(value, "__array__") or hasattr(value, "__dlpack__")
    return is_like_one and not isinstance(value, Node | type | str)


def _real_for(arrays: Iterable[Any], default: dtypes.DType) -> dtypes.DType:
    """The dtype of the Python floats that are passed along with `arrays`."""
    floats = {x.dtype for x in arrays if x.dtype.kind == "f"}
    return floats.pop() if len(floats) == 1 else default


def _static(value: Any, in_context: ErrorContext) -> tuple[type, Any]:
    """The part of a trace's key for an argument that is passed as it is."""
    try:
        hash(value)
    except TypeError:
        complaint = f"is a {type(value).__name__}, which is neither an array nor hashable"
        raise InvalidArgumentError(in_context(complaint)) from None
    return type(value), value


def _structure(nest: Any) -> Hashable:
    """The part of a trace's key that describes how the arguments are nested."""
    if isinstance(nest, Mapping):
        return dict, *((key, _structure(item)) for key, item in nest.items())
    return (type(nest), *map(_structure, nest)) if isinstance(nest, list | tuple) else nest is None


def _add_graphs(metadata: RunMetadata, graph: Graph, roots: list[Node]) -> None:
    """Adds a trace's graph, before and after compilation, to `metadata.function_graphs`."""
    graphs = metadata.function_graphs.add(partition_graphs=metadata.partition_graphs)
    graphs.pre_optimization_graph.CopyFrom(graph_def(graph, roots))
    for partition in metadata.partition_graphs:
        graphs.post_optimization_graph.MergeFrom(partition)
    for node in graphs.post_optimization_graph.node:
        node.ClearField("device")


def function(f: Callable[..., Any], *, device: str = "cpu", dtype: Any = None) -> Function:
    """`f`, which builds ops, as a function of arrays. It is traced once per dtype and shape.

    Arguments and results may be nested in lists, tuples and dicts. Arrays and Python floats become
    tensors; any other argument is passed as it is, and each value has its own trace. If an object
    that `f` gets or refers to has changed, `f` is traced again. If it gets or refers to a graph's
    tensors, or is called within another such function, it adds its ops to that graph.

    `dtype` is the default of layers and floats, as for a `Graph`. Without it, that is the dtype of
    the graph that `f` joins, or else float32.
    """
    # Only check the name: a GPU is opened by the first call, which may be in a forked child.
    registry.find(device)
    if dtype is not None and (dtype := dtypes.as_dtype(dtype)).kind != "f":
        raise InvalidArgumentError(f"A function's dtype must be a float, not {dtype}.")
    return Function(f, _Home(device, dtype))


def derived(
    f: Callable[..., Any], build: Callable[..., Any], maker: Callable[..., Any], *settings: Any
) -> Function:
    """Makes `maker(f, *settings)`, a transformation of `f` that shares its device and layers.

    `build(plain, name, args, kwargs)` builds one call, where `plain` is the untraced `f`.
    """
    wrapped = f if isinstance(f, Function) else function(f)

    @functools.wraps(f, updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        return build(wrapped._f, wrapped._name, args, kwargs)

    result = Function(transformed, wrapped._home)
    result._recipe = maker, (f, *settings)
    return result


class Differentiated:
    """The positions of the arguments that a derivative is for. `what` names it in errors."""

    def __init__(self, argnums: int | tuple[int, ...], what: str) -> None:
        self._is_one, self._what = not isinstance(argnums, tuple | list), what
        given = np.array(argnums, object).reshape(-1)
        self._numbers = [integer("argnums", n, -(2**31)) for n in given]

    def error(self, name: str, complaint: str) -> InvalidArgumentError:
        return InvalidArgumentError(error_context(self._what, name)(complaint))

    def choose(self, name: str, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The arguments to call the function `name` with, and the chosen ones among them."""

        def variable(value: Any) -> Tensor:
            """A new node, so that no other use of the tensor counts as one of the argument."""
            if not isinstance(value, Tensor | float) or sources.as_tensor(value).dtype.kind != "f":
                kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
                raise self.error(name, f"can be taken only for floats, not for {kind}")
            return elementwise.identity(value)

        own, numbers = list(args), self._numbers
        if beyond := [n for n in numbers if not -len(args) <= n < len(args)]:
            complaint = f"is for argument {beyond[0]}, but {len(args)} are given by position"
            raise self.error(name, complaint)
        for n in {n % len(args) for n in numbers}:
            own[n] = _nest.map_leaves(variable, args[n])
        return own, own[numbers[0]] if self._is_one else tuple(own[n] for n in numbers)

    def value_and_grad(self, f: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Builds the scalar result of `f`, and its gradient for the chosen arguments."""
        args, chosen = self.choose(name, args)
        y = f(*args, **kwargs)
        y = sources.constant(y) if isinstance(y, float) or is_array(y) else y
        if not isinstance(y, Tensor) or y.shape != () or y.dtype.kind != "f":
            kind = type_of(y) if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise self.error(name, f"needs a float scalar as its result, not {kind}")
        xs = _nest.leaves(chosen)
        pairs = zip(xs, gradients(y, xs), strict=True)
        return y, _nest.refill(
            chosen, (filling.zeros_like(x) if d is None else d for x, d in pairs)
        )


def value_and_grad(f: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Function:
    """A function that gives the scalar `f(*args)`, and its gradient for the argument `argnums`.

    The gradient has that argument's nesting, with zeros where `f` does not depend on it. A tuple of
    `argnums` gives a tuple of gradients.
    """
    both = Differentiated(argnums, "The gradient of").value_and_grad
    return derived(f, both, value_and_grad, argnums)


def grad(f: Callable[..., Any], argnums: int | tuple[int, ...] = 0) -> Function:
    """A function that gives only the gradient of `value_and_grad`."""
    both = Differentiated(argnums, "The gradient of").value_and_grad
    return derived(f, lambda *call: both(*call)[1], grad, argnums)

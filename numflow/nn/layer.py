"""`Layer`, the base class that names, tracks and freezes a layer's variables."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from numflow import _nest
from numflow._arguments import optional_name
from numflow._memory import ErrorContext
from numflow.declarations.freezing import Freezing
from numflow.declarations.training import TrainingCalls
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import error_context
from numflow.graph.core import Graph, Slot, Tensor, Variable, contents, stored_as, type_of
from numflow.graph.declarations import Declarations
from numflow.graph.walk import MixedGraphs, graph_of
from numflow.nn.summary import Row, Summary
from numflow.ops import sources
from numflow.ops.math.elementwise import cast
from numflow.ops.math.narrowing import narrowed
from numflow.ops.shape.views import broadcast_to
from numflow.ops.stateful.running_averages import RunningAverage
from numflow.transforms.replacing import call_with


class _ActiveCall(NamedTuple):
    """A layer's `call` that is under way."""

    path: str
    inner: set[Variable]  # The variables made by the layers that this call has called.
    layers: list[Layer]  # Those layers, in the order of their calls.


class _FirstCalls(Declarations):
    """The type of each layer's first result, and the layers that it called, by the layer's `id`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.by_layer: dict[int, tuple[str, list[Layer]]] = {}


_ACTIVE_CALL: ContextVar[_ActiveCall | None] = ContextVar("call", default=None)


class Layer:
    """The base class of layers. Subclasses make variables in `build`, and compute in `call`.

    A layer's path is the path of the layer that first calls it, followed by its own name. Siblings
    with the same name are numbered. A variable is named `<path>/<the variable's own name>`.

    Attributes:
        path: That path, or `None` before the first call.
    """

    path: str | None = None
    _maker: str | None = None  # The path of the layer whose `call` made this one.

    def __init__(self, *, name: str | None = None, dtype: Any = None) -> None:
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        self.name = optional_name(name) or snake_case
        self.dtype = dtype
        self._home: tuple[Graph, str] | None = None  # The graph and the path, once it is called.
        self._is_built = False
        self._made: list[Variable] = []
        self._frozen: set[Variable] | None = None  # The variables that `trainable = False` froze.
        if call := _ACTIVE_CALL.get():
            self._maker = call.path
        if trace := context.TRACE.get():
            trace.new_layers.append(self)

    @property
    def dtype(self) -> dtypes.DType:
        """The dtype that the layer was given, or else that of its graph.

        Until its first call, a layer goes by the graph that is entered, and outside any by float32.
        """
        if self._dtype is not None:
            return self._dtype
        return self._home[0].dtype if self._home else dtypes.default_float()

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        self._dtype = None if dtype is None else dtypes.as_dtype(dtype)

    def build(self, *inputs: Any) -> None:
        """Makes the layer's variables. Runs once, before the first `call`, with the same inputs."""

    def call(self, *inputs: Any, **options: Any) -> Any:
        """Computes the layer's result. `training` is passed only to a parameter of that name."""
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    def __call__(self, *inputs: Any, training: bool | Tensor | None = None, **options: Any) -> Any:
        if not hasattr(self, "_home"):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        graph, trace = graph_of(inputs), context.TRACE.get()
        if trace and not self._is_built:
            trace.undo.append(functools.partial(setattr, self, "__dict__", dict(vars(self))))
        if self._home is None:
            self._home = graph, contents(graph).claim_path(context.SCOPE.get() + self.name)
            Freezing.of(graph).layers[self._home[1]] = _Setting(self)
            vars(self).setdefault("path", self._home[1])  # A subclass may use the name itself.
        home, path = self._home
        if home is not graph and (variables := self.variables):
            message = error_context("The layer", path)("belongs to another graph")
            raise MixedGraphs(message, graph, variables[0].graph)
        contents(graph).add_layer(self)
        takes_training = "training" in inspect.signature(self.call).parameters
        if takes_training:
            options["training"] = training
        layers = [] if self.trainable else self._layers()
        state = contents(graph).state
        known, start = len(state), _last_index(graph)
        with graph, context.setting(context.SCOPE, f"{path}/"):
            if not self._is_built:
                with context.setting(_ACTIVE_CALL, None):
                    self.build(*inputs)
                self._is_built = True
            built = len(state)
            with context.setting(_ACTIVE_CALL, call := _ActiveCall(path, set(), [])):
                result = self.call(*inputs, **options)
        if takes_training and (isinstance(training, Tensor) or training):
            TrainingCalls.of(graph).add(range(start + 1, _last_index(graph) + 1), path, training)
        made = [v for v in state[known:] if not isinstance(v, Slot)]
        if made and self._maker is not None:
            raise _made_in_call(self._maker, f"the layer {self.name!r}")
        for variable in state[built:]:
            if variable.trainable and variable not in call.inner:
                raise _made_in_call(path, f"the variable {variable.name!r}")
        self._made = [*self._made, *made]
        if outer := _ACTIVE_CALL.get():
            outer.inner.update(made)
            outer.layers.append(self)
        _FirstCalls.of(graph).by_layer.setdefault(id(self), (_types_in(result), call.layers))
        if trace and not any(layer is self for layer in trace.new_layers):
            trace.lasting.update(made)
        if layers and made:
            self._freeze_new(layers, made)
        return result

    def with_weights(self, weights: Any) -> Callable[..., Any]:
        """A function that calls this built layer with other values in place of its variables.

        `weights` is a list with a tensor or array for each of `variables`, or for each of
        `trainable_variables`, or a dict from some variables or their names. Gradients flow to those
        tensors. The call writes no replaced variable, and updates no running average.
        """
        if not self._is_built:
            raise FailedPreconditionError(
                f"The layer {self.name!r} has no variables to replace until it has been called."
            )

        def in_context(complaint: str) -> str:
            return error_context("with_weights of the layer", self.path)(complaint)

        pairs = _paired(weights, self.variables, in_context)
        changes: dict[Tensor, Tensor] = {x: _in_place_of(x, new, in_context) for x, new in pairs}
        return functools.partial(call_with, changes, self)

    def _freeze_new(self, older: list[Layer], made: list[Variable]) -> None:
        """Freezes the variables that a frozen layer's call made, except in unfrozen sublayers."""
        unfrozen = {v for layer in older if layer.trainable for v in layer._made}
        known = set(map(id, older))
        for layer in self._layers():
            if id(layer) not in known:
                layer.trainable = False
        for variable in made:
            if variable.trainable and variable not in unfrozen:
                self._frozen = {*(self._frozen or ()), variable}
                variable.trainable = False

    def summary(self) -> str:
        """A table of this layer and those in it, with their first outputs and parameter counts.

        It is also the layer's `repr`. A row's counts include its sublayers.
        """
        return Summary.of(list(_rows(self, 0, set())))

    def __repr__(self) -> str:
        return str(Layer.summary(self)) if hasattr(self, "_home") else super().__repr__()

    def _repr_html_(self) -> str:
        return Summary.of(list(_rows(self, 0, set())))._repr_html_()

    @property
    def variables(self) -> list[Variable]:
        """The variables of this layer and of the layers in it, in the order that they were made."""
        found = {stored_as(part) for part in self._parts() if isinstance(part, Variable)}
        return sorted(found, key=lambda variable: variable.index)

    @property
    def trainable_variables(self) -> list[Variable]:
        """The members of `variables` that optimizers update."""
        return [variable for variable in self.variables if variable.trainable]

    @property
    def trainable(self) -> bool:
        """Whether optimizers train the layer. A change takes effect from the next run."""
        return self._frozen is None

    @trainable.setter
    def trainable(self, value: bool) -> None:
        layers = self._layers()
        for variable in self.variables:
            if isinstance(variable, RunningAverage) or (value and variable.trainable):
                Freezing.of(variable.graph).note_switch(variable, bool(value))
        if value:
            for layer in layers:
                for variable in layer._frozen or ():
                    variable.trainable = True
                layer._frozen = None
            return
        for layer in layers:
            layer._frozen = {*(layer._frozen or ()), *layer.trainable_variables}
        for variable in self.variables:
            variable.trainable = False

    def _cast(self, x: Any) -> Tensor:
        return cast(x, self.dtype)

    def _layers(self) -> list[Layer]:
        return [part for part in self._parts() if isinstance(part, Layer)]

    def _parts(self) -> Iterator[Layer | Variable]:
        """Yields this layer, and the layers and variables in its attributes, lists and dicts."""
        pending: list[Layer | Variable] = [self]
        seen = {id(self)}
        while pending:
            yield (part := pending.pop())
            if isinstance(part, Layer):
                pending += _held_in(vars(part).values(), seen)


def _paired(
    weights: Any, variables: list[Variable], in_context: ErrorContext
) -> Iterable[tuple[Variable, Any]]:
    """Pairs the values of the list or dict `weights` with the variables that they replace."""
    if isinstance(weights, Mapping):
        known = {key: x for x in variables for key in (x, x.name)}
        if unknown := [key for key in weights if key not in known]:
            raise InvalidArgumentError(in_context(f"got {unknown[0]!r}, not one of its variables"))
        return [(known[key], value) for key, value in weights.items()]
    trainable, is_list = [x for x in variables if x.trainable], isinstance(weights, list | tuple)
    for wanted in variables, trainable:
        if is_list and len(weights) == len(wanted):
            return zip(wanted, weights, strict=True)
    given = f"a list of {len(weights)}" if is_list else f"a {type(weights).__name__}"
    complaint = (
        f"needs a dict, or a list for its {len(variables)} variables or its {len(trainable)} "
        f"trainable ones, not {given}"
    )
    raise InvalidArgumentError(in_context(complaint))


def _in_place_of(variable: Variable, value: Any, in_context: ErrorContext) -> Tensor:
    """`value` as a tensor with the dtype and shape of `variable`."""
    if not isinstance(value, Tensor):
        value = dtypes.convert(value, variable.dtype, in_context)
    x = sources.as_tensor(value, graph_of([variable, value]))
    fits = shapes.fits([size or 0 for size in variable.shape], x.shape)
    if not fits or not dtypes.casts_within_kind(x.dtype, variable.dtype):
        complaint = f"needs {type_of(variable)} for {variable.name!r}, not {type_of(x)}"
        raise InvalidArgumentError(in_context(complaint))
    return broadcast_to(narrowed(x, variable.dtype), variable.shape)


def _rows(layer: Layer, depth: int, shown: set[int]) -> Iterator[Row]:
    """Yields the summary's rows. A layer that has been `shown` gets a row without sublayers."""
    calls = _FirstCalls.of(layer._home[0]).by_layer if layer._home else {}
    output, called = calls.get(id(layer), ("not called", []))
    name = layer.name + layer._home[1].rpartition(layer.name)[2] if layer._home else layer.name
    if id(layer) in shown:
        yield Row(depth, f"{name} (shared)", type(layer).__name__, output, layer.variables)
        return
    shown.add(id(layer))
    yield Row(depth, name, type(layer).__name__, output, layer.variables)
    held = (x for x in _held_in(vars(layer).values(), set()) if isinstance(x, Layer))
    for inner in {id(x): x for x in called}.values():
        yield from _rows(inner, depth + 1, shown)
    for inner in held:
        if id(inner) not in shown:
            yield from _rows(inner, depth + 1, shown)


def unwrapped(item: Any) -> Any:
    """The layer within a function such as `nf.remat(layer)`, or else `item` itself."""
    inner = inspect.unwrap(item) if inspect.isfunction(item) else item
    return inner if isinstance(inner, Layer) else item


def _held_in(items: Iterable[Any], seen: set[int]) -> Iterator[Layer | Variable]:
    """Yields the layers and variables in `items` and in their lists and dicts, unless `seen`."""
    for item in map(unwrapped, items):
        if id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, Layer | Variable):
                yield item
            elif isinstance(item, list | tuple | dict):
                yield from _held_in(item.values() if isinstance(item, dict) else item, seen)


def _types_in(result: Any) -> str:
    """The dtypes and shapes of the tensors in a layer's result."""
    return ", ".join(type_of(x) for x in _nest.leaves(result) if isinstance(x, Tensor))


class _Setting:
    """A layer's `trainable`, as checkpoints store and restore it."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    @property
    def variables(self) -> list[Variable]:
        return self._layer.variables

    @property
    def frozen(self) -> set[Variable] | None:
        return self._layer._frozen

    @frozen.setter
    def frozen(self, variables: set[Variable] | None) -> None:
        self._layer._frozen = variables


def layer_error(complaint: str) -> InvalidArgumentError:
    """Makes the error "The layer <path> <complaint>" for the layer that is being called."""
    return InvalidArgumentError(error_context("The layer")(complaint))


def _last_index(graph: Graph) -> int:
    return next(reversed(contents(graph).nodes.values())).index


def _made_in_call(path: str, what: str) -> InvalidArgumentError:
    complaint = (
        f"makes {what} in its call(), so each call would have new weights; make it in __init__() "
        "or build(), and keep it in an attribute"
    )
    return InvalidArgumentError(error_context("The layer", path)(complaint))

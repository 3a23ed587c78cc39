"""The base of all layers: it names, tracks and freezes their variables."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from numflow._arguments import optional_name
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import blaming
from numflow.graph.graph import Graph
from numflow.graph.tensor import Tensor
from numflow.ops.math.elementwise import cast
from numflow.ops.stateful.running_averages import RunningAverage
from numflow.ops.stateful.state import Slot, Variable


class _Call(NamedTuple):
    """A layer's `call` that is under way."""

    path: str
    inner: set[Variable]  # The variables that the layers it called have made.


_CALL: ContextVar[_Call | None] = ContextVar("call", default=None)


class Layer:
    """The base class of layers. Subclasses make variables in `build`, and compute in `call`.

    A layer's path is its name after the path of the layer that first calls it, numbered if that
    parent has several of the name. Its variables are named `<path>/<their own name>`.
    """

    _maker: str | None = None  # The path of the layer whose `call` made this one.

    def __init__(self, *, name: str | None = None, dtype: Any = "float32") -> None:
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        self.name = optional_name(name) or snake_case
        self.dtype = dtypes.as_dtype(dtype)
        self._home: tuple[Graph, str] | None = None
        self._is_built = False
        self._made: list[Variable] = []
        self._frozen: set[Variable] | None = None  # What `trainable = False` turned off.
        if call := _CALL.get():
            self._maker = call.path
        if trace := context.TRACE.get():
            trace.new_layers.append(self)

    def build(self, *inputs: Any) -> None:
        """Runs once, before the first `call`, with the same inputs."""

    def call(self, *inputs: Any, **options: Any) -> Any:
        """The layer's result. It gets `training` if it has an argument of that name."""
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    def __call__(self, *inputs: Any, training: bool | Tensor | None = None, **options: Any) -> Any:
        if not hasattr(self, "_home"):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        graph, trace = context.graph_of(inputs), context.TRACE.get()
        if trace and not self._is_built:
            trace.undo.append(functools.partial(setattr, self, "__dict__", dict(vars(self))))
        if self._home is None:
            self._home = graph, graph._paths.claim(context.SCOPE.get() + self.name)
        home, path = self._home
        if home is not graph and (variables := self.variables):
            message = blaming("The layer", path)("belongs to another graph")
            raise context.MixedGraphs(message, graph, variables[0].graph)
        takes_training = "training" in inspect.signature(self.call).parameters
        if takes_training:
            options["training"] = training
        layers = [] if self.trainable else self._layers()
        known, start = len(graph._state), _last_index(graph)
        with graph, context.setting(context.SCOPE, f"{path}/"):
            if not self._is_built:
                with context.setting(_CALL, None):
                    self.build(*inputs)
                self._is_built = True
            built = len(graph._state)
            with context.setting(_CALL, call := _Call(path, set())):
                result = self.call(*inputs, **options)
        if takes_training and (isinstance(training, Tensor) or training):
            graph._training_calls.append((range(start + 1, _last_index(graph) + 1), path, training))
        made = [v for v in graph._state[known:] if not isinstance(v, Slot)]
        if made and self._maker is not None:
            raise _made_in_call(self._maker, f"the layer {self.name!r}")
        for variable in graph._state[built:]:
            if variable.trainable and variable not in call.inner:
                raise _made_in_call(path, f"the variable {variable.name!r}")
        self._made = [*self._made, *made]
        if outer := _CALL.get():
            outer.inner.update(made)
        if trace and not any(layer is self for layer in trace.new_layers):
            trace.lasting.update(made)
        if layers and made:
            self._freeze_new(layers, made)
        return result

    def _freeze_new(self, older: list[Layer], made: list[Variable]) -> None:
        """Freezes what a frozen layer's call has added, except in layers that were unfrozen."""
        unfrozen = {v for layer in older if layer.trainable for v in layer._made}
        known = set(map(id, older))
        for layer in self._layers():
            if id(layer) not in known:
                layer.trainable = False
        for variable in made:
            if variable.trainable and variable not in unfrozen:
                self._frozen = {*(self._frozen or ()), variable}
                variable.trainable = False

    @property
    def variables(self) -> list[Variable]:
        """Its own and those of the layers in it, in the order that they were made."""
        found = {part for part in self._parts() if isinstance(part, Variable)}
        return sorted(found, key=lambda variable: variable.index)

    @property
    def trainable_variables(self) -> list[Variable]:
        """Those of `variables` that optimizers update."""
        return [variable for variable in self.variables if variable.trainable]

    @property
    def trainable(self) -> bool:
        """Whether `minimize` trains the layer. An op that was built before a change is refused."""
        return self._frozen is None

    @trainable.setter
    def trainable(self, value: bool) -> None:
        layers = self._layers()
        for variable in self.variables:
            if isinstance(variable, RunningAverage):
                variable.graph._freezing.note_switch(variable, bool(value))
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
        """This layer, and the layers and variables in its attributes, lists and dicts."""
        pending: list[Any] = [self]
        seen: set[int] = set()
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Layer | Variable):
                yield item
            if isinstance(item, Layer):
                pending += vars(item).values()
            elif isinstance(item, list | tuple | dict):
                pending += item.values() if isinstance(item, dict) else item


def _last_index(graph: Graph) -> int:
    return next(reversed(graph._nodes.values())).index


def _made_in_call(path: str, what: str) -> InvalidArgumentError:
    complaint = (
        f"makes {what} in its call(), so each call would have new weights; make it in __init__() "
        "or build(), and keep it in an attribute"
    )
    return InvalidArgumentError(blaming("The layer", path)(complaint))

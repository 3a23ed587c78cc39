"""The base of all layers: it names, tracks and freezes their variables."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

from numflow._arguments import optional_name
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes
from numflow.graph.build import blaming
from numflow.graph.graph import Graph
from numflow.graph.tensor import Tensor
from numflow.ops.state import Slot, Variable


class Layer:
    """Subclasses make their variables in `build`, and compute in `call`.

    A layer's path is its name after the path of the layer that first calls it, numbered if that
    parent has several of the name. Its variables are named `<path>/<their own name>`.
    """

    def __init__(self, *, name: str | None = None, dtype: Any = "float32") -> None:
        snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        self.name = optional_name(name) or snake_case
        self.dtype = dtypes.as_dtype(dtype)
        self._home: tuple[Graph, str] | None = None
        self._is_built = False
        self._made: list[Variable] = []
        self._frozen: set[Variable] | None = None  # What `trainable = False` turned off.

    def build(self, *inputs: Any) -> None:
        """Runs once, before the first `call`, with the same inputs."""

    def call(self, *inputs: Any, **options: Any) -> Any:
        """The layer's result. It gets `training` if it has an argument of that name."""
        raise NotImplementedError(f"{type(self).__name__} must define call().")

    def __call__(self, *inputs: Any, training: bool | Tensor | None = None, **options: Any) -> Any:
        if not hasattr(self, "_home"):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        graph = context.graph_of(inputs)
        if self._home is None:
            self._home = graph, graph._paths.claim(context.SCOPE.get() + self.name)
        home, path = self._home
        if home is not graph and self.variables:
            raise InvalidArgumentError(blaming("The layer", path)("belongs to another graph"))
        if "training" in inspect.signature(self.call).parameters:
            options["training"] = training
        known = len(graph._state)
        with graph, context.setting(context.SCOPE, f"{path}/"):
            if not self._is_built:
                self.build(*inputs)
                self._is_built = True
            result = self.call(*inputs, **options)
        self._made += [v for v in graph._state[known:] if not isinstance(v, Slot)]
        if not self.trainable:
            self.trainable = False
        return result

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
        """Set it to False before `minimize` to leave the layer's variables as they are."""
        return self._frozen is None

    @trainable.setter
    def trainable(self, value: bool) -> None:
        layers = [part for part in self._parts() if isinstance(part, Layer)]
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

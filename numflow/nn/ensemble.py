"""`Ensemble`, which runs several copies of a model as one batched model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numflow._arguments import integer
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.functions import mapping
from numflow.graph import context
from numflow.graph.core import Slot, Tensor, Variable, contents
from numflow.graph.variables import initial_value, set_member
from numflow.graph.walk import graph_of
from numflow.nn.layer import Layer, layer_error
from numflow.ops import sources
from numflow.ops.stateful import running_averages
from numflow.transforms.batching import EXAMPLE, Batcher
from numflow.transforms.replacing import call_with


class Ensemble(Layer):
    """`count` copies of the layer that `make_layer()` returns, run as one by `nf.vmap`.

    Each variable and each result has a first axis of `count`. The members have their own initial
    weights, random draws and running averages. A layer that was built before is shared by them.

    Args:
        in_axes: As for `nf.vmap`. By default all members get the same inputs; with 0, each gets its
            row of them.

    Attributes:
        layer: The layer that stands for every member, from the first call on. Its `variables` are
            the stacked ones.
    """

    def __init__(
        self,
        make_layer: Callable[[], Layer],
        count: int,
        *,
        in_axes: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if isinstance(make_layer, Layer) or not callable(make_layer):
            raise InvalidArgumentError(
                "An Ensemble takes a function that makes a layer, such as lambda: Dense(1), not a "
                f"{type(make_layer).__name__}."
            )
        mapping.check_axes("in_axes", in_axes)
        self.count, self.in_axes = integer("count", count, 1), in_axes
        self._make_layer = make_layer
        self._stand_ins: tuple[Variable, ...] = ()  # The variables that `layer` sees.

    def build(self, *inputs: Any) -> None:
        with self._stacking(Batcher(graph_of(), self.count)):
            layer = self._make_layer()
        if not isinstance(layer, Layer):
            raise layer_error(f"needs make_layer to return a layer, not {layer!r}")
        if layer.path is not None:
            raise layer_error(f"needs make_layer to make a new layer, not return {layer.path!r}")
        self.layer = layer

    def call(self, *inputs: Any, training: bool | Tensor | None, **options: Any) -> Any:
        batcher, own = mapping.one_example(inputs, self.in_axes, layer_error, self.count)
        with self._stacking(batcher), running_averages.held_back() as offers:
            results = self.layer(*own, training=training, **options)
        return mapping.stacked(batcher, results, 0, offers, layer_error)

    def member(self, index: int | Tensor) -> Callable[..., Any]:
        """A function that calls only the member `index`, and updates no running average."""
        if not self._is_built:
            raise FailedPreconditionError("An Ensemble has no members until it has been called.")
        changes: dict[Tensor, Tensor] = {x: x.inputs[0][index] for x in self._stand_ins}
        return functools.partial(call_with, changes, self.layer)

    def _stacking(self, batcher: Batcher) -> context.setting[Any]:
        """A context in which each new variable becomes a stand-in for a row of a stacked one."""
        outer = context.STACK.get()

        def stack(variable: Variable, name: str | None) -> bool:
            if isinstance(variable, Slot):
                return False
            graph = graph_of([initial_value(variable)])
            batcher.rebuild([initial := sources.as_tensor(initial_value(variable), graph)])
            with context.setting(context.STACK, outer):
                if isinstance(variable, running_averages.RunningAverage):
                    whole: Variable = variable.another(batcher.full(initial), name)
                else:
                    whole = Variable(batcher.full(initial), name, variable.trainable)
            variable.op, variable.inputs = EXAMPLE, (whole,)
            set_member(whole, variable)
            contents(graph).add(variable, default_name=f"{whole.name}:member")
            self._stand_ins += (variable,)
            batcher.adopt(variable)
            return True

        for stand_in in self._stand_ins:
            batcher.adopt(stand_in)
        return context.setting(context.STACK, stack)

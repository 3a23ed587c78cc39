"""One entry of a native loop's cycle: a plan, with a variant for each batch size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from numflow import _memory
from numflow._memory import ErrorContext
from numflow.compiler import store
from numflow.compiler.bind.binding import Binding, Sizes, Unfit
from numflow.compiler.instance import PlanInstance
from numflow.compiler.plan import Order, Plan, Stage, View


class LoopEntry:
    """One plan of a native loop, with the bindings that it has needed so far.

    A dataset's last batch may be short. The prelude computes each batch size from the state, and
    the sizes pick the binding, so that the end of an epoch does not leave the native loop. When
    the loop meets sizes that are not bound yet, it returns to Python once to have them bound.

    Attributes:
        feeds: The shapes of the fed arrays.
        repeat: How many times in a row the loop runs this entry.
        variants: The binding for each tuple of batch sizes.
    """

    def __init__(self, instance: PlanInstance, feeds: Sequence[Sizes], repeat: int) -> None:
        self.instance, self.plan, self.feeds, self.repeat = instance, instance.plan, feeds, repeat
        self.prelude = self._binding(self.plan.prelude, (), ()) if self.plan.prelude else None
        self.variants: dict[Sizes, Binding] = {}
        if self.prelude is None:
            self.bind(())

    def bind(self, batch_sizes: Sizes) -> None:
        """Adds the variant for `batch_sizes`."""
        self.variants[batch_sizes] = self._binding(self.plan, self.feeds, batch_sizes)

    def bindings(self) -> list[Binding]:
        """The prelude's binding, if there is one, and then every variant."""
        return [*filter(None, [self.prelude]), *self.variants.values()]

    def require_memory(self, binding: Binding, reusable: int) -> None:
        """Refuses a run whose arena and results do not fit, given an arena of `reusable` bytes."""
        results = sum(math.prod(view.shape) * view.dtype.itemsize for view in binding.fetches)
        _memory.require(max(binding.arena.size - reusable, 0) + results, self.largest(binding))

    def largest(self, binding: Binding) -> ErrorContext:
        """Returns a function that completes a complaint about memory with the largest temporary."""

        def message(complaint: str) -> str:
            if not (sizes := binding.arena.bytes):
                return f"The run {complaint}."
            x = max(sizes, key=sizes.__getitem__)
            return self.instance.explain(x, f"is {binding.type_of(x)}: its run {complaint}")

        return message

    def stage(self) -> Stage[View]:
        """The stage that runs the prelude, and then the variant for the sizes that it computed."""
        computed = self.prelude.fetches if self.prelude else ()
        variants = tuple(
            dataclasses.replace(binding.stage, when=tuple(zip(computed, sizes, strict=True)))
            for sizes, binding in self.variants.items()
        )
        prelude = (self.prelude.stage,) if self.prelude else ()
        return Stage(Order.RUN, (*prelude, Stage(Order.CHOICE, variants)), repeat=self.repeat)

    def _binding(self, plan: Plan, feeds: Sequence[Sizes], batch_sizes: Sizes) -> Binding:
        try:
            return store.binding_for(plan, feeds, batch_sizes)
        except Unfit as unfit:
            raise unfit.error(self.instance.explain(unfit.value, str(unfit))) from None

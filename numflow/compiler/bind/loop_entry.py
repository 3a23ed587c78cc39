"""The stage of a whole native loop: its entries in order, each with a variant per batch size."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from numflow.compiler.bind.binding import Binding, Sizes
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

    def __init__(self, plan: Plan, feeds: Sequence[Sizes], repeat: int) -> None:
        self.plan, self.feeds, self.repeat = plan, feeds, repeat
        self.prelude = Binding(plan.prelude, ()) if plan.prelude else None
        self.variants: dict[Sizes, Binding] = {}
        if self.prelude is None:
            self.bind(())

    def bind(self, batch_sizes: Sizes) -> None:
        """Adds the variant for `batch_sizes`."""
        self.variants[batch_sizes] = Binding(self.plan, self.feeds, batch_sizes)

    def bindings(self) -> list[Binding]:
        """The prelude's binding, if there is one, and then every variant."""
        return [*filter(None, [self.prelude]), *self.variants.values()]

    def stage(self) -> Stage[View]:
        """The stage that runs the prelude, and then the variant for the sizes that it computed."""
        computed = self.prelude.fetches if self.prelude else ()
        variants = tuple(
            dataclasses.replace(binding.stage, when=tuple(zip(computed, sizes, strict=True)))
            for sizes, binding in self.variants.items()
        )
        prelude = (self.prelude.stage,) if self.prelude else ()
        return Stage(Order.RUN, (*prelude, Stage(Order.CHOICE, variants)), repeat=self.repeat)


def loop_stage(entries: Sequence[LoopEntry]) -> Stage[View]:
    """The stage that runs `entries` one after the other."""
    return Stage(Order.SERIAL, tuple(entry.stage() for entry in entries))

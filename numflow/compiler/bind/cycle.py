"""One stage for a whole native loop: its runs in turn, each with a variant per batch size."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from numflow.compiler.bind.binding import Binding, Sizes
from numflow.compiler.plan import Order, Plan, Stage, View


class Turn:
    """A plan with the bindings that it has needed so far.

    A dataset's last batch may be short. The prelude computes each batch size from the state, and
    the sizes pick the binding, so that the end of an epoch does not leave the native loop. Sizes
    that are not bound yet go back to the host, once.
    """

    def __init__(self, plan: Plan, feeds: Sequence[Sizes], repeat: int) -> None:
        self.plan, self.feeds, self.repeat = plan, feeds, repeat
        self.prelude = Binding(plan.prelude, ()) if plan.prelude else None
        self.variants: dict[Sizes, Binding] = {}
        if self.prelude is None:
            self.bind(())

    def bind(self, extents: Sizes) -> None:
        self.variants[extents] = Binding(self.plan, self.feeds, extents)

    def bindings(self) -> list[Binding]:
        return [*filter(None, [self.prelude]), *self.variants.values()]

    def stage(self) -> Stage[View]:
        words = self.prelude.fetches if self.prelude else ()
        variants = tuple(
            dataclasses.replace(binding.stage, when=tuple(zip(words, extents, strict=True)))
            for extents, binding in self.variants.items()
        )
        prelude = (self.prelude.stage,) if self.prelude else ()
        return Stage(Order.RUN, (*prelude, Stage(Order.CHOICE, variants)), repeat=self.repeat)


def in_turn(turns: Sequence[Turn]) -> Stage[View]:
    return Stage(Order.SERIAL, tuple(turn.stage() for turn in turns))

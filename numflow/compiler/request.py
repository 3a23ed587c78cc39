"""The compiler's input: a description of one kind of run."""

from __future__ import annotations

from typing import NamedTuple

from numflow.graph.core import Graph, Node, Tensor


class SideUpdate(NamedTuple):
    """What a run does to the side counters, which `passes/counters.py` explains.

    Attributes:
        draws: The draws whose numbers the run takes from a side counter.
        resets: Whether the run adds 1 to the counter `counters.RESETS`.
    """

    draws: frozenset[Node] = frozenset()
    resets: bool = False


class Request(NamedTuple):
    """One kind of run: what it fetches, what it runs for effect, and which tensors are fed.

    Attributes:
        dry: Whether the run writes no variable and advances no counter.
        draws: Given only for a part of a run that was split at its host ops. The part advances
            exactly these draws, even if it is dry.
        side: What such a part does to the side counters.
        by_hook: Whether a hook makes the run itself.
        own: If hooks have added to the run, how many of the fetches and how many of the targets
            are the caller's. The caller's come first.
    """

    graph: Graph
    fetches: tuple[Tensor, ...]
    targets: tuple[Node, ...] = ()
    feeds: tuple[Tensor, ...] = ()
    dry: bool = False
    draws: frozenset[Node] | None = None
    side: SideUpdate | None = None
    by_hook: bool = False
    own: tuple[int, int] | None = None

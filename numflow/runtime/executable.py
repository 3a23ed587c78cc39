"""Plans linked for a device and for given feed shapes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

from numflow._arguments import INT64_MAX
from numflow._memory import Array
from numflow.backends.interface import TIME_SLICE_SECONDS, Device, Exit, Fault
from numflow.backends.timings import Timed, Timing
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.instance import PlanInstance
from numflow.compiler.passes import counters
from numflow.compiler.plan import View
from numflow.declarations.readers import Readers
from numflow.declarations.training import Trained
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import InvalidArgumentError, NumflowError, OutOfRangeError
from numflow.graph.core import Node, Tensor
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors, explain
from numflow.ops.control import custom

_FAULT = int(Exit.FAULT)  # Looking up an enum's member takes as long as a small kernel.


class EndOfData(OutOfRangeError):
    """A run needed a batch after a dataset's last.

    Attributes:
        dataset: The draw of that dataset.
        is_side: Whether a run that does not train reached the end. Training may have batches left.
        is_callers: Whether the data is known to be the caller's own, and not a hook's.
    """

    dataset: Node | None = None
    is_side = False
    is_callers = False

    @property
    def is_training_data(self) -> bool:
        """Whether training has used up its data.

        In a graph that has optimizers, or whose step or accumulators depend on a dataset, data that
        only other writes read, such as a total kept by hand, is not training data.
        """
        if self.dataset is None or self.is_side:
            return False
        graph = self.dataset.graph
        trained = Trained.of(graph).nodes
        updates: list[Node] = [training.op for training in TrainingOps.of(graph).all]
        updates += (node for node in trained if node.op.effect is Effect.SEND or _writes_step(node))
        used = Readers.of(graph).draws.intersection(ancestors(updates))
        return self.dataset in (used if used or graph.optimizers else trained)

    def __reduce__(self) -> Any:
        return OutOfRangeError, self.args  # A node does not pickle.


class FailedCheck(NumflowError):
    """A check from `Session.add_checks` has failed. The engine skips the run or raises its error.

    Attributes:
        runs, updates: What the native loop had done before that run.
    """

    def __init__(self, check: Node, runs: int, updates: int) -> None:
        super().__init__(check.attrs["message"])
        self.check, self.runs, self.updates = check, runs, updates


def _writes_step(node: Node) -> bool:
    return node.op.effect is Effect.WRITE and node.inputs[0] is node.graph.global_step


def end_of_data(draw: Node, is_side: bool) -> EndOfData:
    """Returns the error for the end of the dataset of `draw`."""
    advice = "; to read it again, use repeat() or session.rewind(dataset)"
    if is_side:
        advice = (
            " for runs that do not train, which go on from training's last batch. Fetch all that "
            "you need of a batch in one run, feed the batch, or read a second Dataset of the same "
            "data; session.rewind(dataset) takes training back to the start too"
        )
    error = EndOfData(
        f"The dataset {draw.attrs['path']!r} has no batch left{advice}.\n  built at {draw.origin}"
    )
    error.dataset, error.is_side = draw, is_side
    return error


class Executable:
    """One or more plans, linked into a device's program for given feed shapes.

    The plans run in turn, each as often as its count says. A plan whose batch size varies is bound
    and linked again for each new size. With `timed`, the program records `timings`.
    """

    def __init__(
        self,
        device: Device,
        plans: Sequence[tuple[PlanInstance, int]],
        fed: Sequence[Tensor],
        shapes: Sequence[Sizes],
        timed: bool = False,
    ) -> None:
        self._device, self._is_timed = device, timed
        self._entries = [LoopEntry(plan, shapes, repeat) for plan, repeat in plans]
        self._order = [entry for entry in self._entries for _ in range(entry.repeat)]
        self._feeds = [
            (shape, x.dtype, functools.partial(explain, x))
            for x, shape in zip(fed, shapes, strict=True)
        ]
        self._fetches = plans[0][0].plan.fetches  # A loop's plans have no fetches.
        self._program = device.link(self._entries, self._feeds, None, timed)
        self._choice = 0  # Which batch size's variant the last run used.

    def run(self, arrays: Sequence[Array]) -> list[Any]:
        """Runs the first plan once, and returns copies of its results, scalars as NumPy's."""
        return self.launch(arrays, 0, 1, 1, INT64_MAX)[2]

    def launch(
        self,
        arrays: Sequence[Array],
        position: int,
        max_runs: int,
        max_updates: int,
        max_step: int,
        seconds: float = TIME_SLICE_SECONDS,
        queues: Sequence[Sequence[Array]] = (),
    ) -> tuple[int, int, list[Any]]:
        """Makes at least one run, from `position` in the cycle, and more until a limit is reached.

        Returns how many runs and updates it did, and what the last run fetched. `Program.feed`
        describes `queues`.
        """
        device = self._device
        device.require_idle()
        try:
            device.is_busy = True
            while True:
                program = self._program
                if arrays:
                    program.feed(arrays, queues)
                exit_, runs, updates, self._choice = program.launch(
                    position, max_runs, max_updates, max_step, seconds
                )
                if exit_ == _FAULT:
                    failed = self._order[(position + runs) % len(self._order)]
                    raise self._failure(failed.instance, program.fault(), runs, updates)
                if runs:
                    return runs, updates, program.results(self._views()) if self._fetches else []
                self._bind_next_batch(self._order[position])
        finally:
            device.is_busy = False

    def timings(self) -> tuple[PlanInstance, list[Timing], tuple[View, ...]]:
        """Returns the last run's plan, the timings of its kernels, and the views of its fetches."""
        return self._entries[0].instance, cast(Timed, self._program).timings(), self._views()

    def _failure(
        self, instance: PlanInstance, fault: Fault, runs: int, updates: int
    ) -> NumflowError:
        """Returns the error for a check that failed in native code."""
        node = instance.node(fault.check)
        if fault.cause:
            return custom.failure(node, fault.cause)
        if node.attrs.get("guards_update"):
            return FailedCheck(node, runs, updates)
        complaint = fault.check.attrs["message"].format(value=fault.value, limit=fault.limit)
        return InvalidArgumentError(explain(node, complaint))

    def _views(self) -> tuple[View, ...]:
        return list(self._entries[0].variants.values())[self._choice].fetches

    def _bind_next_batch(self, entry: LoopEntry) -> None:
        """Binds a plan for the next batch's size and links again, or raises `EndOfData`."""
        assert entry.prelude is not None
        sizes = tuple(map(int, self._program.results(entry.prelude.fetches)))
        if 0 in sizes:
            draw = entry.instance.nodes[entry.plan.batch_sizes[sizes.index(0)].dataset]
            offsets = {counters.offset_name(draw, by_hook) for by_hook in (False, True)}
            raise end_of_data(draw, not offsets.isdisjoint(counters.names_in(entry.plan)))
        entry.bind(sizes)
        try:
            self._program = self._device.link(
                self._entries, self._feeds, self._program, self._is_timed
            )
        except NumflowError:
            del entry.variants[sizes]
            raise

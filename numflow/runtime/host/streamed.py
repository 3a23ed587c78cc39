"""Loops on streams: the batches that are ready become the feeds of many native runs.

This serves runs whose only host ops read streams that the run advances. Such a run is a single
plan, which is fed the host ops' results (see `split_host.cut`). So the native loop can make many,
if it is given each one's feeds beforehand.
"""

from __future__ import annotations

import abc
import itertools
from collections.abc import Sequence
from typing import NamedTuple, cast

from numflow._memory import Array
from numflow.compiler.passes.split_host import Part
from numflow.compiler.request import Request
from numflow.graph.core import Tensor
from numflow.runtime.host.host_ops import HostEngine, HostRun, Resource


class Stream(Resource, abc.ABC):
    """A resource whose host ops give parts of numbered batches, which are made ahead of time."""

    @abc.abstractmethod
    def fill(self, run: HostRun, number: int, most: int, sure: int) -> None:
        """Gives up to `most` batches, from batch `number` on, a short time to become ready.

        The loop will take at least `sure` batches before it ends or reaches a hook's step.
        """

    @abc.abstractmethod
    def ready(self, nodes: Sequence[Tensor], number: int, most: int) -> list[list[Array]]:
        """For each host op, its results for up to `most` batches from batch `number` on.

        It never waits or raises. The lists end before a batch that is not ready or has new shapes.
        """

    @abc.abstractmethod
    def note_consumed(self, first: int, stop: int) -> None:
        """Called after runs have consumed the batches from `first` to before `stop`."""


class _Reading(NamedTuple):
    """A loop's use of one stream.

    Attributes:
        counter: The name of the state that holds the number of the next batch.
        nodes: The host ops whose results the loop needs.
        takes: For each position in the loop's cycle, whether its run takes a batch.
    """

    stream: Stream
    counter: str
    nodes: tuple[Tensor, ...]
    takes: list[bool]


class StreamedCycle:
    """A loop's cycle of runs, with the results of their streams' host ops as further feeds.

    Args:
        runs: Each run's request and repeat count, and its parts. It has none, or reads ahead.

    Attributes:
        requests: The native runs and their repeat counts. All have the same feeds.
    """

    def __init__(self, engine: HostEngine, runs: Sequence[tuple[Request, int, list[Part]]]) -> None:
        self._read = engine.state.device.read
        calls = [parts[0].calls if parts else () for _, _, parts in runs]
        repeats = [repeat for _, repeat, _ in runs]
        self._length, self._readings = sum(repeats), list[_Reading]()
        nodes = dict.fromkeys(itertools.chain(*calls))
        for draw in dict.fromkeys(node.inputs[0] for node in nodes):
            own = tuple(node for node in nodes if node.inputs[0] is draw)
            takes = [any(node.inputs[0] is draw for node in xs) for xs in calls]
            by_position = [x for x, n in zip(takes, repeats, strict=True) for _ in range(n)]
            stream = cast(Stream, engine.resource(own[0].attrs["resource"]))
            self._readings.append(_Reading(stream, draw.inputs[0].name, own, by_position))
        feeds = (*runs[0][0].feeds, *(node for x in self._readings for node in x.nodes))
        natives = [cast(Request, parts[1].request) if parts else x for x, _, parts in runs]
        self.requests = tuple(zip((x._replace(feeds=feeds) for x in natives), repeats, strict=True))
        self._firsts: list[int] = []

    def fill(self, run: HostRun, position: int, most: int, sure: int) -> None:
        """Gives the batches for up to `most` runs from `position` a short time to become ready.

        The loop will make at least `sure` runs before it ends or reaches a hook's step.
        """
        for stream, counter, _, takes in self._readings:
            if takes[position]:  # A stream without prefetching must not be asked early.
                stream.fill(run, int(self._read(counter)), most, sure // len(takes) * sum(takes))

    def queues(self, position: int, most: int) -> list[list[Array]]:
        """For each further feed, its arrays for up to `most` runs from `position` in the cycle.

        There are none unless a whole cycle is ready, since each of its runs is bound to the shapes.
        """
        self._firsts = [int(self._read(x.counter)) for x in self._readings]
        queues: list[list[Array]] = []
        for (stream, _, nodes, takes), first in zip(self._readings, self._firsts, strict=True):
            columns = stream.ready(nodes, first, most)
            if not all(takes) and columns[0]:
                numbers = _batch_numbers([*takes[position:], *takes[:position]], len(columns[0]))
                columns = [[column[number] for number in numbers] for column in columns]
            queues += columns
        count = min(most, *map(len, queues))
        return [queue[:count] for queue in queues] if count >= self._length else []

    def note_consumed(self) -> None:
        """Tells the streams how many of the batches in the latest queues were used."""
        for (stream, counter, _, _), first in zip(self._readings, self._firsts, strict=True):
            if (stop := int(self._read(counter))) > first:
                stream.note_consumed(first, stop)


def _batch_numbers(takes: Sequence[bool], batches: int) -> list[int]:
    """Which of `batches` each run is fed, while they last. One that takes none gets any."""
    taken = itertools.accumulate(map(int, itertools.cycle(takes)))
    return [max(n - 1, 0) for n in itertools.takewhile(lambda n: n <= batches, taken)]

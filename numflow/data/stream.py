"""Batches from a Python iterable. A host op takes the number of a batch and returns an array."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any, NamedTuple, Self

import numpy as np

from numflow import _nest
from numflow._arguments import INT64_MAX, integer, optional_name
from numflow._memory import Array, ErrorContext
from numflow.data.prefetch import Epoch, Prefetcher, StartPoint, rows_in
from numflow.declarations.readers import BatchSource, SourceContents
from numflow.declarations.resources import Resources
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.graph.dtypes import DType
from numflow.graph.origin import caller
from numflow.graph.shapes import Shape
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.stateful import state
from numflow.runtime.engine import Engine
from numflow.runtime.executable import end_of_data
from numflow.runtime.host import host_ops

_SMALL_BYTES = 2**20  # An array this small is copied without asking whether there is memory for it.


def _read(run: host_ops.HostRun, node: Tensor, number: Any) -> Array:
    """The host op that returns one array of batch `number`."""
    prefetcher: Prefetcher = run.resource(node)
    if (batch := prefetcher.batch(run, int(number))) is None:
        draw = node.inputs[0]
        raise end_of_data(draw, is_side=draw not in run.advanced)
    return batch.arrays[int(node.attrs["column"])]


def _is_last(run: host_ops.HostRun, node: Tensor, number: Any) -> np.bool_:
    return np.bool_(run.resource(node).is_last(run, int(number), node.attrs["of_epoch"]))


READ = host_ops.define("stream_read", _read, waits=True, acts=False)
IS_LAST = host_ops.define("stream_is_last", _is_last, waits=True, acts=False)


@functools.lru_cache
def _can_return(generator: CodeType) -> bool:
    """Whether a generator can finish. Python compiles no return after an endless `while True`."""
    names = {instruction.opname for instruction in dis.get_instructions(generator)}
    return any(name.startswith("RETURN") for name in names - {"RETURN_GENERATOR"})


@dataclass
class _Column:
    """The dtype and shape of one of a batch's arrays.

    Attributes:
        checked: The sizes of the latest small array that fitted, which need no check again.
    """

    dtype: DType
    shape: Shape
    checked: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return f"{self.dtype}{shapes.show(self.shape)}"


def _parsed(spec: Any, in_context: ErrorContext, depth: int = 0) -> Any:
    """Converts the user's `spec` to tuples and dicts of columns."""
    is_sequence = isinstance(spec, tuple | list)
    if is_sequence and len(spec) == 2 and not isinstance(spec[0], tuple | list | Mapping):
        dtype, shape = spec
        if isinstance(shape, tuple | list) and len(shape) <= shapes.MAX_RANK:
            sizes = tuple(size if size is None else integer("A size", size) for size in shape)
            return _Column(dtypes.as_dtype(dtype), sizes)
    elif (is_sequence or isinstance(spec, Mapping)) and spec and depth < _nest.MAX_DEPTH:
        if isinstance(spec, Mapping):
            return {key: _parsed(item, in_context, depth + 1) for key, item in spec.items()}
        return tuple(_parsed(item, in_context, depth + 1) for item in spec)
    complaint = f"needs a spec of (dtype, shape) pairs, in tuples or dicts, not {spec!r}"
    raise InvalidArgumentError(in_context(complaint))


class _DeclaredStream(NamedTuple):
    """A stream as a graph's resource, from which each session opens its own prefetcher."""

    stream: StreamSource
    draw: Tensor
    opens_with_session: bool = False

    def open(self, engine: Engine) -> Prefetcher:
        read = functools.partial(self.stream.read_from, [None])
        return Prefetcher(engine.lock, self.draw, read, self.stream.prefetch)


@dataclass(eq=False, kw_only=True, repr=False)
class StreamSource(BatchSource):
    """The batches of a Python iterable, whose number is not known in advance.

    Attributes:
        spec: The dtype and shape of each array, nested as a batch is.
        prefetch: How many batches the background thread may read ahead, or `None` for as
            many as keep fast steps supplied.
    """

    make_iterable: Callable[[], Iterable[Any]]
    spec: Any
    prefetch: int | None
    _has_endless_iterator: bool = False  # Whether the latest iterator is known to have no end.

    @classmethod
    def of(
        cls,
        make_iterable: Callable[[], Iterable[Any]],
        spec: Any,
        prefetch: int | None,
        name: str | None,
    ) -> Self:
        """Checks the arguments of `Dataset.from_iterable`, and returns their source."""
        name, origin = optional_name(name) or "dataset", caller()

        def in_context(complaint: str) -> str:
            return f"The dataset {name!r} {complaint}.\n  built at {origin}"

        if not callable(make_iterable):
            complaint = f"needs a function that makes the iterable, not {make_iterable!r}"
            raise InvalidArgumentError(in_context(complaint))
        return cls(
            name=name,
            in_context=in_context,
            shard=range(INT64_MAX),
            make_iterable=make_iterable,
            spec=_parsed(spec, in_context),
            prefetch=None if prefetch is None else integer("prefetch", prefetch),
        )

    @property
    def is_known_endless(self) -> bool:
        return self._has_endless_iterator

    def can_be_read_twice(self) -> bool:
        iterable = self.make_iterable()
        return not isinstance(iterable, Iterator) or iterable is not self.make_iterable()

    def is_last_batch(self, draw: Tensor, *, of_epoch: bool = False) -> Tensor:
        """Builds the test for the last batch. A run that needs it waits for the next batch too."""
        return host_ops.build(IS_LAST, draw.graph, draw.attrs["path"], [draw], of_epoch=of_epoch)

    def contents(self) -> SourceContents:
        return SourceContents(spec=repr(self.spec))

    def build(self, graph: Graph) -> tuple[Tensor, Any, Iterable[Node]]:
        path = contents(graph).claim_path(self.name)
        draw, numbers = state.draw(graph, path), itertools.count()
        Resources.of(graph).declare(path, _DeclaredStream(self, draw))

        def read(column: _Column) -> Tensor:
            result = column.dtype, column.shape
            held = host_ops.build(READ, graph, path, [draw], result, column=next(numbers))
            return elementwise.identity(held)  # So that a fetch is a copy of the buffered array.

        with context.setting(context.SCOPE, f"{path}/"):
            return draw, _nest.map_leaves(read, self.spec), ()

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r} from an iterable>"

    def read_from(
        self, latest: list[Any], start: StartPoint
    ) -> Generator[tuple[Epoch, Callable[[], list[Array]]], None, None]:
        """Yields the batches from the epoch `start.epoch` on, as `prefetch.ReadBatches` describes.

        `latest` is a list of one item, in which the session keeps its latest iterator.
        """
        epoch = start.epoch
        old_rows = start.rows if start.first > epoch.start else None
        while self.epochs is None or epoch.number < self.epochs:
            count, iterator = 0, self._iterator()
            # Another library's loader may be its own iterator, and start again when asked to.
            if iterator is latest[0] and type(iterator).__module__ in ("builtins", "itertools"):
                raise self.error(
                    "must start again, but its function returned the same iterator again. Make a "
                    "new one in each call, as in from_iterable(lambda: batches(), spec)"
                )
            latest[0] = iterator
            try:
                for batch in itertools.islice(iterator, self.shard.start, None, self.shard.step):
                    if old_rows is not None:
                        self._check_rows(batch, old_rows)
                        old_rows = None
                    yield epoch, functools.partial(self._arrays_of, self.spec, batch, count)
                    count += 1
            finally:
                if isinstance(iterator, Generator):
                    iterator.close()
            if not count and self.epochs != 1:
                raise self.error(f"repeats, but its iterable has no batch in epoch {epoch.number}")
            if self.epochs == 1 and count < start.first:
                raise self.error(
                    f"now has {count} batches, but {start.first} were read before. Make its "
                    "function give the same batches, or start over with session.rewind(dataset)"
                )
            epoch = Epoch(epoch.number + 1, epoch.start + count)

    def _check_rows(self, batch: Any, before: int) -> None:
        """Refuses a changed batch size, since skipping by count would then miss or repeat rows."""
        if (rows := rows_in(self._arrays_of(self.spec, batch, 0))) != before:
            raise self.error(
                f"now has batches of {rows} rows, but had {before} when its position was counted. "
                "Use the old size, or start its data again with session.rewind(dataset)"
            )

    def _iterator(self) -> Iterator[Any]:
        """Starts an epoch by calling the user's function."""
        iterable = self.make_iterable()
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise self.error(f"has a function that returns {iterable!r}, which is not iterable")
        iterator = iter(iterable)
        if isinstance(iterator, GeneratorType):
            self._has_endless_iterator = not _can_return(iterator.gi_code)
        else:
            self._has_endless_iterator = isinstance(iterator, itertools.cycle | itertools.count)
        return iterator

    def _arrays_of(self, spec: Any, value: Any, number: int) -> list[Array]:
        """Checks a batch against `spec`, and copies its arrays, which a generator may reuse."""
        if type(spec) is _Column:
            is_array = type(value) is np.ndarray
            if is_array and value.shape == spec.checked and value.dtype is spec.dtype:
                return [value.copy()]
        elif type(spec) is type(value) is tuple and len(spec) == len(value):
            arrays: list[Array] = []
            for position, part in enumerate(spec):
                arrays += self._arrays_of(part, value[position], number)
            return arrays
        return self._converted(spec, value, number)

    def _converted(self, spec: Any, value: Any, number: int) -> list[Array]:
        """Does the work of `_arrays_of` for all but the commonest values."""

        def in_context(complaint: str) -> str:
            return self.in_context(f"expects {spec}, but in batch {number} that {complaint}")

        if isinstance(spec, _Column):
            array = dtypes.convert(value, spec.dtype, in_context)
            if not shapes.fits(array.shape, spec.shape):
                raise InvalidArgumentError(in_context(f"has the shape {shapes.show(array.shape)}"))
            if array.nbytes <= _SMALL_BYTES:
                spec.checked = array.shape
            is_cast = type(value) is np.ndarray and array is not value and array.flags.owndata
            is_own = is_cast and array.flags.c_contiguous
            return [array if is_own else sources.snapshot(array, in_context)]
        if isinstance(spec, dict) and isinstance(value, Mapping) and spec.keys() <= value.keys():
            pairs = [(spec[key], value[key]) for key in spec]
        elif (
            isinstance(spec, tuple) and isinstance(value, tuple | list) and len(spec) == len(value)
        ):
            pairs = list(zip(spec, value, strict=True))
        else:
            parts = f" of {list(value)}" if isinstance(value, Mapping) else ""
            parts = f" of {len(value)}" if isinstance(value, tuple | list) else parts
            raise InvalidArgumentError(in_context(f"is a {type(value).__name__}{parts}"))
        return [array for pair in pairs for array in self._arrays_of(*pair, number)]

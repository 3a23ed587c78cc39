"""Batches from a Python iterable, as host ops that take the number of the draw."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, GeneratorType
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from numflow import _nest
from numflow._arguments import INT64_MAX, integer, optional_name
from numflow._memory import Array
from numflow.data.dataset import Dataset
from numflow.data.prefetch import Epoch, Reader, Start, rows_in
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.dtypes import DType
from numflow.graph.graph import Graph
from numflow.graph.origin import caller
from numflow.graph.shapes import Shape
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.stateful import state
from numflow.runtime import host_ops
from numflow.runtime.engine import Engine
from numflow.runtime.executable import end_of_data


def _read(run: host_ops.HostRun, node: Tensor, number: Any) -> Array:
    reader: Reader = run.resource(node)
    if (batch := reader.batch(run, int(number))) is None:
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


@dataclass(frozen=True)
class _Column:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{shapes.show(self.shape)}"


class _Declaration(NamedTuple):
    """What a session needs to open a reader."""

    stream: Stream
    draw: Tensor

    @property
    def opens_with_session(self) -> bool:
        return False

    def open(self, engine: Engine) -> Reader:
        source = functools.partial(self.stream._from, [None])
        return Reader(engine, self.draw, source, self.stream._prefetch)


class Stream(Dataset):
    """What `Dataset.from_iterable` makes. Its length is not known."""

    _is_stream = True
    _is_endless = False  # Whether its latest iterator is known to have no end.

    def __init__(
        self, make_iterable: Callable[[], Iterable[Any]], spec: Any, prefetch: int, name: str | None
    ) -> None:
        self._name, origin = optional_name(name) or "dataset", caller()
        self._blame = lambda text: f"The dataset {self._name!r} {text}.\n  built at {origin}"
        if not callable(make_iterable):
            complaint = f"needs a function that makes the iterable, not {make_iterable!r}"
            raise InvalidArgumentError(self._blame(complaint))
        self._make_iterable, self._spec = make_iterable, self._parsed(spec, 0)
        self._prefetch = integer("prefetch", prefetch)
        self._epochs, self._rows = 1, range(INT64_MAX)  # Here the rows are an epoch's batches.

    def shuffle(self, seed: int | None = None) -> Self:
        self._refuse("cannot be shuffled; shuffle in the iterable")

    def batch(self, n: int, drop_remainder: bool = False) -> Self:
        self._refuse("is already batched")

    @property
    def steps_per_epoch(self) -> int:
        self._refuse("is a stream, whose length is not known")

    def __repr__(self) -> str:
        return f"<Dataset {self._name!r} from an iterable>"

    def _refuse(self, complaint: str) -> NoReturn:
        raise InvalidArgumentError(self._blame(complaint))

    def _join(self, graph: Graph) -> tuple[Tensor, Any]:
        path = graph._paths.claim(self._name)
        draw, numbers = state.draw(graph, path), itertools.count()
        graph._resources[path] = _Declaration(self, draw)

        def read(column: _Column) -> Tensor:
            result = column.dtype, column.shape
            held = host_ops.build(READ, graph, path, [draw], result, column=next(numbers))
            return elementwise.identity(held)  # So that a fetch is a copy.

        with context.setting(context.SCOPE, f"{path}/"):
            return draw, _nest.map_leaves(read, self._spec)

    def _is_last(self, draw: Tensor, *, of_epoch: bool = False) -> Tensor:
        """A run that needs it waits for the following batch too."""
        return host_ops.build(IS_LAST, draw.graph, draw.attrs["path"], [draw], of_epoch=of_epoch)

    def _parsed(self, spec: Any, depth: int) -> Any:
        is_sequence = isinstance(spec, tuple | list)
        if is_sequence and len(spec) == 2 and not isinstance(spec[0], tuple | list | Mapping):
            dtype, shape = spec
            if isinstance(shape, tuple | list) and len(shape) <= shapes.MAX_RANK:
                sizes = tuple(size if size is None else integer("A size", size) for size in shape)
                return _Column(dtypes.as_dtype(dtype), sizes)
        elif (is_sequence or isinstance(spec, Mapping)) and spec and depth < _nest.MAX_DEPTH:
            if isinstance(spec, Mapping):
                return {key: self._parsed(item, depth + 1) for key, item in spec.items()}
            return tuple(self._parsed(item, depth + 1) for item in spec)
        self._refuse(f"needs a spec of (dtype, shape) pairs, in tuples or dicts, not {spec!r}")

    def _from(
        self, latest: list[Any], start: Start
    ) -> Generator[tuple[Epoch, Callable[[], list[Array]]], None, None]:
        """A `prefetch.Source`, once given `latest`, which holds the session's last iterator."""
        epoch = start.epoch
        old_rows = start.rows if start.first > epoch.start else None
        while self._epochs is None or epoch.number < self._epochs:
            count, iterator = 0, self._iterator()
            # Another library's loader may be its own iterator, and start again when asked to.
            if iterator is latest[0] and type(iterator).__module__ in ("builtins", "itertools"):
                self._refuse(
                    "must start again, but its function returned the same iterator again. Make a "
                    "new one in each call, as in from_iterable(lambda: batches(), spec)"
                )
            latest[0] = iterator
            try:
                for batch in itertools.islice(iterator, self._rows.start, None, self._rows.step):
                    if old_rows is not None:
                        self._check_rows(batch, old_rows)
                        old_rows = None
                    yield epoch, functools.partial(self._arrays_of, self._spec, batch, count)
                    count += 1
            finally:
                if isinstance(iterator, Generator):
                    iterator.close()
            if not count and self._epochs != 1:
                self._refuse(f"repeats, but its iterable has no batch in epoch {epoch.number}")
            if self._epochs == 1 and count < start.first:
                self._refuse(
                    f"now has {count} batches, but {start.first} were read before. Make its "
                    "function give the same batches, or start over with session.rewind(dataset)"
                )
            epoch = Epoch(epoch.number + 1, epoch.start + count)

    def _check_rows(self, batch: Any, before: int) -> None:
        """Skipping as many batches of another size would miss or repeat rows."""
        if (rows := rows_in(self._arrays_of(self._spec, batch, 0))) != before:
            self._refuse(
                f"now has batches of {rows} rows, but had {before} when its position was counted. "
                "Use the old size, or start its data again with session.rewind(dataset)"
            )

    def _iterator(self) -> Iterator[Any]:
        iterable = self._make_iterable()
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            self._refuse(f"has a function that returns {iterable!r}, which is not iterable")
        iterator = iter(iterable)
        if isinstance(iterator, GeneratorType):
            self._is_endless = not _can_return(iterator.gi_code)
        else:
            self._is_endless = isinstance(iterator, itertools.cycle | itertools.count)
        return iterator

    def _arrays_of(self, spec: Any, value: Any, number: int) -> list[Array]:
        """Copies, because a generator may fill the same arrays again."""

        def blame(complaint: str) -> str:
            return self._blame(f"expects {spec}, but in batch {number} that {complaint}")

        if isinstance(spec, _Column):
            array = dtypes.convert(value, spec.dtype, blame)
            if not shapes.fits(array.shape, spec.shape):
                raise InvalidArgumentError(blame(f"has the shape {shapes.show(array.shape)}"))
            return [sources.snapshot(array, blame)]
        if isinstance(spec, dict) and isinstance(value, Mapping) and spec.keys() <= value.keys():
            pairs = [(spec[key], value[key]) for key in spec]
        elif (
            isinstance(spec, tuple) and isinstance(value, tuple | list) and len(spec) == len(value)
        ):
            pairs = list(zip(spec, value, strict=True))
        else:
            parts = f" of {list(value)}" if isinstance(value, Mapping) else ""
            parts = f" of {len(value)}" if isinstance(value, tuple | list) else parts
            raise InvalidArgumentError(blame(f"is a {type(value).__name__}{parts}"))
        return [array for pair in pairs for array in self._arrays_of(*pair, number)]

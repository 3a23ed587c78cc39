"""A kernel's Python source, written line by line, with the arguments for one launch of it.

Fixed sizes are literals. Run-time sizes (`Dynamic`), addresses and constants are parameters, so
neither a new batch size nor a new learning rate compiles anything.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from numflow.compiler.bind.space import product
from numflow.compiler.plan import Space, View
from numflow.graph.dtypes import BOOL, INT64, UINT8, DType
from numflow.graph.scalar import Routine
from numflow.graph.shapes import Dynamic, is_unit

THREADS = 256  # In every block.


class KernelSource(NamedTuple):
    """`text` defines `kernel`. Each of `types` is a dtype's name, with "*" for a pointer.

    The text calls `routines` by their symbols. For a written kernel, it is only an import.
    """

    text: str
    types: tuple[str, ...]
    threads: int
    routines: tuple[Routine, ...] = ()


class GridLaunch(NamedTuple):
    kernel: KernelSource
    blocks: int
    arguments: tuple[int | float, ...]


def stored_as(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype


class SourceBuilder:
    """The text may use `t` and `block`, and the names that `jit.py` lists.

    Attributes:
        registers: Scalars of the arena that every thread holds, by their place.
        statuses: For the name of whether a custom op returned, the name of its exception's number.
    """

    def __init__(self, address: Callable[[View], int] | None = None) -> None:
        self.registers: dict[int, str] = {}
        self.statuses: dict[str, str] = {}
        self._address = address
        self._head = ["t = int64(cuda.threadIdx.x)", "block = int64(cuda.blockIdx.x)"]
        self._lines: list[str] = []
        self._types: list[str] = []
        self._arguments: list[int | float] = []
        self._pointers: dict[Hashable, str] = {}
        self._routines: dict[Routine, None] = {}
        self._indent = ""
        self._names = 0

    def finish(self, blocks: int) -> GridLaunch:
        parameters = ", ".join(f"p{i}" for i in range(len(self._types)))
        text = "\n    ".join([f"def kernel({parameters}):", *self._head, *self._lines]) + "\n"
        kernel = KernelSource(text, tuple(self._types), THREADS, tuple(self._routines))
        return GridLaunch(kernel, blocks, tuple(self._arguments))

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        self.line(f"{(name := self.name())} = {expression}")
        return name

    def apply(self, routine: Routine, *arguments: str) -> str:
        """An expression for a scalar function of `arguments`."""
        self._routines[routine] = None
        return f"{routine.symbol}({', '.join(arguments)})"

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    @contextlib.contextmanager
    def range(self, *bounds: object) -> Iterator[str]:
        with self.under(f"for {(name := self.name())} in range({', '.join(map(str, bounds))})"):
            yield name

    def shared(self, dtype: DType) -> str:
        """An array in shared memory with an element for each thread."""
        line = f"shared_{dtype} = cuda.shared.array({THREADS}, {dtype})"
        self._head += [] if line in self._head else [line]
        return f"shared_{dtype}"

    def local(self, dtype: DType, count: int) -> str:
        """A new array that each thread has to itself."""
        self._head.append(f"{(name := self.name())} = cuda.local.array({count}, {dtype})")
        return name

    def parameter(self, value: int | float, dtype: DType = INT64) -> str:
        self._types.append(dtype.name)
        self._arguments.append(value)
        return f"p{len(self._types) - 1}"

    def number(self, value: int) -> str:
        return self.parameter(int(value)) if isinstance(value, Dynamic) else str(value)

    def pointer(self, address: int, dtype: DType) -> str:
        if (address, dtype) not in self._pointers:
            self._pointers[address, dtype] = self.parameter(address)
            self._types[-1] = f"{stored_as(dtype)}*"
        return self._pointers[address, dtype]

    def element(self, view: View, index: str) -> str:
        assert self._address is not None
        address = self._address(view) + view.offset * view.dtype.itemsize
        return f"{self.pointer(address, view.dtype)}[{index}]"

    def load(self, view: View, index: str) -> str:
        """An expression for the element that is `index` elements after the view's first."""
        if view.space is Space.INDEX:
            return f"({self.parameter(view.offset)} + {index})"
        if view.space is Space.ARENA and view.place in self.registers:
            return self.registers[view.place]
        if view.space is Space.CONSTANT and view.place.size == 1:
            if view.dtype.kind == "f":
                return self.parameter(view.place.item(), view.dtype)
            value = self.parameter(int(view.place.item()))
            value = value if view.dtype == INT64 else f"{stored_as(view.dtype)}({value})"
        else:
            value = self.element(view, index)
        return f"({value} != 0)" if view.dtype == BOOL else value

    def store(self, view: View, index: str, value: str) -> None:
        value = f"uint8({value})" if view.dtype == BOOL else value
        self.line(f"{self.element(view, index)} = {value}")

    def index(self, point: str, shape: Sequence[int], strides: Sequence[int]) -> str:
        """An expression for the offset of the `point`-th element of `shape`, in row-major order."""
        axes: list[tuple[int, int]] = []  # Last first, and merged where the strides allow.
        for size, stride in reversed(list(zip(shape, strides, strict=False))):
            if is_unit(size):
                continue
            if axes and stride == axes[-1][0] * axes[-1][1]:
                axes[-1] = product([size, axes[-1][0]]), axes[-1][1]
            else:
                axes.append((size, stride))
        terms = []
        for i, (size, stride) in enumerate(axes):
            if stride or isinstance(stride, Dynamic):
                inner = product(size for size, _ in axes[:i])
                term = f"quotient({point}, {self.number(inner)})" if i else point
                term = term if i == len(axes) - 1 else f"modulo({term}, {self.number(size)})"
                terms.append(self.times(term, stride))
        return " + ".join(terms) or "0"

    def times(self, term: str, factor: int) -> str:
        return term if is_unit(factor) else f"{term} * {self.number(factor)}"

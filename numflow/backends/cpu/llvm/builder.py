"""Memory access and control flow in a kernel that is being generated. Addresses are int64."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir

from numflow.backends.llvm_ir.values import Value, call_external, constant, llvm_type, type_suffix
from numflow.graph.dtypes import BOOL, INT32, INT64, UINT8, DType

WORD = 8
CACHE_LINE = 64
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_C_TYPES = {"int": INT32, "word": INT64}
_HINTS = ("unroll.disable", "disable_nonforced")


class Cell:
    """A local variable with the type of `model`. LLVM keeps it in a register if it can."""

    def __init__(self, model: Value, slot: Any) -> None:
        self._model, self._slot = model, slot

    def get(self) -> Value:
        return self._model.wrap(self._model.builder.load(self._slot))

    def set(self, value: Any) -> None:
        value = value if isinstance(value, Value) else self._model.like(value)
        self._model.builder.store(value.splat(self._model.lanes).ir, self._slot)

    def add(self, amount: Any) -> None:
        self.set(self.get() + amount)


class Matrix(NamedTuple):
    """Three words of a kernel's table. Strides are in bytes."""

    address: Value
    row_stride: Value
    column_stride: Value

    def at(self, row: Value | int, column: Value | int = 0) -> Value:
        return self.address + self.row_stride * row + self.column_stride * column


class Code:
    """Emits one kernel. `table` is its argument.

    A kernel over matrices finds there its rows and columns, then words of its own, then a `Matrix`
    for each array.

    Attributes:
        is_tuned: Set by a kernel whose loops are written as they should run, so that it needs
            little optimising.
    """

    is_tuned = False

    def __init__(self, builder: Any, table: Any, vector_bytes: int) -> None:
        self.builder, self.vector_bytes = builder, vector_bytes
        self.table = Value(builder, table, INT64)
        self._unread = itertools.count()
        self._loop_ids = itertools.count()

    def read(self, count: int) -> list[Value]:
        """The next words of the table."""
        return [self.load(self.table + WORD * next(self._unread)) for _ in range(count)]

    def read_matrices(self, count: int) -> list[Matrix]:
        return [Matrix(*self.read(3)) for _ in range(count)]

    def constant(self, number: Any, dtype: DType = INT64, lanes: int = 1) -> Value:
        return constant(self.builder, number, dtype, lanes)

    def opaque(self, word: Value) -> Value:
        """The same word, in a register, with the optimiser kept from knowing how it came about."""
        signature = ir.FunctionType(word.ir.type, [word.ir.type])
        return word.wrap(self.builder.asm(signature, "", "=r,0", [word.ir], side_effect=False))

    def cell(self, initial: Any) -> Cell:
        value = initial if isinstance(initial, Value) else self.constant(initial)
        with self.builder.goto_entry_block():
            cell = Cell(value, self.builder.alloca(value.ir.type))
        cell.set(value)
        return cell

    def cells(self, dtype: DType, lanes: int, count: int) -> Callable[[Value], Cell]:
        """A local array of `count` vectors, as a function from a position to its cell."""
        model = self.constant(0, dtype, lanes)
        with self.builder.goto_entry_block():
            first = self.builder.alloca(ir.ArrayType(model.ir.type, count))
        return lambda position: Cell(model, self.builder.gep(first, [_I64(0), position.ir]))

    def reserve(self, size: int) -> Value:
        """The address of `size` bytes on the stack."""
        with self.builder.goto_entry_block():
            space = self.builder.alloca(ir.ArrayType(ir.IntType(8), size))
            space.align = CACHE_LINE
        return self.table.wrap(self.builder.ptrtoint(space, llvm_type(INT64)))

    def first_lanes(self, count: Value, lanes: int) -> Value:
        """A mask of the first `count` lanes, for a `count` that is small, or negative."""
        narrow = count.astype(INT32)
        return self.constant(range(lanes), INT32, lanes) < narrow

    def pointer(self, address: Value, to: Any) -> Any:
        return self.builder.inttoptr(address.ir, to.as_pointer())

    def load(
        self, address: Value, dtype: DType = INT64, lanes: int = 1, mask: Value | None = None
    ) -> Value:
        """Consecutive elements. Lanes outside `mask` are not touched, and read as 0."""
        if dtype == BOOL:
            return self.load(address, UINT8, lanes, mask) != 0
        pointer = self.pointer(address, llvm_type(dtype, lanes))
        if mask is None:
            return Value(self.builder, self.builder.load(pointer, align=1), dtype, lanes)
        zero = self.constant(0, dtype, lanes)
        name = f"llvm.masked.load.{type_suffix(dtype, lanes)}.p0"
        arguments = pointer, _I32(1), mask.ir, zero.ir
        return zero.wrap(call_external(self.builder, name, zero.ir.type, *arguments))

    def store(self, address: Value, value: Any, mask: Value | None = None) -> None:
        value = value if isinstance(value, Value) else self.constant(value)
        if value.dtype == BOOL:
            value = value.astype(UINT8)
        pointer = self.pointer(address, value.ir.type)
        if mask is None:
            self.builder.store(value.ir, pointer, align=1)
        else:
            name = f"llvm.masked.store.{type_suffix(value.dtype, value.lanes)}.p0"
            call_external(self.builder, name, ir.VoidType(), value.ir, pointer, _I32(1), mask.ir)

    def load_strided(
        self, address: Value, stride: Value, dtype: DType, lanes: int, count: Value | None = None
    ) -> Value:
        """Elements `stride` bytes apart. Lanes from `count` on repeat the first."""
        result = self.constant(0, dtype, lanes)
        for lane in range(lanes):
            step = lane if count is None else (count > lane).astype(INT64) * lane
            element = self.load(address + stride * step, dtype)
            result = result.wrap(self.builder.insert_element(result.ir, element.ir, _I32(lane)))
        return result

    def load_scattered(self, addresses: Value, dtype: DType) -> Value:
        """The element at each lane's address."""
        result = self.constant(0, dtype, addresses.lanes)
        for lane in range(addresses.lanes):
            element = self.load(addresses.lane(lane), dtype)
            result = result.wrap(self.builder.insert_element(result.ir, element.ir, _I32(lane)))
        return result

    def store_strided(
        self, address: Value, stride: Value, value: Value, count: Value | None = None
    ) -> None:
        """Stores the first `count` lanes, by default all, `stride` bytes apart."""
        used = self.constant(value.lanes) if count is None else count
        with self.either(used == value.lanes) as (whole, part):
            with whole:
                for i in range(value.lanes):
                    self.store(address + stride * i, value.lane(i))
            with part, self.range(used) as lane:
                self.store(address + stride * lane, value.lane(lane))

    def prefetch(self, address: Value, level: int = 1) -> None:
        """Starts to fetch a line into the cache of that level."""
        arguments = self.pointer(address, ir.IntType(8)), _I32(0), _I32(4 - level), _I32(1)
        call_external(self.builder, "llvm.prefetch.p0", ir.VoidType(), *arguments)

    def call(self, kernel: Value, table: Value) -> None:
        """Runs the kernel at an address."""
        signature = ir.FunctionType(ir.VoidType(), [llvm_type(INT64)])
        self.builder.call(self.pointer(kernel, signature), [table.ir])

    def call_c(self, name: str, signature: str, *arguments: Value | int) -> Value:
        """Calls a function of the C library, whose `signature` reads like "word(int,*)".

        An "int" has 32 bits, a "word" has 64, and "*" is a pointer, which is given as an address.
        """
        result, *parameters = re.findall(r"int|word|\*", signature)
        values = []
        for kind, argument in zip(parameters, arguments, strict=True):
            word = argument if isinstance(argument, Value) else self.constant(argument)
            is_pointer = kind == "*"
            values.append(
                self.pointer(word, ir.IntType(8)) if is_pointer else word.astype(_C_TYPES[kind]).ir
            )
        returned = call_external(self.builder, name, llvm_type(_C_TYPES[result]), *values)
        return self.table.wrap(returned, _C_TYPES[result])

    def subroutine(self, emit: Callable[..., None], count: int) -> Callable[..., None]:
        """A function of `count` words, whose body `emit(code, *words)` writes once.

        It has the registers to itself, and can use no value of its caller's.
        """
        module, signature = self.builder.module, ir.FunctionType(ir.VoidType(), [_I64] * count)
        function = ir.Function(module, signature, module.get_unique_name("subroutine"))
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        inner = Code(ir.IRBuilder(function.append_basic_block()), None, self.vector_bytes)
        inner._loop_ids = self._loop_ids
        emit(inner, *(Value(inner.builder, word, INT64) for word in function.args))
        inner.builder.ret_void()

        def call(*words: Value | int) -> None:
            self.builder.call(function, [w.ir if isinstance(w, Value) else _I64(w) for w in words])

        return call

    def exchange(self, address: Value, word: int) -> Value:
        pointer, new = self.pointer(address, llvm_type(INT64)), self.constant(word)
        return new.wrap(self.builder.atomic_rmw("xchg", pointer, new.ir, "acq_rel"))

    def claim(self, address: Value, word: Value, old: Value | None = None) -> Value:
        """Stores `word` if the address holds `old`, or 0, atomically, and says whether it did."""
        pointer = self.pointer(address, llvm_type(INT64))
        old = word.like(0) if old is None else old
        pair = self.builder.cmpxchg(pointer, old.ir, word.ir, "acq_rel", "acquire")
        return word.wrap(self.builder.extract_value(pair, 1), BOOL)

    def load_acquire(self, address: Value) -> Value:
        pointer = self.pointer(address, llvm_type(INT64))
        return address.wrap(self.builder.load_atomic(pointer, "acquire", WORD))

    def store_release(self, address: Value, word: Value) -> None:
        self.builder.store_atomic(word.ir, self.pointer(address, word.ir.type), "release", WORD)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def either(self, condition: Value) -> Any:
        """`with code.either(c) as (then, otherwise):`, and a `with` block for each."""
        return self.builder.if_else(condition.ir)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, done = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test).set_metadata("llvm.loop", self._as_written())
        self.builder.position_at_end(done)

    @contextlib.contextmanager
    def range(self, *bounds: Any) -> Iterator[Value]:
        """A loop, with the arguments of Python's `range` and a positive step."""
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        counter = self.cell(start)
        with self.repeat_while(lambda: counter.get() < stop):
            yield counter.get()
            counter.add(step)

    def _as_written(self) -> Any:
        """Loop metadata. The loops are vectorised already; LLVM's own attempts only cost time."""
        module = self.builder.module
        hints = [module.add_metadata([f"llvm.loop.{hint}"]) for hint in _HINTS]
        node = module.add_metadata([f"loop {next(self._loop_ids)}", *hints])
        node.operands = (node, *hints)  # A loop's node must begin with itself.
        return node

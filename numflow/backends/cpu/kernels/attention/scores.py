"""What all attention kernels share: finding a tile's rows, and its scores for a block of keys.

A block of scores is stored transposed, with a lane for each query. So the softmax never combines
the lanes of a vector, and a key's elements are read one at a time, whatever its width and strides.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from llvmlite import ir

from numflow.backends.cpu.kernels.attention.arithmetic import Operand, Product, Size, widest
from numflow.backends.cpu.kernels.attention.layout import BLOCK, HEADER, KEYED, STRIDES, Layout
from numflow.backends.cpu.kernels.matmul.blocks import block_copier, joined
from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD, Code
from numflow.backends.llvm_ir.values import UINT32, Value, greater, lesser, llvm_type, select
from numflow.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from numflow.ops.stateful import hashing

_UNROLLED_VECTORS = 8
_FETCHED_BYTES = 512  # Of each row. The processor guesses the rest.
_DIGITS = np.finfo(FLOAT32).nmant  # Of a uniform float32, which `hashing.unit_interval` makes.


class Scores:
    """The base of the classes that emit an attention kernel.

    Attributes:
        s: The table's header.
        few: How many keys the costly loops take at once, so that their steps can overlap.
        strides: For each array, its words in the table.
        origins: For each array, the address of the current problem's part.
        count: How many rows the current tile has. Its other lanes repeat the last row.
        start: The first key of the current block,
        length: and the number of its keys. Masked keys at either end of a block are left out.
    """

    def __init__(self, code: Code, layout: Layout) -> None:
        self.code, self.layout, self.dtype = code, layout, np.dtype(layout.dtype)
        self.rows, self.item = layout.rows, self.dtype.itemsize
        self.lanes, self.line = code.vector_bytes // self.item, layout.rows * self.item
        self.few = max(widest(code.vector_bytes) * self.lanes // self.rows, 1)
        self.s = s = Words(code, code.table, HEADER)
        names, size = layout.arrays, WORD * len(STRIDES)
        first = code.table + WORD * len(HEADER)
        self.strides = {x: Words(code, first + i * size, STRIDES) for i, x in enumerate(names)}
        self._batch = first + len(names) * size
        self.origins, self._following = (
            Words(code, code.reserve(WORD * len(names)), names) for _ in range(2)
        )
        self.widths = dict.fromkeys(("query", "key", "d_query", "d_key"), layout.key_width)
        self.widths |= dict.fromkeys(("value", "result", "d_value", "d_result"), layout.value_width)
        self._scratch, self._offsets = code.load(s.scratch), layout.tile_offsets()
        self.copy = block_copier(code, self.dtype)
        self.scale = s.scale.bits_as(FLOAT64).astype(self.dtype)
        self.tiles = (s.queries * s.group + (self.rows - 1)) // self.rows
        self._packed = code.cell(0)  # How many of the problem's keys have been packed,
        self._fetched = code.cell(0)  # and how many of the next one's positions prefetched.

    def at(self, part: str, line: Size = 0) -> Value:
        """The address of a part of the scratch space, or of a row of a transposed part."""
        return self._scratch + self._offsets[part] + line * self.line

    def get(self, part: str, line: Size = 0, dtype: DType | None = None) -> Value:
        """A number for each row of the tile."""
        return self.code.load(
            self.at(part, line), self.dtype if dtype is None else dtype, self.rows
        )

    def put(self, part: str, line: Size, value: Value) -> None:
        self.code.store(self.at(part, line), value)

    @contextlib.contextmanager
    def each_key(self) -> Iterator[list[Value]]:
        """A loop over the block's keys, `few` at a time. The last turn may go past the end."""
        with self.code.range(0, self.length, self.few) as j:
            yield [j + i for i in range(self.few)]

    def get_few(self, part: str, line: Value) -> Value:
        """`few` rows of a transposed part, as one vector."""
        return self.code.load(self.at(part, line), self.dtype, self.few * self.rows)

    def for_keys(self, x: Value) -> Value:
        """A number for each row, repeated to go with `get_few`."""
        return joined([x] * self.few)

    def full(self, number: float) -> Value:
        return self.code.constant(number, self.dtype, self.rows)

    def packed(self, name: str, key: Size) -> Operand:
        """The rows from `key` on of an array's copy in scratch space."""
        sizes = [self.layout.row_bytes(self.widths[x]) for x in KEYED]
        number = KEYED.index(name)
        first = self.at("end") + self.s.keys * sum(sizes[:number])
        return Operand(first + key * sizes[number], sizes[number], self.item)

    def original(self, name: str, key: Size) -> Operand:
        """The rows from `key` on of an array that has a row for each key."""
        own = self.strides[name]
        return Operand(getattr(self.origins, name) + own.position * key, own.position, own.column)

    def row(self, name: str, row: Size) -> Value:
        """The address of a row of the tile in an array that has a row for each query."""
        position, head = (self.code.load(self.at(x) + row * WORD) for x in ("position", "head"))
        own = self.strides[name]
        origin: Value = getattr(self.origins, name)
        return origin + position * own.position + head * own.head

    @contextlib.contextmanager
    def problems(self) -> Iterator[tuple[Value, Value]]:
        """A loop over the share's problems, which gives the range of its pieces in each."""
        code, s, first = self.code, self.s, self.s.first // self.s.pieces
        self._locate(first)
        with code.range(first, (s.stop - 1) // s.pieces + 1) as problem:
            self.origins.put(**{x: getattr(self._following, x) for x in self.layout.arrays})
            self._locate(problem + 1)
            self._packed.set(0)
            self._fetched.set(0)
            before = problem * s.pieces
            yield greater(s.first - before, 0), lesser(s.stop - before, s.pieces)

    def _locate(self, problem: Value) -> None:
        """Works out a problem's origins. Those after the last problem are only prefetched."""
        code, s, names, origins = self.code, self.s, self.layout.arrays, self._following
        head, rest = problem % s.key_heads, code.cell(problem // s.key_heads)
        for name, own in self.strides.items():
            origins.put(
                **{name: own.first + (head if name in KEYED else head * s.group) * own.head}
            )
        with code.range(s.batch_axes) as axis:
            words = self._batch + axis * (WORD * (1 + len(names)))
            size = code.load(words)
            index = rest.get() % size
            rest.set(rest.get() // size)
            for i, name in enumerate(names, 1):
                origins.put(**{name: getattr(origins, name) + index * code.load(words + i * WORD)})

    def _fetch_row(self, name: str, row: Value) -> None:
        for offset in range(0, min(self.widths[name] * self.item, _FETCHED_BYTES), CACHE_LINE):
            self.code.prefetch(row + offset, level=2)

    def _fetch_next_block(self, name: str, rows: int, row: Value, count: int) -> None:
        """Prefetches the next block's keys or values, in step with a product of so many `rows`."""
        if not self.layout.packs:
            first, stop = (self.start + BLOCK + x * BLOCK // rows for x in (row, row + count))
            with self.code.range(first, lesser(stop, self.seen)) as key:
                self._fetch_row(name, self.original(name, key).address)

    def _fetch_next_problem(self, key: Value, count: int) -> None:
        """Fetches a little more of the next problem, whose rows are too far apart to be guessed."""
        code, s, first = self.code, self.s, self._fetched.get()
        self._fetched.add(s.ahead)
        with code.range(first, lesser(first + s.ahead, greater(s.queries, s.keys))) as position:

            def fetch(names: Iterable[str], head: Size) -> None:
                for name in names:
                    own = self.strides[name]
                    row = getattr(self._following, name) + position * own.position + own.head * head
                    self._fetch_row(name, row)

            wide = [name for name in self.strides if name in self.widths]
            fetch((name for name in wide if name in KEYED), 0)
            with code.range(s.group) as head:
                fetch((name for name in wide if name not in KEYED), head)

    def open_tile(self, tile: Value) -> None:
        """Finds the tile's rows, and the keys that all of them, and that any of them, may see."""
        code, s, first = self.code, self.s, tile * self.rows
        self.count = lesser(s.queries * s.group - first, self.rows)
        position, head = code.cell(first // s.group), code.cell(first % s.group)
        common, seen = code.cell(s.keys), code.cell(0 if "last" in self.strides else s.keys)
        with code.range(self.rows) as row:
            code.store(self.at("position") + row * WORD, position.get())
            code.store(self.at("head") + row * WORD, head.get())
            if "last" in self.strides:
                last = greater(lesser(code.load(self.row("last", row)), s.keys - 1), -1)
                self.put_row("last", row, last.astype(INT32))
                common.set(lesser(common.get(), last + 1))
                seen.set(greater(seen.get(), last + 1))
            head.add((row + 1 < self.count).astype(INT64))
            position.add((head.get() == s.group).astype(INT64))
            head.set(select(head.get() == s.group, 0, head.get()))
        self._common, self.seen = common.get(), seen.get()

    def put_row(self, part: str, row: Value, number: Value) -> None:
        self.code.store(self.at(part) + row * number.dtype.itemsize, number)

    def load_row(self, name: str, row: Value, visit: Callable[[Size, Value], None]) -> None:
        """Calls `visit` with the offset and the value of each vector in a row of an array."""
        code, width, source = self.code, self.widths[name], self.code.cell(self.row(name, row))
        with code.when((step := self.strides[name].column) != self.item, likely=False):
            self.copy(source.get(), 0, step, 1, width, self.at("spare_rows"), 0)
            source.set(self.at("spare_rows"))
        for offset, mask in self.vectors(width):
            visit(offset, code.load(source.get() + offset, self.dtype, self.lanes, mask))

    def vectors(self, width: int) -> Iterator[tuple[Size, Value | None]]:
        """The offset of each vector of a dense row, and its mask if it is not whole."""
        size, (whole, rest) = self.code.vector_bytes, divmod(width, self.lanes)
        if whole <= _UNROLLED_VECTORS:
            yield from ((i * size, None) for i in range(whole))
        else:
            with self.code.range(0, whole * size, size) as offset:
                yield offset, None
        if rest:
            yield whole * size, self.code.constant(np.arange(self.lanes) < rest, BOOL, self.lanes)

    def dense_rows(self, name: str) -> Operand:
        """The copy of the tile's rows of an array, before it is transposed."""
        return Operand(self.at(f"{name}_rows"), self.layout.row_bytes(self.widths[name]))

    def load_rows(self, name: str, factor: Callable[[Value], Value]) -> None:
        """Copies each row of the tile times its `factor`, and then transposes the copy."""
        code, (target, size, _) = self.code, self.dense_rows(name)
        with code.range(self.rows) as row:
            times, first = factor(row), target + row * size
            self.load_row(name, row, lambda offset, x: code.store(first + offset, x * times))
        self.copy(target, self.item, size, self.widths[name], self.rows, self.at(name), self.line)

    def load_queries(self) -> None:
        self.load_rows("query", lambda row: self.scale)
        if "rate" in self.strides:
            with self.code.range(self.rows) as row:
                self.put_row("rate", row, self.code.load(self.row("rate", row), self.dtype))
                for name in "stream", "counter":
                    word = self.code.load(self.row(name, row))
                    self.put_row(f"{name}_low", row, word.astype(UINT32))
                    self.put_row(f"{name}_high", row, (word >> 32).astype(UINT32))

    def store_sums(self, name: str, factor: Callable[[Value], Value]) -> None:
        """Stores the transposed "sums", each row times its `factor`, as the tile of a result."""
        code, width, spare = self.code, self.widths[name], self.at("spare_rows")
        size = self.layout.row_bytes(width)
        self.copy(self.at("sums"), self.item, self.line, self.rows, width, spare, size)
        with code.range(self.count) as row:
            times, target = factor(row), self.row(name, row)
            for offset, mask in self.vectors(width):
                sums = code.load(spare + row * size + offset, self.dtype, self.lanes)
                code.store(target + offset, sums * times, mask)

    def clear_sums(self, width: int) -> None:
        with self.code.range(width) as line:
            self.put("sums", line, self.full(0))

    @contextlib.contextmanager
    def blocks(self, first: Size, stop: Value) -> Iterator[Value]:
        """A loop over the blocks of a range of keys that the tile may see, with their "scores"."""
        code, stop = self.code, lesser(stop, self.seen)
        with code.range(first, stop, BLOCK) as block:
            start, end = block, lesser(block + BLOCK, stop)
            if "mask" in self.strides:
                start, end = self._read_mask(block, end)
            with code.when(start < end):
                self.start, self.length = start, end - start
                self._pack(end)
                self.dots("key", "query", "scores")
                if "bias" in self.strides:
                    self._add_bias()
                self._apply_masks(block)
                if "rate" in self.strides:
                    self._draw()
                yield block

    def keyed(self, name: str) -> Operand:
        """The block's keys or values."""
        return (self.packed if self.layout.packs else self.original)(name, self.start)

    def dots(self, keyed: str, queried: str, part: str) -> None:
        """Fills `part` with the dot products of the block's keys or values and the tile's rows."""
        b, out = Operand(self.at(queried), self.line), Operand(self.at(part), self.line)
        a, depth = self.keyed(keyed), self.widths[keyed]
        next_block = functools.partial(self._fetch_next_block, keyed, BLOCK)
        fetch = self._fetch_next_problem if self.layout.packs else next_block
        product = Product(self.code, self.dtype, a, b, out, depth, lambda x, *_: x, fetch)
        product.emit(self.length, self.rows // self.lanes)

    def add_over_keys(self, keyed: str, part: str, finish: Callable[..., Value]) -> None:
        """Updates "sums" with the block's keys or values, weighted by `part`."""
        address, down, across = self.keyed(keyed)
        b, out = Operand(self.at(part), self.line), Operand(self.at("sums"), self.line)
        a = Operand(address, across, down)
        fetch = functools.partial(self._fetch_next_block, keyed, self.widths[keyed])
        product = Product(self.code, self.dtype, a, b, out, self.length, finish, fetch)
        product.emit(self.widths[keyed], self.rows // self.lanes)

    def _pack(self, end: Value) -> None:
        """Packs the keys and values up to `end`. Those that no query sees are never read."""
        if not self.layout.packs:
            return
        done = self._packed.get()
        with self.code.when(done < end):
            for name in "key", "value":
                target, size, _ = self.packed(name, done)
                self.copy(*self.original(name, done), end - done, self.widths[name], target, size)
            self._packed.set(end)

    def _is_same_for_all_rows(self, name: str) -> Value:
        return (self.strides[name].position | self.strides[name].head) == 0

    def _read_mask(self, block: Value, end: Value) -> tuple[Value, Value]:
        """Gives each key a word of "allowed", with a bit for each row. Returns the keys to use."""
        code, step, words = self.code, self.strides["mask"].column, self.at("allowed")
        count, is_same = end - block, self._is_same_for_all_rows("mask")
        with code.range(0, BLOCK * WORD, code.vector_bytes) as offset:
            code.store(words + offset, code.constant(0, INT64, code.vector_bytes // WORD))
        with code.range(select(is_same, 1, self.count)) as row:
            source = self.row("mask", row) + block * step
            bits = select(row == select(is_same, 0, self.count - 1), row.like(-1), 1) << row
            # The last row's bit is repeated in all higher bits.

            def mark(key: Value, lanes: int) -> None:
                old = code.load(words + key * WORD, INT64, lanes)
                is_allowed = code.load(source + key * step, BOOL, lanes)
                code.store(words + key * WORD, select(is_allowed, old | bits, old))

            lanes = code.vector_bytes // WORD
            whole = select(step == 1, count & -lanes, 0)
            with code.range(0, whole, lanes) as key:
                mark(key, lanes)
            with code.range(whole, count) as key:
                mark(key, 1)
        first, stop = code.cell(count), code.cell(0)
        with code.range(count) as key:
            is_used = code.load(words + key * WORD) != 0
            first.set(select(is_used, lesser(first.get(), key), first.get()))
            stop.set(select(is_used, key + 1, stop.get()))
        return block + first.get(), block + stop.get()

    def _add_bias(self) -> None:
        code, step = self.code, self.strides["bias"].column
        with code.either(self._is_same_for_all_rows("bias")) as (same, different):
            with same, code.range(self.length) as j:
                bias = code.load(self.row("bias", 0) + (self.start + j) * step, self.dtype)
                self.put("scores", j, self.get("scores", j) + bias)
            with different:
                spare, size = self.at("spare_rows"), BLOCK * self.item
                with code.range(self.rows) as row:
                    source = self.row("bias", row) + self.start * step
                    self.copy(source, 0, step, 1, self.length, spare + row * size, 0)
                self.copy(
                    spare, self.item, size, self.length, self.rows, self.at("pulls"), self.line
                )
                with code.range(self.length) as j:
                    self.put("scores", j, self.get("scores", j) + self.get("pulls", j))

    def _apply_masks(self, block: Value) -> None:
        code, builder = self.code, self.code.builder

        def keep(j: Value, is_allowed: Value) -> None:
            self.put("scores", j, select(is_allowed, self.get("scores", j), -math.inf))

        if "mask" in self.strides:
            with code.range(self.length) as j:
                word = code.load(self.at("allowed") + (self.start - block + j) * WORD)
                with code.when(word != -1):
                    bits = builder.trunc(word.ir, ir.IntType(self.rows))
                    flags = builder.bitcast(bits, llvm_type(BOOL, self.rows))
                    keep(j, Value(builder, flags, BOOL, self.rows))
        if "last" in self.strides:
            last = self.get("last", dtype=INT32)
            with code.range(greater(self._common - self.start, 0), self.length) as j:
                keep(j, last >= (self.start + j).astype(INT32))

    def _draw(self) -> None:
        """Fills "factors" with what dropout multiplies each of the block's weights by."""
        code, rate = self.code, self.for_keys(self.get("rate"))
        factor, least = 1 / (1 - rate), rate.astype(FLOAT32) * 2.0**_DIGITS
        k0, k1, low, high = (
            self.for_keys(self.get(f"{name}_{half}", dtype=UINT32))
            for name in ("stream", "counter")
            for half in ("low", "high")
        )
        with code.either((self.get("rate") != 0).any()) as (drops, keeps):
            with drops, self.each_key() as keys:
                numbers = [(self.start + j).astype(UINT32).splat(self.rows) for j in keys]
                moved = joined(numbers) + low
                bits, _ = hashing.threefry_rounds(
                    k0, k1, moved, select(moved < low, high + 1, high)
                )
                digits = (bits & (2**_DIGITS - 1)).bits_as(INT32).astype(FLOAT32)
                self.put("factors", keys[0], select(digits >= least, factor, 0))
            with keeps, self.each_key() as keys:
                self.put("factors", keys[0], factor)

    def dropped(self, j: Value, x: Value) -> Value:
        """`x` times dropout's factors for a few keys from `j` on."""
        return x * self.get_few("factors", j) if "rate" in self.strides else x

"""Kernels that the CPU offers in place of a composite op's expansion. `top_k.py` is an example.

Such a kernel gets the op's inputs and then all of its results, as dense arrays. It must give the
same bits as the expansion, which other back ends and exporters still use.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.cpu.llvm.loader import Kernel
from numflow.backends.llvm_ir.values import Value
from numflow.compiler import plan
from numflow.graph.core import Tensor
from numflow.graph.op import Kind, Op


class Offer(NamedTuple):
    """A kernel that computes all results of one node.

    Attributes:
        batch_axes: How many leading axes are the same in all arrays, and index independent
            problems. Threads share the problems; the kernel gets them from `each_problem`.
        cycles: A guess at the processor cycles for each element of the arrays.
    """

    kernel: Kernel
    batch_axes: int = 0
    cycles: float = 1.0


Candidate = Tensor | plan.Value  # A node while the plan is made, or its value in the plan.
Chooser = Callable[[Candidate], Offer | None]

_choosers: dict[Op, Chooser] = {}


def offer(op: Op) -> Callable[[Chooser], Chooser]:
    """Decorates a function that takes a node of `op`, and returns an `Offer`, or `None` to expand.

    The function may look at the dtypes and static shapes of the node's inputs, and at attributes.
    It is asked more than once about a node, and must answer the same each time.
    """
    if op.kind is not Kind.COMPOSITE:
        raise ValueError(f"Only a composite op can be offered a kernel, and {op.name} is not one.")

    def register(choose: Chooser) -> Chooser:
        if _choosers.setdefault(op, choose) is not choose:
            raise ValueError(f"The CPU already offers a kernel for {op.name}.")
        return choose

    return register


def offer_for(node: Candidate) -> Offer | None:
    return _choosers[node.op](node) if node.op in _choosers else None


class Block(NamedTuple):
    """The dense part of an array that belongs to one problem."""

    address: Value
    shape: list[Value]


@contextlib.contextmanager
def each_problem(code: Code, *ranks: int) -> Iterator[list[Block]]:
    """Emits the loop over a thread's problems, and yields a block for each input and result.

    `ranks` are the arrays' ranks without the batch axes. The kernel's table holds the number of
    problems, a 1, the sizes of each block, and a `Matrix` for each array.
    """
    problems, _ = code.read(2)
    shapes = [code.read(rank) for rank in ranks]
    arrays = code.read_matrices(len(ranks))
    with code.range(problems) as i:
        yield [Block(array.at(i), shape) for array, shape in zip(arrays, shapes, strict=True)]

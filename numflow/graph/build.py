"""Applies ops: checks the inputs, infers the result's type, and adds the node to the graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numflow._memory import ErrorContext
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.core import Graph, Node, Operation, Tensor, contents, operands, type_of
from numflow.graph.dtypes import DType
from numflow.graph.op import RESULT, Op
from numflow.graph.origin import caller
from numflow.graph.shapes import MAX_RANK, Mismatch, Shape
from numflow.graph.walk import ancestors, graph_of, predecessors

_SHAPE = operator.attrgetter("shape")


def error_context(what: str, name: str | None = None) -> ErrorContext:
    """Returns a function that completes a complaint about the op `what` with the user's line."""

    def message(complaint: str) -> str:
        where = name or context.SCOPE.get().rstrip("/")
        return f"{what}{f' {where!r}' if where else ''} {complaint}.\n  built at {caller()}"

    return message


def refusal(types: Sequence[str], reason: object) -> str:
    """The complaint for inputs that an op does not accept."""
    if not types:
        return f"cannot be made: {reason}"
    shown = " and ".join(types) if len(types) <= 4 else f"{len(types)} tensors"
    return f"cannot take {shown}: {reason}"


class checking:
    """A context manager that reports a `Mismatch` as the failure to build `what` from `inputs`.

    Most ops enter it, and a class is faster than `contextlib.contextmanager`.
    """

    __slots__ = ("_inputs", "_name", "_what")

    def __init__(self, what: str, name: str | None, *inputs: Tensor) -> None:
        self._what, self._name, self._inputs = what, name, inputs

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, reason: BaseException | None, traceback: object) -> None:
        if isinstance(reason, Mismatch):
            raise _refused(self._what, self._name, self._inputs, reason) from None


def _refused(
    what: str, name: str | None, inputs: Sequence[Tensor], reason: Mismatch
) -> InvalidArgumentError:
    complaint = refusal([type_of(tensor) for tensor in inputs], reason)
    return InvalidArgumentError(error_context(what, name)(complaint))


def apply(
    op: Op,
    inputs: Sequence[Tensor],
    result_dtype: DType,
    name: str | None = None,
    *,
    graph: Graph | None = None,
    controls: Sequence[Node] = (),
    **attrs: Any,
) -> Tensor:
    """Builds the tensor `op(*inputs, **attrs)`, checking only the shapes.

    The caller vouches for the dtypes and attributes; `call` checks more. `graph` is needed only
    when there are no inputs.
    """
    if inputs or graph is None:
        graph = graph_of([*inputs, *controls] if controls else inputs)
    tensor = Tensor(op, tuple(inputs), attrs, result_dtype, (), tuple(controls))
    try:
        tensor.shape = infer(tensor, map(_SHAPE, inputs))
    except Mismatch as reason:
        raise _refused(op.name, name, operands(tensor), reason) from None
    return contents(graph).add_result(tensor, name)


def call(op: Op, *inputs: Tensor, name: str | None = None, **attrs: Any) -> Tensor:
    """Like `apply`, but takes the result's dtype from the op's rule, and runs the op's checks."""
    dtypes, number = [x.dtype for x in inputs], attrs.get(RESULT, 0)
    with checking(op.name, name, *inputs):
        dtype = op.dtype_rule.result(dtypes, number)
        check(op, inputs, dtype, attrs)
    return apply(op, inputs, dtype, name, **attrs)


def call_all(op: Op, *inputs: Tensor, name: str | None = None, **attrs: Any) -> tuple[Tensor, ...]:
    """`call` for an op with several results, which are named `<name>/0`, `<name>/1` and so on."""
    return tuple(
        call(op, *inputs, name=name and f"{name}/{number}", **attrs, result=number)
        for number in range(op.results)
    )


def sibling(y: Tensor, number: int) -> Tensor:
    """Result `number` of the op application that `y` is a result of. A plan computes both once."""
    dtype = y.op.dtype_rule.result([x.dtype for x in y.inputs], number)
    return apply(y.op, y.inputs, dtype, **{**y.attrs, RESULT: number})


def check(op: Op, inputs: Sequence[Tensor], dtype: DType, attrs: Mapping[str, Any]) -> None:
    """Raises `Mismatch` unless a node meets its op's dtype rule and its op's own check."""
    op.dtype_rule.check([x.dtype for x in inputs], dtype, attrs.get(RESULT, 0))
    if op.check:
        op.check(*inputs, **{key: value for key, value in attrs.items() if key != RESULT})


def infer(tensor: Tensor, input_shapes: Iterable[Shape]) -> Shape:
    """The shape that `tensor` has when its inputs have `input_shapes`."""
    shape: Shape = tensor.op.shape(*input_shapes, **tensor.attrs)
    if len(shape) > MAX_RANK:
        raise Mismatch(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
    return shape


def substitute(
    roots: Sequence[Tensor], changes: Mapping[Tensor, Tensor], is_inside: Callable[[Node], bool]
) -> list[Tensor]:
    """Rebuilds `roots` with each key of `changes` replaced by its value.

    Only the nodes for which `is_inside` holds are copied; the others are shared.
    """
    new: dict[Node, Any] = {old: changes[old] for old in changes}

    def edges(node: Node) -> tuple[Node, ...]:
        return predecessors(node) if is_inside(node) and node not in changes else ()

    for node in ancestors(roots, edges):
        if any(x in new for x in edges(node)):
            new[node] = copy_with(node, new)
    return [new.get(root, root) for root in roots]


def copy_with(node: Node, changes: Mapping[Any, Any]) -> Node:
    """A copy of `node`, with each input or control that is a key of `changes` replaced."""
    inputs, controls = (tuple(changes.get(x, x) for x in xs) for xs in (node.inputs, node.controls))
    with context.setting(context.SOURCE, node):
        if isinstance(node, Tensor):
            copy: Node = apply(node.op, inputs, node.dtype, controls=controls, **node.attrs)
        else:
            copy = contents(node.graph).add(Operation(node.op, inputs, node.attrs, controls))
    copy.is_copy = copy.source is node
    return copy

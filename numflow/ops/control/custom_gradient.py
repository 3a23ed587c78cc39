"""`nf.custom_gradient`: a function of tensors with a gradient rule that the user writes.

The user's rule is built once, on a stand-in for the incoming gradient, and copied for each use. So
the graph holds nodes and no Python function.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph.build import apply, error_context, substitute
from numflow.graph.core import Node, Tensor, contents, operands, scans_of, type_of
from numflow.graph.op import Kind, Op
from numflow.graph.walk import ancestors, explain, graph_of, label
from numflow.ops import onnx, sources, stored
from numflow.ops.stateful import state


def _grad(dy: Tensor, node: Tensor, i: int) -> Tensor | None:
    (y, *xs, rule), count = node.inputs, node.attrs["arguments"]
    if rule.op.grad:  # The rule of a batched composite, which builds its gradients on demand.
        return rule.op.grad(dy, node, i)  # type: ignore[no-any-return]
    stand_in, *dxs = rule.inputs
    if i > count:
        complaint = (
            f"uses {label(xs[i - 1])}, and has no gradient for it; make it a positional argument"
        )
        raise InvalidArgumentError(explain(node, complaint))
    if i - 1 not in rule.attrs["given"]:
        return None
    # Where the rule uses the result, a second derivative must go through the rule again.
    changes = {stand_in: dy} | ({} if any(y is x for x in xs) else {y: node})
    dx = dxs[rule.attrs["given"].index(i - 1)]
    return substitute([dx], changes, lambda x: x.index > min(y.index, stand_in.index))[0]


# The stand-in for the incoming gradient, in the shape of its input.
INCOMING = Op("incoming_gradient", Kind.SOURCE, lambda y: y, reads=0)
# Inputs: the stand-in, then the gradients for the arguments whose numbers are `given`.
RULE = Op(
    "gradient_rule", Kind.SOURCE, lambda *_, given: (), reads=0, scans=lambda y: scans_of(y.inputs)
)
# Inputs: the result, the arguments, the other tensors that the result comes from, and the rule.
CUSTOM_GRADIENT = Op(
    "custom_gradient",
    Kind.COMPOSITE,
    lambda y, *_, arguments: y,
    grad=_grad,
    dtypes="T any* any -> T",
    attributes={"arguments": stored.integer()},
    onnx=onnx.first_operand,
    elementwise=True,
    reads=-1,
    expand=lambda y, *_, arguments: y,
    scans=lambda y: scans_of(y.inputs),
)


def checked_gradients(given: Any, xs: Sequence[Tensor], y: Tensor) -> list[Tensor | None]:
    """Checks what a user's rule returned, and returns a gradient or `None` for each of `xs`.

    A gradient has the shape of its input, or that of `y` if the input broadcasts to it.
    """
    dxs = list(given) if isinstance(given, tuple | list) else [given]
    if len(dxs) != len(xs):
        raise InvalidArgumentError(
            explain(y, f"has {len(xs)} inputs, but its gradient function returns {len(dxs)}")
        )
    for i, (x, dx) in enumerate(zip(xs, dxs, strict=True)):
        if dx is None:
            continue
        pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
        broadcasts = x.ndim <= y.ndim and all(own in (1, size) for own, size in pairs)
        if not isinstance(dx, Tensor) or dx.shape not in [x.shape, *[y.shape] * broadcasts]:
            shown = type_of(dx) if isinstance(dx, Tensor) else repr(dx)
            complaint = f"has {type_of(x)} as input {i}, but the gradient for it is {shown}"
            raise InvalidArgumentError(explain(y, complaint))
        dxs[i] = dx.astype(x.dtype) if x.dtype.kind == "f" else None
    return dxs


def custom_gradient(
    function: Callable[..., tuple[Tensor, Callable[[Tensor], Any]]],
) -> Callable[..., Tensor]:
    """Decorates a function of tensors that returns `(y, gradient)`, so that it returns `y`.

    `gradient(dy)` gives a tensor or `None` for each positional argument, and is used in place of
    the gradient of the ops that made `y`. Keyword arguments are passed on as they are.
    """

    @functools.wraps(function)
    def decorated(*arguments: Any, **options: Any) -> Tensor:
        in_context = error_context("custom_gradient", getattr(function, "__name__", None))
        with graph_of([*arguments, *options.values()]) as graph:
            xs = [sources.as_tensor(x) for x in arguments]
            start = contents(graph).reserve_index()
            match function(*xs, **options):
                case (Tensor() as y, gradient) if callable(gradient):
                    stand_in = apply(INCOMING, [y], y.dtype)
                case other:
                    complaint = f"must return (a tensor, its gradient function), not {other!r}"
                    raise InvalidArgumentError(in_context(complaint))
            dxs = checked_gradients(gradient(stand_in), xs, y)
            given = {i: dx for i, dx in enumerate(dxs) if dx is not None}
            rule = apply(RULE, [stand_in, *given.values()], y.dtype, given=tuple(given))
            inputs = [y, *xs, *_closed_over(y, set(xs), start), rule]
            return apply(CUSTOM_GRADIENT, inputs, y.dtype, arguments=len(xs))

    return decorated


def _closed_over(y: Tensor, arguments: set[Node], start: int) -> list[Tensor]:
    """The variables and older tensors that `y` has a gradient for, other than by an argument."""

    def is_outer(x: Node) -> bool:
        return x.index < start or x.op is state.VARIABLE

    def edges(x: Node) -> list[Tensor]:
        is_open = not is_outer(x) and (x.op.grad or x.op.kind is Kind.LOOP)
        return [z for z in operands(x) if z.dtype.kind == "f"] if is_open else []

    found = (x for x in ancestors([y], edges) if is_outer(x) and x not in arguments)
    return [x for x in found if isinstance(x, Tensor)]

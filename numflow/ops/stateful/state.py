"""The ops that read and write variables, the ops that order and check a run, and draw counters."""

from __future__ import annotations

from typing import Any

from numflow import _nest
from numflow._arguments import optional_name
from numflow.declarations.hook_variables import HookVariables
from numflow.declarations.training import Trained
from numflow.errors import InvalidArgumentError
from numflow.graph import context, dtypes, shapes
from numflow.graph.build import apply, checking, error_context
from numflow.graph.core import (
    Graph,
    Node,
    Operation,
    Slot,
    Tensor,
    Variable,
    contents,
    operands,
    type_of,
)
from numflow.graph.dtypes import BOOL, INT64
from numflow.graph.op import Effect, Kind, Op
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import ancestors, graph_of, predecessors
from numflow.ops import onnx, sources, stored
from numflow.ops.math import elementwise, narrowing, reductions
from numflow.ops.onnx import OnnxBuilder
from numflow.ops.shape import views
from numflow.ops.stored import StoredNode


def _load_draw(node: StoredNode) -> Tensor:
    """Loads a draw, and turns the constant that a saved model stores back into a counter."""
    return node.build(inputs=[Slot(sources.stored_scalar(node.inputs[0]), trainable=False)])


def _after_onnx(b: OnnxBuilder, y: Tensor, _: str) -> Tensor:
    """Emits the value so that it depends on each check, since ONNX has no control inputs."""
    x = y.inputs[0]
    for node in ancestors(y.controls, lambda node: node.controls):
        if node.op is CHECK:
            x = elementwise.where(elementwise.require(reductions.all(node.inputs[0]), ""), x, x)
    return x


VARIABLE = Op(
    "variable",
    Kind.SOURCE,
    lambda: (),
    dtypes="-> any",
    attributes={"array": stored.text},
    load=sources.load_array,
)
# Inputs: the variable, the value, and optionally a boolean scalar without which nothing is written.
ASSIGN = Op(
    "assign",
    Kind.EFFECT,
    lambda variable, *rest: variable,
    grad=lambda dy, y, i: dy if i == 1 else None,
    effect=Effect.WRITE,
)
# With `is_tick`, the op adds 1, and a run carries out only one such op for each variable.
ASSIGN_ADD = Op(
    "assign_add",
    Kind.EFFECT,
    lambda variable, *rest, is_tick=False: variable,
    grad=lambda dy, y, i: dy,
    effect=Effect.WRITE,
)
# Inputs: the variable, rows, their indices as for `indexing.put`, and optionally a predicate.
ASSIGN_ROWS = Op("assign_rows", Kind.EFFECT, lambda variable, *rest: (), effect=Effect.WRITE)
# The number of the draw that this run sees. The compiler decides whether the counter advances.
DRAW = Op(
    "draw",
    Kind.EFFECT,
    lambda counter, path: (),
    dtypes="int64 -> int64",
    attributes={"path": stored.text},
    load=_load_draw,
    onnx=onnx.unsupported_random,
    effect=Effect.DRAW,
)
# Whether the run draws the last batch of one of `datasets`, which are (path, number of batches).
# Its inputs say the same of streams. They count only if the run draws from those streams anyway,
# so that the op does not pull a dataset whose batch is fed into the run.
IS_LAST = Op(
    "is_last", Kind.EFFECT, lambda *streams, datasets: (), effect=Effect.READ_POSITION, reads=0
)
# The gradient waits for the same ops, so a check on a loss also guards the runs that train on it.
AFTER = Op(
    "after",
    Kind.COMPOSITE,
    lambda x: x,
    lambda x: x,
    lambda dy, y, i: after(y.controls, dy),
    dtypes="T -> T",
    onnx=_after_onnx,
    effect=Effect.ORDER,
    elementwise=True,
    expand=lambda x: x,
)
GROUP = Op("group", Kind.EFFECT, lambda: (), dtypes="-> nothing", effect=Effect.ORDER)
CHECK: Op = Op(
    "check",
    Kind.EFFECT,
    lambda condition, message: (),
    dtypes="bool -> nothing",
    attributes={"message": stored.text},
    effect=Effect.CHECK,
)


def checked_initial(initial: Any, name: str | None) -> tuple[Graph, Any]:
    """Checks a new variable's initial value. Returns its graph, and the tensor or an array copy."""
    graph, in_context = graph_of([initial]), error_context("variable", optional_name(name))
    if not isinstance(initial, Tensor):
        initial = sources.snapshot(dtypes.to_array(initial, in_context), in_context)
    elif None in initial.shape:
        raise InvalidArgumentError(in_context(f"needs a known shape, not {type_of(initial)}"))
    elif fed := [x for x in ancestors([initial], operands) if x.op is sources.PLACEHOLDER]:
        raise InvalidArgumentError(in_context(f"cannot start from the placeholder {fed[0].name!r}"))
    return graph, initial


class Totals(Variable):
    """A metric's running totals. Writing them is not training, unless training reads them."""

    __slots__ = ("_writes",)

    def __init__(self, initial: Any, name: str) -> None:
        super().__init__(initial, name, trainable=False)
        self._writes: list[Node] = []


def only_measures(variable: Node) -> bool:
    """Whether `variable` is a metric's or a hook's, and training does not read it."""
    is_measure = _measuring_writes(variable) is not None
    return is_measure and variable not in Trained.of(variable.graph).nodes


def _measuring_writes(node: Node) -> list[Node] | None:
    """The ops that write `node`, if it is a metric's totals or a hook's variable."""
    if isinstance(node, Totals):
        return node._writes
    if isinstance(node, Variable) and node in (owned := HookVariables.of(node.graph)):
        return owned.writes[node]
    return None


def _note_write(variable: Variable, node: Node) -> None:
    if (earlier := _measuring_writes(variable)) is not None:
        earlier.append(node)
    if not only_measures(variable):
        note_training(variable.graph, node)


def write(
    op: Op, variable: Variable, value: Any, name: str | None = None, when: Tensor | None = None
) -> Tensor:
    """Applies `ASSIGN` or `ASSIGN_ADD` to `variable`. Runs in which `when` is false skip it."""
    graph = graph_of([variable, value, when])
    if not isinstance(value, Node):
        in_context = error_context(f"{op.name} to", variable.name)
        array = dtypes.convert(value, variable.dtype, in_context)
        value = sources.hold(sources.snapshot(array, in_context), graph)
    value = sources.as_tensor(value)
    with checking(f"{op.name} to", variable.name, value):
        if not dtypes.casts_within_kind(value.dtype, variable.dtype):
            raise Mismatch(f"the variable is {type_of(variable)}; cast first")
        if value.ndim and not (value.ndim == variable.ndim and _agrees(value, variable)):
            raise Mismatch(f"the variable is {type_of(variable)}")
    value = narrowing.narrowed(value, variable.dtype, f"{variable.name}/{op.name}")
    value = views.broadcast_to(value, variable.shape)
    inputs = [variable, value, *([] if when is None else [views.reshape(when.astype(BOOL), ())])]
    node = apply(op, inputs, variable.dtype, name)
    _note_write(variable, node)
    return node


def write_rows(
    variable: Variable, indices: Tensor, rows: Tensor, when: Tensor | None = None
) -> Operation:
    """An operation that stores `rows` at `indices`, in place, and touches no other row."""
    inputs = (variable, rows, indices, *([] if when is None else [when]))
    node = contents(graph_of(inputs)).add(Operation(ASSIGN_ROWS, inputs, {}))
    _note_write(variable, node)
    return node


def assign_rows(variable: Variable, indices: Any, rows: Any) -> Operation:
    """`write_rows` with checks of the arguments, and of the indices at run time."""
    graph = graph_of([variable, indices, rows])
    if not isinstance(rows, Node):
        rows = dtypes.convert(rows, variable.dtype, error_context("assign_rows to", variable.name))
    indices, rows = sources.as_tensor(indices, graph), sources.as_tensor(rows, graph)
    with checking("assign_rows to", variable.name, indices, rows):
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise Mismatch("the indices must be a vector of integers")
        has_rows = variable.ndim > 0 and rows.ndim > 0
        if not has_rows or (rows.dtype, rows.shape[1:]) != (variable.dtype, variable.shape[1:]):
            raise Mismatch(f"the variable is {type_of(variable)}")
        shapes.same(indices.shape[0], rows.shape[0])
    indices = indices.astype(INT64)
    ok = elementwise.require(indices < variable.shape[0], "has no row {value}", indices)
    return write_rows(variable, elementwise.where(ok, indices, -1), rows)


def _agrees(value: Tensor, variable: Variable) -> bool:
    return shapes.fits([size or 0 for size in variable.shape], value.shape)


def note_training(graph: Graph, node: Node) -> None:
    """Records what the write `node` depends on. Those draws then advance only in training runs."""
    trained = Trained.of(graph)
    known = trained.nodes

    def edges(n: Node) -> list[Node]:
        earlier = _measuring_writes(n) or predecessors(n)
        return [x for x in earlier if x not in known]

    found = ancestors([node], edges)
    known.update(found)
    trained.draws += (n for n in found if n.op is DRAW)
    if any(n.op is DRAW or _measuring_writes(n) is not None for n in found):
        trained.mark_changed()


def measured_draws(graph: Graph) -> set[Node]:
    """The draws that the updates of metrics depend on."""
    writes = [write for v in contents(graph).state if isinstance(v, Totals) for write in v._writes]
    return {node for node in ancestors(writes) if node.op is DRAW}


def tick(counter: Variable, when: Tensor | None = None) -> Tensor:
    """An op that adds 1 to an int64 `counter`, once in a run however many such ops it has."""
    inputs = [counter, sources.scalar(1, INT64, counter.graph), *([] if when is None else [when])]
    return apply(ASSIGN_ADD, inputs, INT64, is_tick=True)


def draw(graph: Graph, path: str) -> Tensor:
    """The number of the current draw, from 0, of the counter for `path`, which it may create."""
    name = f"numflow/counters/{path}"
    with graph, context.setting(context.SCOPE, ""):
        counter = contents(graph).nodes.get(name)
        if not isinstance(counter, Slot):
            counter = Slot(0, name, trainable=False)
    return apply(DRAW, [counter], INT64, path=path)


def nodes_in(what: str, ops: Any) -> list[Node]:
    """The nodes in the nested `ops`. Anything else is an error that names the function `what`."""
    nodes = _nest.leaves(ops)
    for node in nodes:
        if not isinstance(node, Node):
            raise InvalidArgumentError(
                error_context(what)(f"takes tensors and operations, not {node!r}")
            )
    return nodes


def group(*ops: Any, name: str | None = None) -> Operation:
    """An operation that runs all of `ops`, which may be nested in lists."""
    nodes = nodes_in("group", ops)
    return contents(graph_of(nodes)).add(Operation(GROUP, (), {}, tuple(nodes)), name)


def after(ops: Any, value: Any, *, name: str | None = None) -> Tensor:
    """`value`, in a run that also runs `ops`. It does not see what they write."""
    nodes = nodes_in("after", ops)
    value = sources.as_tensor(value, graph_of([*nodes, value]))
    return apply(AFTER, [value], value.dtype, name, controls=nodes)


def check(condition: Any, message: str, *, name: str | None = None) -> Operation:
    """An operation that fails its run with `message` unless all of `condition` is true."""
    ok = elementwise.cast(condition, BOOL)
    return contents(ok.graph).add(Operation(CHECK, (ok,), {"message": str(message)}), name)

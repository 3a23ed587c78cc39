"""Encodes the part of a graph between some inputs and outputs as the arrays of a model's file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow import _nest
from numflow._memory import Array
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.scans import refuse_insiders
from numflow.compiler.request import Request
from numflow.declarations.readers import Readers
from numflow.declarations.training import TrainingCalls
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Node, Tensor
from numflow.graph.names import Names
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors, explain, written_by_user
from numflow.ops import sources
from numflow.ops.control.custom import CustomOp, name_of, owner_of
from numflow.ops.nn.channel_statistics import CHANNEL_STATISTICS
from numflow.ops.shape import views
from numflow.ops.stateful import state
from numflow.proto.graph_pb2 import GraphDef
from numflow.runtime.checkpoints import divergence
from numflow.runtime.checkpoints.file_format import MODEL
from numflow.runtime.engine import Engine
from numflow.runtime.session import Session, engine_of
from numflow.saved import folding
from numflow.saved.reading import CUSTOM, GRAPH, PREPROCESSING, VERSION, Decoded, decode
from numflow.tracing.graphs import Naming, describe, printable


def _needed(graph: Graph, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Pruned:
    """The nodes that `outputs` need. Raises if a saved model cannot hold one of them."""
    request = Request(graph, tuple(outputs), feeds=tuple(inputs), dry=True)
    refuse_insiders(request)
    pruned = Pruned(request)
    readers = Readers.of(graph)
    batches = {x for read in readers.by_dataset.values() for x in _nest.leaves(read.batch)}
    draws = readers.draws
    for node in reversed(pruned.nodes):  # The node nearest the outputs makes the clearest error.
        if node in pruned.fed:
            continue
        if node.op is sources.PLACEHOLDER:
            complaint = "is needed by the outputs; name it in inputs"
        elif node in batches or node in draws:
            complaint = "is a dataset's batch, which the outputs need; name it in inputs"
        elif node.op.effect is Effect.WRITE:
            complaint = f"writes to {node.inputs[0].name!r}, and a saved model changes no variable"
        elif node.op.kind is Kind.HOST:
            complaint = "needs its session; name its result in inputs"
        elif node.op.dtypes is None and not owner_of(node.op):
            complaint = f"needs the op {node.op.name!r}, which a saved model cannot hold"
        else:
            continue
        raise InvalidArgumentError(f"Cannot save the model: {explain(node, complaint)}")
    return pruned


def _refuse_training(engine: Engine, pruned: Pruned) -> None:
    """Raises if a layer in training mode makes the outputs random, or mixes a batch's rows."""
    fixed, running = folding.fixed_nodes(pruned), set(pruned.running)
    for node in pruned.running:
        # A vmap, or a call with other weights, copies the layer's own nodes.
        own = own if (own := written_by_user(node)).op in (node.op, CHANNEL_STATISTICS) else node
        is_batch_norm = own.op is CHANNEL_STATISTICS and not own.attrs["groups"]
        is_over_rows = own.op.kind is Kind.REDUCE and 0 in own.attrs["axes"]
        if node.op.effect is Effect.DRAW:
            effect = "draws random numbers, as dropout does"
        elif (is_batch_norm or is_over_rows) and node not in fixed:
            effect = "makes the result for a row depend on the rest of its batch"
        else:
            continue
        for indices, path, training in TrainingCalls.of(engine.graph).calls:
            if own.index not in indices:
                continue
            if isinstance(training, Tensor) and (  # An input leaves the choice to each call.
                training not in running & fixed
                or not engine.run(Request(engine.graph, (training,), dry=True), ())[0].any()
            ):
                continue
            raise InvalidArgumentError(
                f"Cannot save the model: the layer {path!r} was called with training=True, and "
                f"{effect}. Call the model again with training=False and save that result, or "
                f"pass allow_training=True if this is meant.\n  built at {node.origin}"
            )


def _as_json(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else item

    return json.dumps(_nest.map_leaves(plain, value), allow_nan=False).encode()


def _values(session: Session, variables: list[Tensor], plan: folding.Folding) -> dict[Node, Array]:
    """The values of the variables and the folded tensors. The caller holds the session's lock."""
    # After a stop, `get` makes a monitored session go back to its best weights.
    engine, values = engine_of(session), session.get({x.name: x for x in variables})
    divergence.require_finite(engine, variables, "save the model", values)
    request = Request(engine.graph, tuple(plan.folded), tuple(plan.settled), dry=True)
    results = engine.run(request, ()) if plan.folded or plan.settled else []
    return dict(zip([*variables, *plan.folded], [*values.values(), *results], strict=True))


def encode(
    session: Session,
    inputs: dict[str, Tensor],
    outputs: dict[str, Tensor],
    preprocessing: Any,
    allow_training: bool = False,
) -> tuple[dict[str, Array], dict[str, Any], dict[str, CustomOp]]:
    """Returns the file's arrays and notes, and the custom ops that the file names."""
    try:
        arrays = {PREPROCESSING: np.frombuffer(_as_json(preprocessing), np.uint8)}
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"preprocessing must be a JSON value: {error}") from None
    pruned = _needed(session.graph, inputs.values(), outputs.values())
    plan = folding.fold(pruned)
    # Variables that only folded tensors read are stored too, for `session.restore`.
    variables = [
        x
        for x in pruned.nodes
        if isinstance(x, Tensor) and x.op is state.VARIABLE and x not in pruned.fed
    ]
    with (engine := engine_of(session)).lock:
        engine.catch_up(variables)
        if not allow_training:
            _refuse_training(engine, pruned)
        values = _values(session, variables, plan)
    settled = set(plan.settled)

    def controls(node: Node) -> list[Node]:
        return [x for x in node.controls if x not in settled]

    # A shape input whose shape is static is not computed, so it is stored as a placeholder.
    nodes = ancestors(
        [*outputs.values(), *inputs.values(), *variables],
        lambda node: (*node.inputs, *controls(node)) if node in plan.kept else (),
    )
    result, name, keys, ops = GraphDef(), Naming(session.graph), Names(), dict[str, CustomOp]()
    keys.claim(GRAPH), keys.claim(PREPROCESSING)

    def add_array(array: Any, key: str | None = None) -> dict[str, Any]:
        key = keys.claim(key or f"numflow/constants/{len(arrays)}")
        arrays[key] = np.asarray(array, order="C")
        return {"array": key}

    def add_node(
        label: str, like: Node, op: str, attrs: dict[str, Any], xs: Iterable[str] = ()
    ) -> None:
        own = result.node.add(name=label, op=op, input=xs)
        line = printable(f"{os.path.basename(like.origin.file)}:{like.origin.line}")
        shape = arrays[attrs["array"]].shape if "array" in attrs else getattr(like, "shape", ())
        describe(own, [(like.dtype, shape)] if isinstance(like, Tensor) else [], line)
        for key in attrs.keys() - {"dtype"}:  # A cast's `dtype` is recorded as the node's dtype.
            own.attr[key].s = _as_json(attrs[key])

    for node in nodes:
        op, attrs, xs = node.op.name, dict(node.attrs), list[str]()
        if node in values:
            is_variable = node.op is state.VARIABLE
            op = op if is_variable else sources.CONSTANT.name
            attrs = add_array(values[node], node.name if is_variable else None)
        elif isinstance(node, Tensor) and node in plan.blank:
            op, attrs, xs = views.BROADCAST_TO.name, {"shape": node.shape}, [name.claim("zero")]
            add_node(xs[0], node, sources.CONSTANT.name, add_array(np.zeros((), node.dtype)))
        elif node not in plan.kept:
            op, attrs = sources.PLACEHOLDER.name, {}
        elif node.op is sources.CONSTANT:
            attrs = add_array(attrs["value"])
        else:
            xs = [*map(name, node.inputs), *(f"^{name(x)}" for x in controls(node))]
            if custom := owner_of(node.op):
                own = name_of(custom)
                if ops.setdefault(own, custom) is not custom:
                    complaint = f"is one of two custom ops named {own!r}; give each a name="
                    raise InvalidArgumentError(f"Cannot save the model: {explain(node, complaint)}")
                op, attrs = CUSTOM, {"name": own}
        add_node(name(node), node, op, attrs, xs)
    arrays[GRAPH] = np.frombuffer(result.SerializeToString(deterministic=True), np.uint8)
    notes: dict[str, Any] = {MODEL: VERSION}
    for role, tensors in ("inputs", inputs), ("outputs", outputs):
        notes[role] = {key: name(x) for key, x in tensors.items()}
    return arrays, notes, ops


def folded(model: Decoded) -> Decoded:
    """Folds the constants of `model`. A file that numflow 0.1.0 wrote may hold training data."""
    outputs, inputs = (*model.outputs.values(),), (*model.inputs.values(),)
    plan = folding.fold(Pruned(Request(model.graph, outputs, feeds=inputs)), model.weights)
    if not (plan.folded or plan.blank or plan.settled):
        return model
    with Session(model.graph) as session:
        return decode("it", *encode(session, model.inputs, model.outputs, model.preprocessing))

"""From the part of a graph between some inputs and outputs, to the arrays of a model's file."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from numflow import _nest
from numflow._memory import Array
from numflow.compiler.lower import Pruned, Request
from numflow.compiler.scans import refuse_insiders
from numflow.errors import InvalidArgumentError
from numflow.graph.graph import Graph, Names
from numflow.graph.node import Node, ancestors, explain
from numflow.graph.op import Kind
from numflow.graph.tensor import Tensor
from numflow.ops import sources, state
from numflow.ops.custom import CustomOp
from numflow.proto.graph_pb2 import GraphDef
from numflow.runtime.checkpoint_file import MODEL
from numflow.runtime.session import Session
from numflow.saved.reading import CUSTOM, GRAPH, PREPROCESSING, VERSION
from numflow.saved.signatures import SIGNATURES
from numflow.tracing.graphs import Naming, describe, printable


def _needed(graph: Graph, inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> Pruned:
    request = Request(graph, tuple(outputs), feeds=tuple(inputs), dry=True)
    refuse_insiders(request)
    pruned = Pruned(request)
    batches = {x for _, batch in graph._readers.values() for x in _nest.leaves(batch)}
    draws = {draw for draw, _ in graph._readers.values()}
    for node in reversed(pruned.nodes):  # What is nearest the outputs says most.
        if node in pruned.fed:
            continue
        if node.op is sources.PLACEHOLDER:
            complaint = "is needed by the outputs; name it in inputs"
        elif node in batches or node in draws:
            complaint = "is a dataset's batch, which the outputs need; name it in inputs"
        elif node.op in (state.ASSIGN, state.ASSIGN_ADD, state.ASSIGN_ROWS):
            complaint = f"writes to {node.inputs[0].name!r}, and a saved model changes no variable"
        elif node.op.kind is Kind.HOST:
            complaint = "needs its session; name its result in inputs"
        elif node.op.name not in SIGNATURES and not _custom(node):
            complaint = f"needs the op {node.op.name!r}, which a saved model cannot hold"
        else:
            continue
        raise InvalidArgumentError(f"Cannot save the model: {explain(node, complaint)}")
    return pruned


def _custom(node: Node) -> CustomOp | None:
    owner = getattr(node.op.grad, "__self__", None)
    return owner if isinstance(owner, CustomOp) else None


def _as_json(value: Any) -> bytes:
    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, np.ndarray | np.generic) else item

    return json.dumps(_nest.map_leaves(plain, value), allow_nan=False).encode()


def encode(
    session: Session, inputs: dict[str, Tensor], outputs: dict[str, Tensor], preprocessing: Any
) -> tuple[dict[str, Array], dict[str, Any], dict[str, CustomOp]]:
    """The file's arrays and notes, and the custom ops that it names."""
    try:
        arrays = {PREPROCESSING: np.frombuffer(_as_json(preprocessing), np.uint8)}
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"preprocessing must be a JSON value: {error}") from None
    pruned = _needed(session.graph, inputs.values(), outputs.values())
    computed = {node for node in pruned.nodes if node not in pruned.fed}
    # An input that lends only a static shape is not needed. It is stored as a placeholder.
    nodes = ancestors(
        [*pruned.nodes, *inputs.values()], lambda node: node.inputs if node in computed else ()
    )
    variables = [node for node in nodes if node in computed and node.op is state.VARIABLE]
    values = dict(zip(variables, session.get(variables), strict=True))
    result, name, keys, ops = GraphDef(), Naming(session.graph), Names(), dict[str, CustomOp]()
    keys.claim(GRAPH), keys.claim(PREPROCESSING)
    for node in nodes:
        own = result.node.add(name=name(node), op=sources.PLACEHOLDER.name)
        line = printable(f"{os.path.basename(node.origin.file)}:{node.origin.line}")
        describe(own, [(node.dtype, node.shape)] if isinstance(node, Tensor) else [], line)
        if node not in computed:
            continue
        own.op, attrs = node.op.name, dict(node.attrs)
        own.input.extend([*map(name, node.inputs), *(f"^{name(x)}" for x in node.controls)])
        if node in values or node.op is sources.CONSTANT:
            key = keys.claim(node.name if node in values else f"numflow/constants/{len(arrays)}")
            arrays[key] = np.asarray(values[node] if node in values else attrs["value"], order="C")
            attrs = {"array": key}
        elif custom := _custom(node):
            if ops.setdefault(custom._name, custom) is not custom:
                complaint = f"is one of two custom ops named {custom._name!r}; give each a name="
                raise InvalidArgumentError(f"Cannot save the model: {explain(node, complaint)}")
            own.op, attrs = CUSTOM, {"name": custom._name}
        for key in attrs.keys() - {"dtype"}:  # That of a cast is the node's own.
            own.attr[key].s = _as_json(attrs[key])
    arrays[GRAPH] = np.frombuffer(result.SerializeToString(deterministic=True), np.uint8)
    notes: dict[str, Any] = {MODEL: VERSION}
    for role, tensors in ("inputs", inputs), ("outputs", outputs):
        notes[role] = {key: name(x) for key, x in tensors.items()}
    return arrays, notes, ops

"""Files that are damaged, or were edited and given a new checksum."""

import contextlib
import functools
import json
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import MODELS, control_flow, example, nested_scans, saved
from support import ROOT, examples

import numflow as nf
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.plan import Space
from numflow.compiler.request import Request
from numflow.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NumflowError,
)
from numflow.graph.op import REGISTRY
from numflow.ops.shape import indexing
from numflow.proto.graph_pb2 import GraphDef
from numflow.runtime.checkpoints import file_format
from numflow.saved import reading
from numflow.saved.reading import GRAPH, PREPROCESSING

STORED_OPS = {name: op for name, op in REGISTRY.items() if op.dtypes}
GOLDEN = ROOT / "tests" / "goldens" / "model_v1.safetensors"


class Edit:
    def __init__(self, file=GOLDEN):
        self.arrays, self.notes = file_format.read_whole(file)
        self.graph = GraphDef.FromString(self.arrays.pop(GRAPH).tobytes())

    def node(self, op):
        return next(node for node in self.graph.node if node.op == op)

    def contents(self):
        graph = np.frombuffer(self.graph.SerializeToString(), np.uint8)
        return {GRAPH: graph} | self.arrays, self.notes

    def load(self, folder):
        file_format.write(folder / "edited", *self.contents())
        return nf.load(folder / "edited")


def test_no_cut_or_flipped_bit_goes_unnoticed(tmp_path):
    saved(path := tmp_path / "model", lambda x: x * 2)
    whole = path.read_bytes()
    for at in range(0, len(whole), 7):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(DataLossError, match="damaged"):
                nf.load(path)


def test_a_newer_version_asks_for_an_upgrade(tmp_path):
    edit = Edit()
    edit.notes["model"] = 2
    with pytest.raises(FailedPreconditionError, match=r"version 2.*Upgrade"):
        edit.load(tmp_path)


@pytest.mark.parametrize(
    ("op", "key", "text", "complaint"),
    [
        ("transpose", "axes", "[0, 0]", "each axis once"),
        ("sum", "axes", "[7]", "an integer from 0"),
        ("reshape", "shape", '["0); import os; ("]', "an integer from -1"),
        ("reshape", "shape", "[" * 100_000, "recursion"),
        ("broadcast_to", "shape", json.dumps([2**62]), "an integer from 0"),
        ("iota", "shape", json.dumps([2**30] * 3), "recorded as"),
        ("pad", "widths", "[[0, 0], [-1, 2]]", "an integer from 0"),
        ("slice", "index", "[[0, 1, 0], 0]", "not 0"),
        ("windows", "window", "[2, 0, 1]", "an integer from 1"),
        ("require", "message", '"{value.__class__}"', "only {value} and {limit}"),
        ("require", "message", '"{value:999999999}"', "only {value} and {limit}"),
        ("check", "guards_update", "true", r"the attributes \['message'\]"),
        ("top_k", "k", "-1", "from 0 to 2147483647"),
        ("variable", "array", '"absent"', "lacks 'absent'"),
        ("carry", "number", "1", "carries"),
        ("scan", "carries", "50", "inputs that it counts"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_attribute_is_named(op, key, text, complaint, tmp_path):
    edit = Edit()
    edit.node(op).attr[key].s = text.encode()
    with pytest.raises(DataLossError, match=f"edited is not a sound model: .*{complaint}"):
        edit.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda e: e.node("exp").input.insert(0, e.node("exp").name), "an earlier node"),
        (lambda e: e.node("add").input.pop(), r"the inputs \(T, T\)"),
        (lambda e: setattr(e.node("exp"), "op", "assign"), "an op that this numflow has"),
        (lambda e: setattr(e.node("exp").attr["dtype"], "type", "DT_DOUBLE"), "the dtypes"),
        (lambda e: e.arrays.update(w=e.arrays["w"][:1]), r"recorded as float32\[2, 1, 4\]"),
        (lambda e: e.arrays.update(w=e.arrays["w"].astype("float16")), "float16"),
        (lambda e: e.arrays.update({GRAPH: np.full(9, 255, np.uint8)}), "its graph"),
        (lambda e: e.arrays.update({PREPROCESSING: np.full(10**5, 91, np.uint8)}), "recursion"),
        (lambda e: e.notes.update(inputs={}), "as an input"),
        (lambda e: e.notes.update(outputs={"y": e.node("carry").name}), "outside all scans"),
        (lambda e: e.notes.update(outputs={"y": e.node("scan").name}), "to have a value"),
        (lambda e: e.notes.update(outputs=[]), "its inputs and outputs"),
    ],
)
def test_a_bad_structure_is_named(change, complaint, tmp_path):
    change(edit := Edit())
    with pytest.raises(DataLossError, match=complaint):
        edit.load(tmp_path)


@pytest.mark.parametrize(
    "unchecked",
    [
        lambda table, at: indexing.gather(table, at),
        lambda table, at: indexing.scatter(table[:1], at, table),
        lambda table, at: indexing.put(table[:1], at, table),
    ],
)
def test_ops_that_trust_their_indices_are_checked_once_loaded(unchecked, tmp_path):
    saved(tmp_path / "model", lambda at: unchecked(nf.ones(3), at), "int64", [1])
    with pytest.raises(InvalidArgumentError, match=str(2**40)):
        nf.load(tmp_path / "model")(x=[2**40])


def test_a_scan_counts_its_own_steps(tmp_path):
    saved(tmp_path / "model", lambda x: nf.scan(lambda c, v: (c, v), None, x)[1])
    edit = Edit(tmp_path / "model")
    for name, array in edit.arrays.items():
        if array.dtype == np.int64:  # The first step's number, and what each step adds.
            edit.arrays[name] = np.full_like(array, 2**40)
    assert edit.load(tmp_path)(x=[1, 2, 3])["y"].tolist() == [1, 2, 3]


def test_scans_nest_to_a_limit_and_never_in_themselves(tmp_path):
    def nested(x, depth):
        step = lambda c, _: (nested(c + 1, depth - 1), None)  # noqa: E731
        return nf.scan(step, x, length=2)[0] if depth else x

    saved(tmp_path / "model", lambda x: nested(x, 8))
    with pytest.raises(InvalidArgumentError, match="at most 8 deep"):
        saved(tmp_path / "model", lambda x: nested(x, 9))
    edit = Edit(tmp_path / "model")
    outermost, _, third, *_ = sorted(
        {int(n.attr["scan"].s) for n in edit.graph.node if "scan" in n.attr}
    )
    for node in edit.graph.node:
        if "scan" in node.attr and int(node.attr["scan"].s) == third:
            node.attr["scan"].s = b"%d" % outermost
    with pytest.raises(DataLossError, match="inside itself"):
        edit.load(tmp_path)


def assert_views_are_in_bounds(model, shape):
    request = Request(model.graph, (*model.outputs.values(),), feeds=(model.inputs["x"],))
    instance = compile_plan(request)
    [binding] = LoopEntry(instance, [shape], 1).variants.values()
    sizes = {}
    for x, offset in binding.arena.offsets.items():
        sizes[offset] = max(sizes.get(offset, 0), binding.arena.bytes[x])
    views = (v for c in binding.stage.calls() for v in (*c.inputs, *c.operands, *c.outputs))
    for space, home, dtype, offset, shape_, strides, *_ in views:
        if space in (Space.INDEX, Space.STATE) or 0 in shape_:
            continue
        if space is Space.ARENA:
            size = sizes[home] // dtype.itemsize
        else:
            size = math.prod(shape) if space is Space.FEED else instance.array(home).size
        reach = [(n - 1) * stride for n, stride in zip(shape_, strides, strict=True)]
        assert offset + sum(min(r, 0) for r in reach) >= 0
        assert offset + sum(max(r, 0) for r in reach) < size


def mutate(graph, choose):
    def nudged(value):
        if isinstance(value, list) and value and choose.random() < 0.9:
            i = choose.randrange(len(value))
            return [
                *value[:i],
                *[nudged(value[i])] * choose.choice([1, 1, 1, 0, 2]),
                *value[i + 1 :],
            ]
        return choose.choice([-1, 0, 1, 2, 3, 5, 2**31, None, [], [0, 1]])

    op = choose.choice(sorted({node.op for node in graph.node}))
    at = choose.choice([i for i, node in enumerate(graph.node) if node.op == op])
    node, kind = graph.node[at], choose.random()
    keys = sorted(node.attr.keys() - {"dtype", "line", "_output_shapes"})
    if keys and kind < 0.5:
        attr = node.attr[choose.choice(keys)]
        attr.s = json.dumps(nudged(json.loads(attr.s))).encode()
    elif node.input and kind < 0.9:
        alike = [
            other for other in graph.node[:at] if other.attr.get("dtype") == node.attr.get("dtype")
        ]
        node.input[choose.randrange(len(node.input))] = choose.choice(alike or [node]).name
    elif op in STORED_OPS:
        node.op = choose.choice(
            [n for n, s in STORED_OPS.items() if s.attributes.keys() == {*keys}]
        )


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @functools.cache
    def file_of(model):
        path = tmp_path_factory.mktemp("models") / "model"
        saved(path, model, example(model).dtype, MODELS[model][0])
        return path

    return lambda model: (file_of(model), MODELS[model][1]) if model else (GOLDEN, (3, 4))


@examples(4)
@given(seed=st.integers(0, 2**32))
def test_an_edited_graph_is_refused_or_stays_within_its_memory(stored, seed):
    """It compiles no kernel, so that it can try many."""
    choose = random.Random(seed)
    file, shape = stored(choose.choice([None, nested_scans, control_flow]))
    edit = Edit(file)
    mutate(edit.graph, choose)
    for node in edit.graph.node:  # Or the recorded shapes would give most edits away.
        for recorded in node.attr["_output_shapes"].list.shape if node.input else ():
            for dim in recorded.dim:
                dim.size = -1
    with contextlib.suppress(NumflowError):
        assert_views_are_in_bounds(reading.decode("it", *edit.contents(), {}), shape)

"""Random graphs, compiled, against NumPy applied op by op as the graph is drawn."""

from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from op_cases import Case
from support import assert_identical, examples, run_poisoned, shares_in_turn

import numflow as nf
from numflow.backends.cpu.run import partition


def relu(lib, x):
    return lib.maximum(x, 0)


# Values stay small whole numbers, NaN or infinite, so every order of summing gives the same result.
UNARY = [
    lambda lib, x: -x,
    relu,
    lambda lib, x: lib.abs(x) - 2,
    lambda lib, x: lib.where(lib.isnan(x), 1, x),
    lambda lib, x: lib.floor(x / 2),
    lambda lib, x: (x > 0).astype("float64"),
    lambda lib, x: x.T,
    lambda lib, x: x[None],
    lambda lib, x: x[..., ::-1],
    lambda lib, x: x[1:],
    lambda lib, x: x[..., ::2],
    lambda lib, x: x[..., :1],
    lambda lib, x: lib.reshape(x, (-1,)),
    lambda lib, x: lib.reshape(x, (-1, 1)),
    lambda lib, x: lib.sum(x),
    lambda lib, x: lib.sum(x, 0),
    lambda lib, x: lib.sum(x, -1, keepdims=True),
    lambda lib, x: lib.max(x, -1, keepdims=True),
    # Folds along rows with maps before and after them, which fuse into one kernel.
    lambda lib, x: x - lib.max(x, -1, keepdims=True),
    lambda lib, x: lib.sum(x * x, -1) - lib.min(x, -1),
    lambda lib, x: (x - 1) * lib.sum(x - 1, -1)[..., None],
    lambda lib, x: lib.sum(lib.abs(x - lib.sum(x, (-2, -1), keepdims=True)), -1),
    lambda lib, x: lib.argmax(x, -1).astype("float64"),
    lambda lib, x: lib.argmax(x, 0).astype("float64"),
    lambda lib, x: lib.take(lib.concatenate([x, lib.sum(x, 0, keepdims=True)]), [0, -1, 0], 0),
    lambda lib, x: lib.take(x - lib.max(x), [[0, -1]], -1),
]
BINARY = [
    lambda lib, a, b: a + b,
    lambda lib, a, b: a * b,
    lambda lib, a, b: a - b,
    lambda lib, a, b: lib.minimum(a, b),
    lambda lib, a, b: lib.where(a < b, a, -b),
    lambda lib, a, b: a - lib.sum(a * b, -1 if a.ndim else None, keepdims=True),
    lambda lib, a, b: a + lib.sum(b + 1, -1 if b.ndim else None),
    lambda lib, a, b: a @ b,
    lambda lib, a, b: a.T @ b,
    lambda lib, a, b: relu(lib, a @ b.T + 1),
    lambda lib, a, b: lib.concatenate([a, b], 0),
    lambda lib, a, b: lib.concatenate([a, b, a], -1),
]


class Drawing:
    """Grows a list of (tensor, its value in NumPy)."""

    def __init__(self, draw):
        self.draw, self.case = draw, Case(draw)
        sizes = [self.case.size(), self.case.size(1), 1]
        self.pool, self.variables = [], {}
        for _ in range(draw(st.integers(2, 4))):
            shape = [draw(st.sampled_from(sizes)) for _ in range(draw(st.sampled_from([2, 1, 0])))]
            value = np.array(np.round(self.case.values("float64", tuple(shape))))
            if draw(st.booleans()):
                self.variables[x := nf.Variable(value)] = value
            else:
                x = self.case.feed(value)
            self.pool.append((x, value))
        for _ in range(draw(st.integers(8, 40))):
            self.grow()

    def pick(self):
        return self.pool[-1 - self.draw(st.integers(0, len(self.pool) - 1))]

    def grow(self):
        count = self.draw(st.sampled_from([2, 1]))
        function = self.draw(st.sampled_from(UNARY if count == 1 else BINARY))
        tensors, arrays = zip(*(self.pick() for _ in range(count)), strict=True)
        # NumPy would stretch a size of 1 that is known only at run time, and numflow refuses to.
        pairs = zip(tensors, arrays, strict=True)
        if count == 2 and any((None, 1) in zip(t.shape, a.shape, strict=True) for t, a in pairs):
            return
        try:
            with np.errstate(all="ignore"):
                value = np.asarray(function(np, *arrays))
        except (ValueError, IndexError):
            return
        is_exact = np.abs(value[np.isfinite(value)]).max(initial=0) < 1e6
        if is_exact and value.size < 5000 and (arrays[0].ndim or function in UNARY[:8] + BINARY):
            self.pool.append((function(nf, *tensors), value))

    def writes(self):
        """Assignments, and the values that the variables should then have."""
        ops, expected = [], dict(self.variables)
        for variable, old in self.variables.items():
            fitting = [(x, value) for x, value in self.pool if value.shape == old.shape]
            kind = self.draw(st.sampled_from(["assign", "add", "add twice", "leave"]))
            for _ in range({"leave": 0, "add twice": 2}.get(kind, 1)):
                x, value = fitting[-1 - self.draw(st.integers(0, len(fitting) - 1))]
                ops.append(variable.assign(x) if kind == "assign" else variable.assign_add(x))
                with np.errstate(all="ignore"):
                    expected[variable] = value if kind == "assign" else expected[variable] + value
        return ops, expected


def in_small_parts():
    """However small the work is, it is shared among the threads and cut into slices of rows."""
    return mock.patch.multiple(partition, MIN_SHARE_CYCLES=1, SLICE_BYTES=1)


@examples(10)
@given(data=st.data(), threads=st.sampled_from([1, 2, 3]))
def test_random_graph_matches_numpy(data, threads):
    with nf.Graph() as graph:
        drawing = Drawing(data.draw)
        writes, expected = drawing.writes()
    fetched = [drawing.pool[-1], drawing.pick(), drawing.pick()]
    with in_small_parts(), nf.Session(graph, threads=threads) as s:
        results = run_poisoned(s, [x for x, _ in fetched], drawing.case.feeds, writes)
        for result, (_, value) in zip(results, fetched, strict=True):
            np.testing.assert_array_equal(result, value, strict=True)
        for variable, value in expected.items():
            np.testing.assert_array_equal(s.get(variable), value, strict=True)


def check_inexact_results(data, device):
    """Sums that round have the same bits when threads share them and everything is fetched."""
    with nf.Graph() as graph:
        drawing = Drawing(data.draw)
        inner = [nf.tanh(x * 0.3) * 1.7 + 0.1 for x, _ in drawing.pool[-6:]]
        inner += [x * nf.sum(x, -1, keepdims=True) for x in inner if x.ndim]
        inner += [nf.where(nf.isfinite(x), x, 0) for x in inner]
        total = sum(map(nf.sum, inner[len(inner) // 2 :]))
        wanted = [total, *(g for g in nf.gradients(total, drawing.variables) if g is not None)]
    with nf.Session(graph, device=device, threads=1) as session:
        alone = session.run(wanted, drawing.case.feeds)
    with in_small_parts(), nf.Session(graph, device=device, threads=3) as session:
        crowded, *_ = session.run([wanted, inner, [x for x, _ in drawing.pool]], drawing.case.feeds)
    assert_identical(*([np.nan_to_num(x, nan=7) for x in run] for run in (alone, crowded)))
    for order in (iter, reversed) if device == "cpu" else ():
        with in_small_parts(), shares_in_turn(order), nf.Session(graph, threads=4) as session:
            in_turn = run_poisoned(session, wanted, drawing.case.feeds)
        assert_identical(*([np.nan_to_num(x, nan=7) for x in run] for run in (alone, in_turn)))


@examples(1)
@given(data=st.data())
def test_inexact_results_do_not_depend_on_fetches_or_threads(data):
    check_inexact_results(data, "cpu")


def test_slices_of_rows_change_no_bit_and_no_traced_size():
    random = np.random.default_rng(0)
    images = random.standard_normal((13, 6, 6, 2), "float32")
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", (None, 6, 6, 2))
        model = nf.nn.Sequential(nf.nn.Conv2D(3, 3), nf.nn.relu, nf.nn.MaxPool2D(2))
        slopes = nf.gradients(nf.sum(nf.square(model(x))), model.variables)

    def traced():
        metadata, options = nf.RunMetadata(), nf.RunOptions(trace_level=nf.RunOptions.FULL_TRACE)
        with nf.Session(graph, threads=1) as session:
            results = session.run(slopes, {x: images}, options=options, run_metadata=metadata)
        return results, metadata

    whole, before = traced()
    with in_small_parts():
        sliced, after = traced()
    assert_identical(whole, sliced)
    bars = [len(m.step_stats.dev_stats[0].node_stats) for m in (before, after)]
    assert bars[1] >= bars[0] + 2 * (len(images) - 1)
    assert before.cost_graph.cost == after.cost_graph.cost
    for old, new in zip(before.cost_graph.node, after.cost_graph.node, strict=True):
        assert new.temporary_memory_size <= old.temporary_memory_size

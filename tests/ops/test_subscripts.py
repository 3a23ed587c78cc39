"""`x[index]`, `x.at[index]` and `take_along_axis` against NumPy, and updates in place."""

import gpus
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import calls_of, compute, evaluate, examples, plan_for

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.graph.op import Kind
from numflow.ops.shape import updates

DEVICES = ["cpu", "cuda"]


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with gpus.using("gpu" if gpus.HAS_DRIVER else "simulator"):
            yield "cuda"


class Drawing:
    """Draws an array and an index, each both for NumPy and with tensors."""

    def __init__(self, draw):
        self.draw, self.feeds = draw, {}
        self.random = np.random.default_rng(draw(st.integers(0, 999)))
        shape = draw(st.lists(st.sampled_from([3, 4, 2, 1, 0]), min_size=1, max_size=4))
        self.array = self.random.integers(-50, 50, shape).astype("float32")
        self.x = self.feed(self.array)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def feed(self, array):
        x = nf.placeholder(array.dtype, [n if n == 1 else self.pick(n, None) for n in array.shape])
        self.feeds[x] = array
        return x

    def index(self, tensor_mask):
        """With `tensor_mask`, the index has one array, which is a mask."""
        pairs, sizes, common = [], list(self.array.shape), self.pick((2, 3), (3,), (0,))
        kinds = ["slice", "int", "new", "window", "scalar", "whole"]
        kinds += ["array"] * 4 * (not tensor_mask)
        arrays = False
        while sizes:
            kind = self.pick(*kinds, *["mask"] * (4 if tensor_mask else 1) * (not arrays))
            if kind == "new":
                pairs.append((None, None))
                kinds.remove("new")
                continue
            if kind == "mask":
                count = self.draw(st.integers(1, len(sizes)))
                mask, sizes = self.random.random(sizes[:count]) < 0.5, sizes[count:]
                pairs.append((mask, self.feed(mask) if tensor_mask else mask))
                arrays, common = True, (int(mask.sum()),)
                continue
            pairs.append(self.item(kind, sizes.pop(0), common))
            arrays |= kind == "array"
        whole = [i for i, (a, _) in enumerate(pairs) if isinstance(a, slice) and a == slice(None)]
        if self.pick(False, True):
            at = self.pick(*whole, len(pairs), 0)
            pairs[at : at + (at in whole)] = [(..., ...)]
        return tuple(zip(*pairs, strict=True))

    def item(self, kind, size, common):
        if kind == "slice":
            return (self.draw(st.slices(size)),) * 2
        if kind == "whole" or not size:
            return (slice(None),) * 2
        start = self.draw(st.integers(-size, size - 1))
        if kind == "int":
            return start, start
        if kind == "scalar":
            return np.array(start), self.feed(np.array(start, "int32"))
        if kind == "window":
            k, step = self.feed(np.array(start)), self.pick(None, 2)
            n = self.draw(st.integers(0, size - start if start >= 0 else -start - 1))
            return slice(start, start + n, step), slice(k, k + n, step)
        shape = [self.pick(n, 1) for n in common[self.pick(0, -1) :]]
        array = self.random.integers(-size, size, shape)
        return array, self.pick(self.feed, np.asarray)(array)

    def check(self, y, expected):
        [found] = evaluate([y], self.feeds)
        np.testing.assert_array_equal(found, expected, strict=True)
        assert all(a in (None, b) for a, b in zip(y.shape, found.shape, strict=True))


@examples(10)
@given(data=st.data())
def test_any_index_reads_and_writes_as_in_numpy(data):
    """The ops' references compute the results, so nothing is compiled."""
    with nf.Graph():
        d = Drawing(data.draw)
        tensor_mask = d.pick(False, False, True)
        plain, index = d.index(tensor_mask)
        if not tensor_mask:
            d.check(d.x[index], d.array[plain])
        shape = d.array[plain].shape
        shape = [d.pick(n, 1) for n in shape[d.draw(st.integers(0, len(shape))) :]]
        values = d.random.integers(-50, 50, shape).astype("float32")
        for how, function in ("set", None), ("add", np.add), ("max", np.maximum):
            expected, spread = d.array.copy(), np.broadcast_to(values, d.array[plain].shape)
            if function:
                places = np.arange(expected.size).reshape(expected.shape)[plain]
                function.at(expected.reshape(-1), places.ravel(), spread.ravel())
            else:
                expected[plain] = spread
            d.check(getattr(d.x.at[index], how)(d.feed(values)), expected)


@examples(5)
@given(data=st.data())
def test_take_along_axis_is_numpys(data):
    with nf.Graph():
        d = Drawing(data.draw)
        axis = data.draw(st.integers(-d.x.ndim, d.x.ndim - 1))
        shape, size = [d.pick(n, 1) if n != 1 else 2 for n in d.array.shape], d.array.shape[axis]
        shape[axis] = d.pick(5, 1, 0) if size else 0
        indices = d.random.integers(-size, size or 1, shape)
        expected = np.take_along_axis(d.array, indices, axis)
        d.check(nf.take_along_axis(d.x, d.feed(indices), axis), expected)


def test_gradients_with_repeated_indices(graph):
    x, v = nf.constant([0.0, 5, 9]), nf.constant([5.0, 5, 1])
    results = [getattr(x.at[[1, 1, 2]], how)(v) for how in ("set", "add", "max")]
    found = [evaluate(nf.gradients(y * np.float32([1, 10, 100]), [x, v]), {}) for y in results]
    np.testing.assert_allclose(found[0], [[1, 0, 0], [0, 10, 100]])
    np.testing.assert_allclose(found[1], [[1, 10, 100], [10, 10, 100]])
    np.testing.assert_allclose(found[2], [[1, 10 / 3, 100], [10 / 3, 10 / 3, 0]])


def test_a_slice_from_a_tensor_must_fit(graph):
    x, k = nf.constant(np.arange(6)), nf.placeholder("int64", [])
    like = nf.placeholder("float32", [None])
    slices = x[k : k + 2], x[2 * k : (k + 1) * 2], x[k - 1 : k], x[k : k + nf.shape(like)[0]]
    assert [y.shape for y in slices] == [(2,), (2,), (1,), (None,)]
    with nf.Session(graph) as session:
        found = session.run(slices, {k: 2, like: [0, 0, 0]})
        assert [y.tolist() for y in found] == [[2, 3], [4, 5], [1], [2, 3, 4]]
        for start in 5, -2, -7, 2**63 - 1:
            with pytest.raises(InvalidArgumentError, match=f"slice from {start} .* of size 6"):
                session.run(slices[0], {k: start})


def test_the_bounds_of_a_slice_may_be_formulas_of_sizes(graph):
    def slices(x, n, m):
        halves = x[: n // 2], x[n // 2 :], x[: n - m], x[m : n - 1], x[: m * m // 2]
        return *halves, x[m:], x[-m:], x[:-m], x[m:-1], x[-3:n], x[-m - 1 : 1 - m], x[1 - m :]

    x, like = nf.placeholder("int64", [None]), nf.placeholder("int64", [None])
    n, m, values = *nf.shape(x), *nf.shape(like), np.arange(7)
    ys = slices(x, n, m) + slices(nf.constant(values), 7, m)
    found = evaluate(ys, {x: values, like: values[:3]})
    assert [y.tolist() for y in found] == [y.tolist() for y in slices(values, 7, 3) * 2]
    with nf.Session(graph) as session:
        assert session.run(ys[6], {x: values, like: [0, 0]}).tolist() == [5, 6]
        with pytest.raises(InvalidArgumentError, match=r"index/check.* slice from 0"):
            session.run(ys[6], {x: values, like: []})  # NumPy's x[-0:] is all of x.
        with pytest.raises(InvalidArgumentError, match="size 7 - 8 is negative"):
            session.run(ys[5], {x: values, like: [0] * 8})


def test_lists_may_hold_tensors(graph):
    x, k = nf.constant([5, 6, 7]), nf.constant(2)
    found = evaluate([x[[[k, 0], [1, 1]]], x.at[:2].set([k, 0])], {})
    assert [y.tolist() for y in found] == [[[7, 5], [6, 6]], [2, 0, 7]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, k: x[k:], r"x\[k : k \+ n\]"),
        (lambda x, k: x[: k // 2], "cannot depend on a tensor's value"),
        (lambda x, k: nf.searchsorted(x[0], k, sorter=[0]), "4 != 1 between the first and its"),
        (lambda x, k: nf.count_nonzero(x, 2), "count_nonzero cannot take"),
        (lambda x, k: nf.nn.resize(x[None], k), "resize cannot take"),
        (lambda x, k: nf.nn.Resize(scale=0), "above 0"),
        (lambda x, k: nf.nn.Resize((2, 0)), "at least 1"),
        (lambda x, k: x[k : k + 2 : -1], "positive step"),
        (lambda x, k: x[k * 0.5 : 3], "integer scalar"),
        (lambda x, k: x[np.ones(2, bool)], "3 != 2 between axis 0 and the mask"),
        (lambda x, k: x.at[3].set(0), "index 3 is out of range"),
        (lambda x, k: x.at[0].set(np.zeros((2, 4), "int64")), "selects only 1 axes"),
        (lambda x, k: x.at[0].set(k * 0.5), "cast first"),
        (lambda x, k: x.at[x[:, 0] > 0, [0]].set(1), "nf.nonzero"),
        (lambda x, k: nf.take_along_axis(x, [0]), "same number of axes"),
    ],
)
def test_a_bad_index_is_refused(graph, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build(nf.zeros((3, 4), "int64"), nf.placeholder("int64", []))


def test_an_assignment_and_a_second_index_are_refused(graph):
    x = nf.zeros((3, 4))
    with pytest.raises(TypeError, match=r"x\.at\[index\]\.set"):
        x[0] = 1
    with pytest.raises(TypeError, match="not subscriptable"):
        x.at[0][1]


def whole_array_calls(plan, shape):
    calls = calls_of(plan)
    return sum(c.kind is Kind.MAP and c.outputs[0].shape == shape for c in calls)


def test_a_variable_is_updated_in_place_and_not_by_a_failed_run(graph, device):
    v, k = nf.Variable(np.ones((2, 5, 3), "float32")), nf.placeholder("int64", [])
    writes = [v.assign(getattr(v.at[:, k, 1:], how)(3.0)) for how in ("set", "add", "max")]
    assert not any(whole_array_calls(plan_for(w, feeds=[k]), v.shape) for w in writes)
    late = nf.check(nf.sum(nf.cumsum(nf.cumsum(v))) < 0, "late")
    expected = np.ones(v.shape)
    with nf.Session(graph, device=device) as session:
        for row, write in enumerate(writes):
            old = session.run(v, {k: row}, targets=write)
            np.testing.assert_array_equal(old, expected)
            expected[:, row, 1:] = 3 + (row == 1)
        with pytest.raises(InvalidArgumentError, match="index 5"):
            session.run(feeds={k: 5}, targets=writes[0])
        with pytest.raises(InvalidArgumentError, match="late"):
            session.run(feeds={k: 4}, targets=[writes[0], late])
        np.testing.assert_array_equal(session.get(v), expected)


STEPS = {  # Each gives the next carry and an output. The number counts copies of the whole array.
    "reads the new": (1, lambda c, t, put: (new := put(c, t, c[t - 1] + 1), new[0, 0] + new[t, 1])),
    "twice": (1, lambda c, t, put: (put(put(c, t, c[t - 1] + 1), 0, 7), t)),
    "reads the old": (None, lambda c, t, put: (new := put(c, t, 5), (new * c)[t, 0])),
    "drops the new": (None, lambda c, t, put: (c + 1, put(c, t, 5)[1, 0])),
    "from outside": (None, lambda c, t, put: (c, put(c, t, 5)[1, 0])),
    "scales the new": (None, lambda c, t, put: ((new := put(c, t, 5))[::-1] * 2, new[t - 1, 0])),
}


@pytest.mark.parametrize("case", STEPS)
def test_a_carry_is_updated_in_place_only_where_that_is_right(graph, device, case):
    copies, step = STEPS[case]

    def put(array, t, value):
        array = array.copy()
        array[t] = value
        return array

    first = np.arange(12, dtype="float32").reshape(4, 3)
    found = nf.scan(
        lambda c, t: step(c, t, lambda x, t, value: x.at[t].set(value)), first, np.arange(4)
    )
    assert copies in (None, whole_array_calls(plan_for(fetches=found), first.shape))
    carry, outputs = first, []
    for t in range(4):
        carry, output = step(carry, t, put)
        outputs.append(output)
    with nf.Session(graph, device=device) as session:
        last, stacked = session.run(found)
    assert (last.tolist(), stacked.tolist()) == (carry.tolist(), outputs)


def test_a_temporary_that_is_needed_again_is_not_overwritten():
    def results(x):
        kept, looped, spent = x + 1, x + 2, x + 3
        _, sums = nf.scan(lambda c, t: (c, nf.sum(looped.at[t].set(0))), None, np.arange(3))
        return kept, kept.at[0].set(9), sums, spent.at[0].set(9).at[1].add(1)[::-1], x.at[0].set(9)

    found = compute(results, np.zeros(3, "float32"))
    assert np.array_equal(found, [[1, 1, 1], [9, 1, 1], [4, 4, 4], [3, 4, 9], [9, 0, 0]])


def test_a_mask_needs_a_value_for_each_true_element():
    x = np.float32([1, -2, 3, -4])
    assert compute(lambda x: x.at[x < 0].add([10, 20]), x).tolist() == [1, 8, 3, 16]
    with pytest.raises(InvalidArgumentError, match="3 values for a mask that has 2"):
        compute(lambda x: x.at[x < 0].set([10, 20, 30]), x)


def test_a_loaded_update_checks_the_indices_that_its_kernel_trusts(graph, tmp_path):
    x, indices = nf.placeholder("float32", [2, None]), nf.placeholder("int64", [1])
    y = updates.update(x, indices, nf.ones(1), "set", 0, 2)
    with nf.Session(graph) as session:
        nf.save(tmp_path / "model", session, {"x": x, "indices": indices}, {"y": y})
    model = nf.load(tmp_path / "model")
    assert model(x=np.zeros((2, 2)), indices=[2])["y"].tolist() == [[0, 0], [1, 0]]
    with pytest.raises(InvalidArgumentError, match="index 4"):
        model(x=np.zeros((2, 2)), indices=[4])

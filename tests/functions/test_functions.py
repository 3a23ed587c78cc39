"""nf.function, nf.grad and nf.value_and_grad."""

import collections
import copy
import dataclasses
import functools
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_close

import numflow as nf
from numflow import functions
from numflow.errors import InvalidArgumentError

Pair = collections.namedtuple("Pair", "first second")
X = np.array([1, 2, 3], "float32")


def test_a_function_is_traced_once_for_each_dtype_shape_and_other_argument():
    traces = []

    @nf.function
    def scaled(x, factor, axis=None):
        """Its own words."""
        traces.append((x.dtype.name, x.shape, axis))
        return nf.sum(x * factor, axis)

    assert [scaled(X, 2.0), scaled(X + 1, 3.0), scaled(X[:2], 1.0)] == [12, 27, 3]
    assert scaled(X, 1.0, axis=0) == scaled(X, 1.0, axis=0) == 6
    assert_close(scaled(X.astype("float64"), 0.1), np.float64(0.6), ulps=2)
    assert traces == [
        ("float32", (3,), None),
        ("float32", (2,), None),
        ("float32", (3,), 0),
        ("float64", (3,), None),
    ]
    assert scaled(X, 2).dtype == scaled(X, 2.0).dtype == "float32"
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Its own words.")


def test_a_float_and_a_numpy_scalar_share_a_trace():
    f = nf.function(lambda a, b: a - b)
    assert [f(5.0, X[0]), f(X[2], X[0]), f(X[2], 1.0)] == [4, 2, 2]
    assert len(f._traces) == 1


def test_arguments_and_results_nest():
    f = nf.function(lambda p, q: {"pair": Pair(p["a"][0] + q.second, None), "rest": [q.first, 2.5]})
    result = f({"a": [X]}, q=Pair(X * 2, X))
    np.testing.assert_equal(result, {"pair": Pair(2 * X, None), "rest": [2 * X, 2.5]})
    assert type(result["pair"]) is Pair
    first = nf.function(lambda nest: nest["a"])
    assert [first({"a": 1.0, "b": 2.0}), first({"b": 1.0, "a": 2.0})] == [1, 2]
    assert [first({"a": (1.0,)}), first({"a": [1.0]}), first({"a": None})] == [(1,), [1], None]
    same = first({"a": X})
    assert not np.shares_memory(same, X)


def test_gradients_have_the_nesting_of_their_arguments():
    def loss(parameters, x):
        return nf.sum(nf.square(x * parameters["w"] + parameters["b"][0]))

    parameters = {"w": X, "b": (1.0,), "unused": np.ones((2, 2), "float32")}
    value, gradient = nf.value_and_grad(loss)(parameters, X)
    assert value == 129
    expected = {"w": 2 * X * (X * X + 1), "b": (34,), "unused": np.zeros((2, 2))}
    np.testing.assert_equal(gradient, expected)
    for_x, again = nf.grad(loss, (-1, 0))(parameters, X)
    np.testing.assert_equal((for_x, again), (expected["w"], expected))


def test_they_compose():
    cube = nf.function(lambda x: x * x * x)
    assert [nf.grad(cube)(2.0), nf.grad(nf.grad(cube))(2.0)] == [12, 12]
    assert nf.function(lambda x: cube(x) + nf.grad(cube)(x))(2.0) == 20
    assert nf.value_and_grad(nf.grad(nf.grad(cube)))(3.0) == (18, 6)
    with nf.Graph() as graph:
        slope = nf.grad(cube)(nf.Variable(3.0))
    with nf.Session(graph) as session:
        assert session.run(slope) == 27


def test_a_gradient_counts_only_its_own_argument():
    assert nf.function(lambda x: nf.grad(lambda a, b: a * b)(x, x))(3.0) == 3
    assert nf.grad(lambda x: x * nf.grad(lambda y: x + y)(x))(5.0) == 1
    assert nf.grad(lambda x: nf.grad(lambda y: x * y * y)(2.0))(5.0) == 4
    assert nf.grad(lambda x: 1.0)(5.0) == 0


def test_layers_keep_their_weights_across_shapes_and_draws_are_new():
    class Model:
        def __init__(self):
            self.layer = nf.nn.Dense(2)

        @nf.function
        def predict(self, x):
            return self.layer(x)

    model, rows = Model(), np.ones((4, 3), "float32")
    np.testing.assert_array_equal(model.predict(rows)[:1], model.predict(rows[:1]))
    other = copy.copy(model)
    other.layer = nf.nn.Dense(5)
    assert other.predict(rows).shape == (4, 5)
    noise = nf.function(lambda: nf.random.normal(()))
    assert noise() != noise()


def test_old_traces_are_dropped_but_never_with_variables(monkeypatch):
    monkeypatch.setattr(functions, "MAX_TRACES", 3)
    layer = nf.nn.Dense(1)
    pure, stateful = nf.function(lambda x, n: x + n), nf.function(lambda x, n: layer(x) + 0 * n)
    assert [pure(1.0, n) for n in range(8)] == list(range(1, 9))
    assert len(pure._traces) <= 3
    assert len({stateful(X[None], n).item() for n in range(8)}) == 1


@nf.function
def doubled(x):
    return 2 * x


def test_a_function_pickles_after_it_has_run():
    for f in doubled, nf.function(nf.square):
        assert f(3.0) == pickle.loads(pickle.dumps(f))(3.0)


def test_threads_share_a_function():
    f = nf.function(lambda x: x + 1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(f, map(float, range(200)))) == list(range(1, 201))


def test_run_fills_function_graphs_on_request():
    f, metadata = nf.function(lambda x: nf.tanh(x * 2 + 1, name="y")), nf.RunMetadata()
    result = f.run(X, options=nf.RunOptions(trace_level="FULL_TRACE"), run_metadata=metadata)
    np.testing.assert_array_equal(result, f(X))
    fields = [field.name for field, _ in metadata.ListFields()]
    assert fields == ["step_stats", "cost_graph", "function_graphs"]
    [graphs] = metadata.function_graphs
    before = [node.op for node in graphs.pre_optimization_graph.node if node.op != "constant"]
    assert before == ["placeholder", "multiply", "add", "tanh"]
    after, [partition] = graphs.post_optimization_graph, graphs.partition_graphs
    for graph, device in (after, ""), (partition, "CPU:0"):
        nodes = [(node.op, node.device[-5:]) for node in graph.node]
        assert nodes == [("feed", device), ("multiply+add+tanh", device)]
    f.run(X, options=nf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    assert (len(metadata.partition_graphs), len(metadata.function_graphs)) == (1, 1)
    f.run(X, run_metadata=metadata)
    assert metadata == nf.RunMetadata()


def _foreign():
    with nf.Graph():
        return nf.constant(1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nf.function(3), "Expected a function"),
        (lambda: nf.function(nf.exp, device="tpu"), "no device"),
        (lambda: nf.function(nf.exp)({1.0}), "is a set"),
        (lambda: nf.function(nf.exp)(np.array(["a"])), "argument of the function 'exp' holds"),
        (lambda: nf.function(nf.exp).run(X, options={}), "nf.RunOptions"),
        (lambda: nf.function(nf.exp).run(_foreign(), options=nf.RunOptions()), "on arrays"),
        (lambda: nf.function(_foreign)(), "made outside _foreign"),
        (lambda: nf.function(lambda: "text")(), "holds"),
        (lambda: nf.grad(nf.exp)(X), r"float scalar as its result, not float32\[3\]"),
        (lambda: nf.grad(lambda x: (x, x))(1.0), "not a tuple"),
        (lambda: nf.grad(nf.exp)(1), "only for floats, not for int"),
        (lambda: nf.grad(nf.sum)(np.arange(3)), "not for int64"),
        (lambda: nf.grad(nf.exp, 1)(1.0), "for argument 1, but 1 are given"),
        (lambda: nf.grad(nf.exp, "x"), "argnums must be an integer"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call()


def test_a_gradient_shares_its_functions_layers_and_new_ones_are_refused():
    layer, x = nf.nn.Dense(1, use_bias=False), np.ones((1, 1), "float32")
    f = nf.function(lambda x: nf.sum(layer(x)))
    assert f(x) == nf.grad(f)(x).item()
    careless = nf.function(lambda x: nf.sum(nf.nn.Dense(1)(x)))
    careless(x)
    with pytest.raises(InvalidArgumentError, match="create the layer outside"):
        nf.grad(careless)(x)
    either = nf.function(lambda x, head: head(x))
    assert [either(x, nf.nn.Dense(1, weight_initializer=n)).item() for n in (2, 3)] == [2, 3]


def test_a_nested_call_treats_floats_as_an_outer_one_does():
    slope, x = nf.grad(lambda r, x: nf.sum(nf.exp(r) * x)), np.ones(1)
    assert nf.function(lambda x: slope(0.1, x))(x).tobytes() == slope(0.1, x).tobytes()


class Doubler:
    @nf.function
    def twice(self, x):
        return 2 * x


def test_methods_and_gradients_pickle_after_use_and_a_gpu_waits_for_the_first_call():
    doubler, slope = Doubler(), nf.grad(nf.square)
    assert (doubler.twice(1.0), slope(3.0)) == (2, 6)
    doubler, slope = pickle.loads(pickle.dumps((doubler, slope)))
    assert (doubler.twice(2.0), slope(4.0)) == (4, 8)
    with pytest.raises(nf.errors.UnavailableError):
        (far := nf.function(nf.square, device="cuda:999")) and far(1.0)


class Settings:
    def __init__(self):
        self.scale, self.shifts, self.weights = 2.0, {"by": [0.0]}, np.ones(3, "float32")
        self.calls = 0

    @nf.function
    def apply(self, x):
        return _affine(x, self)


def _affine(x, settings):
    return x * settings.scale * settings.weights + settings.shifts["by"][0]


@pytest.mark.parametrize("route", ["argument", "self", "closure", "partial", "gradient"])
def test_an_object_that_has_changed_is_traced_again(route):
    settings, given = Settings(), nf.function(_affine)
    both = nf.value_and_grad(lambda x: nf.sum(_affine(x, settings)))
    call = {
        "argument": lambda x: given(x, settings),
        "self": settings.apply,
        "closure": nf.function(lambda x: _affine(x, settings)),
        "partial": nf.function(functools.partial(_affine, settings=settings)),
        "gradient": lambda x: both(x)[0],
    }[route]
    assert np.sum(call(X)) == 12
    settings.scale = 3.0
    assert np.sum(call(X)) == 18
    settings.shifts["by"][0] = 1.0
    assert np.sum(call(X)) == 21
    settings.weights[0] = 0
    assert np.sum(call(X)) == 18


def test_slots_globals_and_large_arrays_that_have_changed_are_traced_again(monkeypatch):
    class Slotted:
        __slots__ = ("scale",)

    f, slotted = nf.function(lambda x, s: x * s.scale), Slotted()
    for slotted.scale in 2, 3:
        assert f(1.0, slotted) == slotted.scale
    large = np.ones(10**6, "float32")
    g = nf.function(lambda x: x * float(X[0] + large[12345]))
    for given, large[12345], expected in (X, 1, 2), (X + 1, 1, 3), (None, 2, 4):
        if given is not None:
            monkeypatch.setitem(globals(), "X", given)
        with pytest.warns(UserWarning, match="writeable array of shape"):
            assert g(1.0) == expected
    large[12345], large.flags.writeable = 3, False
    assert g(1.0) == 5


def test_functions_that_update_one_log_and_counter_do_not_outdate_each_other():
    log, state, settings = [], {"calls": 0, "scale": 2.0}, Settings()

    def body(x, settings):
        log.append(x)
        state["calls"] += 1
        settings.calls += 1
        return x * state["scale"]

    f, g = nf.function(body), nf.function(body)
    for _ in range(3):
        log.append([f(1.0, settings), g(1.0, settings), f(X, settings)])
    assert state["calls"] == 3
    state["scale"] = 3.0
    assert f(1.0, settings) == 3


def test_equal_values_and_a_switch_that_goes_back_reuse_their_traces():
    @dataclasses.dataclass(frozen=True)
    class Shift:
        by: float

    settings, traces = Settings(), []
    f = nf.function(lambda x, shift: traces.append(1) or x * settings.scale + shift.by)
    for step in range(6):
        settings.scale = step % 2 + 0.5
        assert f(1.0, Shift(2.0)) == step % 2 + 2.5
    assert len(traces) == 2


def test_what_a_function_does_not_read_or_changes_itself_causes_no_trace():
    settings, traces = Settings(), []
    f = nf.function(lambda x, s: traces.append(1) or x * s.scale)
    for x in X, 1.0, X, 1.0:
        f(x, settings)
    assert len(traces) == 2
    for settings.calls in range(3):
        settings.apply(X)
    assert settings.apply._home.workspace.traces == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_draw_apart_and_keep_the_weights():
    layer, fork = nf.nn.Dense(1), multiprocessing.get_context("fork")
    f = nf.function(lambda x: (nf.random.normal(()), layer(x)))
    _, before = f(X[None])
    queue = fork.SimpleQueue()
    children = [fork.Process(target=lambda: queue.put(f(X[None]))) for _ in range(2)]
    for child in children:
        child.start()
    for child in children:
        child.join()
        assert child.exitcode == 0
    draws, outputs = zip(queue.get(), queue.get(), f(X[None]), strict=True)
    assert len(set(draws)) == 3
    assert all(y == before for y in outputs)


def test_a_function_that_closes_over_a_graph_gives_tensors_of_it():
    with nf.Graph() as graph:
        w, old, new = nf.Variable(3.0), *(nf.nn.Dense(1, weight_initializer=n) for n in (2, 5))
        old(X[None])
    slope = nf.grad(lambda t: t * t * w)(2.0)
    value, dx = nf.value_and_grad(lambda x: nf.sum(new(x) + old(x)))(X[None])
    assert [v.graph for v in new.variables] == [graph, graph]
    with nf.Session(graph) as session:
        np.testing.assert_equal(session.run([slope, value, dx]), [12, 42, [[7, 7, 7]]])
        session.set({w: 1})
        assert session.run(slope) == 4


def test_functions_that_close_over_one_layer_share_its_weights():
    layer = nf.nn.Dense(1, use_bias=False)

    def total(x):
        return nf.sum(layer(x))

    x = np.ones((1, 1), "float32")
    assert nf.function(total)(x) == nf.grad(total)(x).item() == nf.value_and_grad(total)(x)[0] != 0

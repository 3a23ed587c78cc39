"""Update rules that users write, by subclassing `nf.optimizers.Rule`."""

import numpy as np
import pytest
import safetensors.numpy
from support import assert_identical, calls_of, plan_for
from teams import Lion

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow.optimizers import SGD, Accumulate, Adam, AdamW, Rule

START = np.random.default_rng(0).standard_normal((6, 2), np.float32)
GRADIENTS = np.random.default_rng(1).standard_normal((8, 6, 2), np.float32)


def rule(update, init=lambda w: {}):
    methods = {"init": staticmethod(init), "update": staticmethod(update)}
    return type("Mine", (Rule,), methods)(0.5)


def lion(w, m, g, rate):
    return w - rate * np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g


def dense_job(optimizer):
    w, g = nf.Variable(START, "w"), nf.placeholder("float32", START.shape, "g")
    return optimizer.apply_gradients([(g, w)])


def sparse_job(optimizer):
    w, ids = nf.Variable(START, "w"), nf.placeholder("int64", [None], "ids")
    rows = nf.placeholder("float32", [None, 2], "rows")
    return optimizer.apply_gradients([(nf.IndexedSlices(ids, rows, None), w)])


@pytest.mark.parametrize("every", [1, 2])
def test_lion_follows_its_equations_with_a_schedule_clipping_and_accumulation(graph, every):
    optimizer = Lion(nf.optimizers.linear_decay(0.1, 10), clip_norm=0.5)
    train = dense_job(Accumulate(optimizer, every) if every > 1 else optimizer)
    w, m = START, 0
    with nf.Session(graph) as session:
        session.set({optimizer.lr_scale: 2})
        for step, window in enumerate(GRADIENTS.reshape(-1, every, 6, 2)):
            for g in window:
                session.run(train, {"g": g})
            mean = window.mean(0)
            w, m = lion(w, m, mean * 0.5 / np.linalg.norm(mean), 0.2 * (1 - step / 10))
        np.testing.assert_allclose(session.get(["w", "lion/w/m"]), [w, m], atol=1e-6)


def test_a_sparse_gradient_cuts_the_weight_and_the_state_to_its_rows(graph):
    train, w, m = sparse_job(Lion(0.1)), START.copy(), np.zeros_like(START)
    with nf.Session(graph) as session:
        for ids, g in zip([[4, 1, 4], [1], [0, 0, 1, 4]], GRADIENTS, strict=False):
            session.run(train, {"ids": ids, "rows": g[: len(ids)]})
            np.add.at(whole := np.zeros_like(w), ids, g[: len(ids)])
            w[ids], m[ids] = lion(w[ids], m[ids], whole[ids], 0.1)
        np.testing.assert_allclose(session.get(["w", "lion/w/m"]), [w, m], atol=1e-6)


def test_under_a_sparse_gradient_state_may_be_a_scalar_or_one_number_a_row(graph):
    def update(g, w, state, rate, step):
        total = state["total"] + nf.sum(g * g, 1, keepdims=True)
        return w - state["size"] * g, {"total": total, "size": state["size"] / 2}

    train = sparse_job(rule(update, lambda w: {"total": nf.zeros([6, 1]), "size": 1.0}))
    with nf.Session(graph) as session:
        for _ in range(2):
            session.run(train, {"ids": [3, 3], "rows": np.ones((2, 2))})
        w, total, size = session.get(["w", "mine/w/total", "mine/w/size"])
    assert (total[:, 0].tolist(), size) == ([0, 0, 0, 16, 0, 0], 0.25)
    np.testing.assert_allclose(START - w, 3 * np.outer(np.arange(6) == 3, [1, 1]), atol=1e-6)


def test_checkpoints_name_the_state_by_its_keys_and_resume_exactly(tmp_path):
    def trained(gradients, path=None):
        with nf.Graph(seed=0) as graph:
            train = dense_job(Lion(0.1))
        with nf.Session(graph) as session:
            assert path is None or session.restore(path) == ([], [])
            for g in gradients:
                session.run(train, {"g": g})
            session.save(tmp_path / "saved")
            return session.get(graph.variables)

    unbroken, _ = trained(GRADIENTS), trained(GRADIENTS[:3])
    stored = safetensors.numpy.load_file(tmp_path / "saved")
    assert {name for name in stored if name.startswith("lion")} == {"lion/lr_scale", "lion/w/m"}
    assert_identical(trained(GRADIENTS[3:], tmp_path / "saved"), unbroken)


def test_step_counts_each_variables_updates_from_1(graph, tmp_path):
    a, b, c = (nf.Variable(0.0, name) for name in "abc")
    optimizer = rule(lambda g, w, state, rate, step: (w + (1 if w is c else step), {}))
    one, every = optimizer.minimize(a), Accumulate(optimizer, 2).minimize(a + b + c, [c, b, a])
    with nf.Session(graph) as session:
        session.loop(one, 3)
        session.loop(every, 2)
        assert session.get([a, b, c]) == [1 + 2 + 3 + 4 + 5, 1 + 2, 2]
        session.save(tmp_path / "saved")
    stored = safetensors.numpy.load_file(tmp_path / "saved")
    assert (stored["mine/a/step"], stored["mine/b/step"]) == (5, 2)


def test_a_rule_that_ignores_step_has_no_count_and_the_kernels_of_the_built_in_one(graph):
    def momentum(g, w, state, rate, step):
        velocity = 0.9 * state["velocity"] + g
        return w - rate * velocity, {"velocity": velocity}

    own = dense_job(rule(momentum, lambda w: {"velocity": nf.zeros_like(w)}))
    assert [v.name for v in graph.variables[2:]] == ["mine/lr_scale", "mine/w/velocity"]
    with nf.Graph():
        built_in = dense_job(SGD(0.5, 0.9))
    plans = (plan_for(op, feeds=[op.graph["g"]]) for op in (own, built_in))
    assert len({len(calls_of(plan)) for plan in plans}) == 1


@pytest.mark.parametrize("job", [dense_job, sparse_job])
def test_a_rule_may_build_on_another_with_its_own_rate_and_step(job):
    class Halved(AdamW):
        def update(self, gradient, weight, state, rate, step):
            return super().update(gradient, weight, state, rate / 2, step + 0)

    def trained(optimizer):
        with nf.Graph():
            train = job(optimizer)
        with nf.Session(train.graph) as session:
            for g in GRADIENTS:
                session.run(train, {"g": g} if job is dense_job else {"ids": range(6), "rows": g})
            return session.get("w")

    options = {"weight_decay": 0.5, "decays": lambda w: w.name == "w"}
    expected, inner = trained(AdamW(0.1, **options)), Adam(1)
    np.testing.assert_allclose(trained(Halved(0.2, **options)), expected, atol=1e-6)
    delegating = trained(rule(inner.update, inner.init))
    np.testing.assert_allclose(delegating, trained(Adam(0.5)), atol=1e-6)
    assert np.abs(expected - trained(Adam(0.1))).max() > 0.01


def test_results_and_python_floats_take_the_variables_dtypes(graph):
    def update(g, w, state, rate, step):
        assert (rate.dtype, step.dtype) == (w.dtype, np.int64)
        return w.astype("float64") - rate, {"total": state["total"] + 0.1, "flag": 1}

    narrow, wide = nf.Variable(np.float32(0), "narrow"), nf.Variable(np.float64(0), "wide")
    train = rule(update, lambda w: {"total": 0.1, "flag": 0}).minimize(narrow + wide)
    with nf.Session(graph) as session:
        session.run(train)
        assert session.get([narrow, "mine/wide/total", "mine/wide/flag"]) == [-0.5, 0.2, 1]


def like(w):
    return {"m": nf.zeros_like(w)}


@pytest.mark.parametrize("job", [dense_job, sparse_job])
@pytest.mark.parametrize(
    ("init", "update", "complaint"),
    [
        (nf.zeros_like, None, r"Mine.init for 'w' must return a dict, not float32\[6, 2\]"),
        (lambda w: {0: w}, None, "the key 0"),
        (lambda w: {"a/b": w}, None, "without a slash"),
        (lambda w: {"step": 0}, None, "'step', which is reserved"),
        (lambda w: {"m": None}, None, "None as 'm'"),
        (like, lambda w, s: w, r"Mine.update for 'w' must return the pair"),
        (like, lambda w, s: None, "the pair .* not None"),
        (like, lambda w, s: (s, w), "state as a dict"),
        (like, lambda w, s: (w, {}), r"the state \[\], but init made \['m'\]"),
        (like, lambda w, s: (w, s | {"v": w}), r"the state \['m', 'v'\]"),
        (like, lambda w, s: (w, {"m": None}), "None as the new 'm'"),
        (like, lambda w, s: (w, {"m": 0.0}), r"float64\[\] as the new 'm'"),
        (like, lambda w, s: (w[:, :1], s), r", 1\] as the new weight"),
        (like, lambda w, s: (w[None], s), "as the new weight"),
        (lambda w: {"n": 0}, lambda w, s: (w, {"n": s["n"] + 0.5}), "new 'n', which is int"),
    ],
)
def test_a_wrong_init_or_update_is_named(graph, job, init, update, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        job(rule(lambda g, w, state, rate, step: update(w, state), init))


@pytest.mark.parametrize(
    ("init", "update", "complaint"),
    [
        (lambda w: {"columns": nf.zeros(2)}, lambda g, w: w, "'columns', which cannot be cut"),
        (like, lambda g, w: w - g / nf.sqrt(nf.sum(g * g)), "combines the rows .* in sum"),
        (like, lambda g, w: w - nf.mean(w, 0, keepdims=True), "combines the rows"),
        (like, lambda g, w: w - nf.cumsum(g, 0), "combines the rows .* in cumsum"),
        (like, lambda g, w: w - nf.nn.softmax(g, axis=-2), "combines the rows .* in softmax"),
    ],
)
def test_what_needs_all_rows_is_refused_only_for_a_sparse_gradient(graph, init, update, complaint):
    def make():
        return rule(lambda g, w, state, rate, step: (update(g, w), state), init)

    with pytest.raises(InvalidArgumentError, match=complaint):
        sparse_job(make())
    with nf.Graph():
        dense_job(make())


def test_a_sparse_update_may_work_along_a_row_and_look_up_a_table(graph):
    def update(g, w, state, rate, step):
        return nf.cumsum(g, 1) + nf.take(np.float32([10, 20]), nf.cast(g > 1, "int64"), 0), {}

    train = sparse_job(rule(update))
    with nf.Session(graph) as session:
        session.run(train, {"ids": [3], "rows": [[1, 2]]})
        assert session.get("w")[3].tolist() == [11, 23]


def test_an_update_with_another_number_of_rows_fails_the_run(graph):
    train = sparse_job(rule(lambda g, w, state, rate, step: (w[1:], {})))
    with nf.Session(graph) as session:
        with pytest.raises(InvalidArgumentError, match="2 != 3"):
            session.run(train, {"ids": [0, 1, 2], "rows": START[:3]})
        assert_identical(session.get("w"), START)

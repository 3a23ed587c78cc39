"""The plans, bindings and tables that sessions share."""

import dataclasses
import gc
import random
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_identical, classifier, state_of

import numflow as nf
from numflow.backends.cpu.run import sections
from numflow.compiler import store
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.pipeline import compile_plan
from numflow.compiler.request import Request, SideUpdate
from numflow.compiler.structure import structure_of
from numflow.graph import context
from numflow.graph.build import apply
from numflow.graph.op import Kind, Op
from numflow.graph.walk import ancestors
from numflow.ops.stateful import state

TAGGED = Op("tagged", Kind.COMPOSITE, lambda x, tag: x, expand=lambda x, tag: x * len(repr(tag)))
TIMES_LENGTH = Op(
    "times_length", Kind.COMPOSITE, lambda x, y: x, reads=1, expand=lambda x, y: x * y.shape[0]
)
TRIPLED = [nf.custom_op(f, name="tripled") for f in (lambda x: 3 * x, lambda x: x + x + x)]
ROWS = np.arange(40, dtype="float32").reshape(10, 4)


def described(thing, seen):
    """`thing` as nested lists, in which an object that is met again is its number."""
    if isinstance(thing, np.ndarray):
        return [str(thing.dtype), thing.shape, thing.tobytes()]
    if isinstance(thing, Op):
        return thing
    if dataclasses.is_dataclass(thing):
        if id(thing) in seen:
            return seen[id(thing)]
        seen[id(thing)] = len(seen)
        return [described(getattr(thing, field.name), seen) for field in dataclasses.fields(thing)]
    if isinstance(thing, Mapping):
        return described(list(thing.items()), seen)
    if isinstance(thing, tuple | list):
        return [type(thing), *(described(item, seen) for item in thing)]
    return sorted(map(repr, thing)) if isinstance(thing, frozenset) else repr(thing)


class Choices:
    """A seeded sequence of choices, in which the one numbered `changed` falls differently."""

    def __init__(self, seed, changed=None):
        self.seed, self.random, self.changed, self.count = seed, random.Random(seed), changed, 0

    def __call__(self, *options):
        position = int(self.random.random() * len(options)) + (self.count == self.changed)
        self.count += 1
        return options[position % len(options)]


def random_run(pick):
    """A request and a device's offers. Every choice may matter to the plan, or may not."""

    def number():
        return pick(0.0, -0.0, 1.0, 0.5, 0.25)

    def derived(x):  # Like a gradient rule, whose numbers stay in the plan.
        with context.setting(context.SOURCE, x):
            return x * pick(7.0, 9.0)

    def scanned(x):
        scale, body = number(), pick(nf.add, nf.maximum)
        step = lambda total, row: (body(total, row * scale),) * 2  # noqa: E731
        return nf.scan(step, nf.zeros(4, x.dtype), x, reverse=pick(False, True))[1]

    with nf.Graph(seed=pick(0, 1)) as graph:
        dtype, table = pick("float32", "float64"), ROWS[0].copy()
        batch = nf.data.Dataset(ROWS).shuffle(pick(7, 8)).batch(pick(4, 5)).next().astype(dtype)
        fed, other = (nf.placeholder(dtype, [pick(None, 4), 4]) for _ in range(2))
        w, v = (nf.Variable(np.ones(4, dtype), name, False) for name in pick("wv", "vw", "wu"))
        steps = [
            lambda x: x * number() + number(),
            lambda x: pick(nf.exp, nf.tanh)(x),
            lambda x: pick(x, w) - pick(v, x) + x,
            lambda x: x * nf.constant(table, dtype) + pick(table, ROWS[1]),
            lambda x: x + nf.sum(x, pick(0, 1), keepdims=True),
            lambda x: x[:, :: pick(1, -1)],
            lambda x: nf.nn.softmax(x, pick(0, 1)),
            lambda x: x + nf.top_k(x, pick(1, 4))[0],
            lambda x: x + nf.random.uniform(4, dtype=dtype, name=pick("a", "b")),
            lambda x: apply(TIMES_LENGTH, [x, nf.zeros(pick(2, 3))], x.dtype),
            lambda x: nf.after(nf.check(pick(x, w) > 0, pick("low", "small")), x),
            lambda x: x + apply(TAGGED, [v], v.dtype, tag=(pick(1, True), pick(0.0, -0.0))),
            lambda x: pick(*TRIPLED)(nf.stop_gradient(x)) + x,
            lambda x: nf.after(pick([], [y := x * x]), y + x),
            derived,
            scanned,
        ]
        x = first = pick(batch, fed)
        for step in steps[pick.seed % len(steps)], pick(*steps):
            x = step(x)
        loss = nf.sum(nf.exp(product := x * w))
        train = pick(lambda: nf.optimizers.SGD(pick(0.1, 0.2)).minimize(loss, [w]), nf.group)()
        write = pick(v.assign, v.assign_add)(number())
        pick(lambda: nf.Variable(np.zeros((), dtype)).assign(loss), nf.group)()  # Not run.
    draws = frozenset(node for node in ancestors([x]) if node.op is state.DRAW)
    request = Request(
        graph,
        pick((loss,), (loss, x), (x, loss)),
        (*pick((train,), (train, write), (write,), ()), *pick((), (product,))),
        pick((fed, other), (other, fed), (first, other) if first is fed else (first,)),
        dry=pick(False, True),
        draws=pick(None, None, frozenset(), draws),
        side=pick(None, SideUpdate(draws), SideUpdate(resets=True)),
        by_hook=pick(False, True),
    )
    offered = pick((), ("top_k",), ("softmax",))
    return request, lambda node: node.op.name in offered


@pytest.mark.parametrize("seed", range(16))
def test_a_stored_plan_equals_a_fresh_one_for_graphs_that_differ_in_one_choice(seed):
    request, offers = random_run(choices := Choices(seed))
    hits = 0
    for changed in range(choices.count):
        first = store.plan_for(Pruned(request), offers).plan
        near, its_offers = random_run(Choices(seed, changed))
        stored = store.plan_for(Pruned(near), its_offers)
        if stored.plan is first:
            fresh, hits = compile_plan(near, its_offers), hits + 1
            assert described(stored.plan, {}) == described(fresh.plan, {}), changed
            assert list(map(id, stored.nodes)) == list(map(id, fresh.nodes))
    assert 0 < hits < choices.count


@pytest.fixture
def made(monkeypatch):
    """The plans, bindings and sections that have been made, as the names of their makers."""
    log = []

    def counted(owner, name):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: log.append(name) or make(*given))

    counted(store, "compile_pruned")
    counted(store, "Binding")
    counted(sections.Assembler, "assemble")
    return log


def trial(seed, rate):
    job = classifier(rate=rate)
    with nf.Session(job.graph, seed=seed) as session:
        session.loop(job.train, 9)
        return [session.run(job.loss, targets=job.train), *state_of(session)]


def test_another_rate_and_seed_need_nothing_new_and_give_their_own_results(made):
    first = trial(0, 0.01)
    assert {*made} == {"compile_pruned", "Binding", "assemble"}
    made.clear()
    second = trial(1, 0.02)
    assert not made
    assert second[0] != first[0]
    store.clear()
    assert_identical(second, trial(1, 0.02))


def test_threads_share_the_store_while_it_overflows(monkeypatch):
    expected = [trial(seed, 0.01) for seed in range(2)]
    monkeypatch.setattr(store, "CAPACITY", 1000)
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(lambda n: trial(n % 2, 0.01), range(8))):
            assert_identical(result, expected[number % 2])


def test_runs_of_one_cycle_share_a_plan_but_not_their_constants(graph, made):
    total = nf.Variable(0.0)
    runs = nf.cycle(total.assign_add(1.0), total.assign_add(100.0))
    with nf.Session(graph) as session:
        session.loop(runs, 3)
        assert (session.get(total), made.count("compile_pruned")) == (102, 1)


def test_errors_and_traces_name_the_graph_that_is_run(made):
    def fail(name):
        with nf.Graph() as graph:
            at = nf.placeholder("int64", [None])
            if name == "one":
                y = nf.take(ROWS, at, 0, name=name) + at[:, None]
            else:
                y = nf.take(-ROWS, at, 0, name=name) + at[:, None]
        metadata, options = nf.RunMetadata(), nf.RunOptions(trace_level=nf.RunOptions.FULL_TRACE)
        with nf.Session(graph) as session:
            row = session.run(y, {at: [1]}, options=options, run_metadata=metadata)
            with pytest.raises(nf.errors.InvalidArgumentError) as raised:
                session.run(y, {at: [99]})
        return row[0, 0], y.origin.line, str(raised.value), str(metadata)

    other_value, other_line, *_ = fail("one")
    value, line, *texts = fail("another")
    assert (other_value, value, made.count("compile_pruned")) == (5, -3, 1)
    for text in texts:
        assert "another" in text
        assert f"test_store.py:{line}" in text
        assert f"test_store.py:{other_line}" not in text


def test_the_store_keeps_no_graph_data_or_session_alive(made):
    job = classifier()
    with nf.MonitoredSession(job.graph, [nf.hooks.NanGuard()]) as session:
        session.loop(job.train, 9)
        session.run(job.loss, {job.x: job.features[:3], job.y: job.labels[:3]})
        device = session._engine.device
        held = job.graph, job.features, job.labels, job.data, session, device, device.arena
    held = list(map(weakref.ref, held))
    del job, session, device
    gc.collect()
    assert store._entries
    assert [ref() for ref in held] == [None] * len(held)


def test_the_store_drops_what_was_used_longest_ago(graph, monkeypatch):
    def plan(size):
        return store.plan_for(Pruned(Request(graph, (nf.ones(size) + 2,))), lambda _: False).plan

    monkeypatch.setattr(store, "CAPACITY", 200)
    kept, dropped = plan(1), weakref.ref(plan(2))
    for size in range(3, 40):
        plan(size)
        assert plan(1) is kept
    gc.collect()
    assert dropped() is None


def test_a_full_store_makes_room_for_many_entries_at_once(monkeypatch):
    monkeypatch.setattr(store, "CAPACITY", 100)
    store.clear()
    sizes = []
    for key in range(200):
        store._put(key, None, 1)
        sizes.append(len(store._entries))
    store.clear()
    assert max(sizes) == 100
    assert sizes.count(100) <= 11


def test_the_store_keeps_no_large_tables(graph):
    x = nf.placeholder("float32", (None, None, None, 1))
    y = nf.nn.Conv2D(2, 3)(x)
    known = set(sections._sections)
    with nf.Session(graph, threads=1) as session:
        session.run(y, {x: np.zeros((1, 150, 150, 1), "float32")})
    new = [x for call, xs in sections._sections.items() if call not in known for x in xs.values()]
    assert sum(array.nbytes for section in new for array in section.arrays) < 10_000


def test_an_op_with_an_object_as_an_attribute_is_not_stored(graph):
    x = apply(TAGGED, [nf.ones(2)], np.dtype("float32"), tag=graph)
    assert structure_of(Pruned(Request(graph, (x,)))) is None
    store.clear()
    with nf.Session(graph) as session:
        assert session.run(x).tolist() == [len(repr(graph))] * 2
    assert not store._entries


def test_a_users_shape_rule_is_asked_again_for_each_session():
    copies = 2

    @nf.custom_op(shape=lambda x: (x[0] * copies,))
    def filled(x, out):
        out[:] = x[0]

    for copies in 2, 3:
        with nf.Graph() as graph, nf.Session(graph) as session:
            x = nf.placeholder("float32", [None])
            assert session.run(filled(x), {x: [1.0]}).tolist() == [1] * copies


def test_one_plan_serves_all_initial_values_that_do_not_need_each_other(graph, made):
    drawn = [nf.Variable(nf.random.uniform((3, 4))) for _ in range(3)]
    given = nf.Variable(nf.constant(ROWS))
    scaled = nf.Variable(given * 2)
    with nf.Session(graph) as session:
        assert made.count("compile_pruned") == 1
        assert_identical(session.get([scaled]), [ROWS * 2])
        later = nf.Variable(drawn[0] * 2)
        last = nf.Variable(later * 2)
        assert_identical(session.get([last]), [session.get(drawn[0]) * 4])
        assert len({x.tobytes() for x in session.get(drawn)}) == 3


def test_large_initial_values_are_not_all_in_the_arena_at_once(graph):
    for _ in range(4):
        nf.Variable(nf.random.uniform((2**18, 3)))
    with nf.Session(graph) as session:
        assert session._engine.device.arena.size < 2 * 2**18 * 3 * 4

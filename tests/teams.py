"""Jobs for `nf.distributed.train`, on threads and on Ray."""

import numpy as np

import numflow as nf
from numflow.hooks import StepHookTrigger
from numflow.optimizers import Accumulate, Adam, SyncReplicas

FEATURES = np.random.default_rng(0).standard_normal((100, 8), np.float32)
LABELS = FEATURES[:, :3].argmax(1)
ROWS = nf.data.Dataset((FEATURES, LABELS))


def classifier(data, optimizer=None, seed=0, middle=nf.nn.relu):
    with nf.Graph(seed=seed):
        x, y = data.next()
        logits = nf.nn.Dense(3)(middle(nf.nn.Dense(16)(x)))
        loss = nf.mean(nf.nn.softmax_cross_entropy(logits, y), name="loss")
        return (optimizer or Adam(0.01, clip_norm=0.5)).minimize(loss)


def in_order(index, workers):
    """12 batches of 30 rows in all. An epoch's last is 10 rows, which 3 workers share unevenly."""
    return classifier(ROWS.shard(index, workers).repeat(3).batch(30 // workers))


def shuffled(index, workers):
    return classifier(ROWS.shard(index, workers).shuffle().repeat().batch(10))


def embedding(index, workers):
    words = np.random.default_rng(1).integers(0, 5000, 96)
    with nf.Graph(seed=0):
        data = nf.data.Dataset((words, np.float32(words % 3))).shard(index, workers)
        x, y = data.repeat().batch(12 // workers).next()
        rows = nf.nn.Embedding(5000, 8, sparse=True)(x)
        loss = nf.mean(nf.square(nf.sum(nf.nn.Dense(3)(rows), 1) - y))
        return nf.optimizers.SGD(0.1, momentum=0.5, clip_norm=0.5).minimize(loss)


def variables_of(session):
    with session:
        return session.get(session.graph.variables)


def alone(build, hooks=()):
    """The variables after one session has trained on the joined batches."""
    train = build(0, 1)
    with nf.MonitoredSession(train.graph, hooks) as session:
        session.loop(train)
        return session.get(train.graph.variables)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


class Every(nf.hooks.TriggeredHook):
    """Calls `act(step, session)`, and keeps the steps with the values of `fetches`."""

    def __init__(self, steps, act=None, fetches=None):
        super().__init__(StepHookTrigger(steps))
        self.act, self.fetches, self.seen, self.metrics = act, fetches, [], {}

    def on_trigger(self, step, elapsed, run_result, session):
        self.seen.append((step, run_result.values))
        if self.act:
            self.act(step, session)

    def on_metrics(self, metrics):
        self.metrics |= metrics

    @property
    def steps(self):
        return [step for step, _ in self.seen]


class Before(nf.hooks.Hook):
    """Calls `act(step)` before each run."""

    def __init__(self, act):
        self.act = act

    def before_session_run(self, run_context):
        self.act(run_context.step)


class Lion(nf.optimizers.Rule):
    def init(self, weight):
        return {"m": nf.zeros_like(weight)}

    def update(self, gradient, weight, state, rate, step):
        direction = nf.sign(0.9 * state["m"] + 0.1 * gradient)
        return weight - rate * direction, {"m": 0.99 * state["m"] + 0.01 * gradient}


def mixed_model(rule, rows, every=1, is_sync=False):
    """A `build` for updates from `rows` rows, which the workers take in `every` micro-batches.

    The model has a sparse and a dense gradient, and the loss two means with different weights. The
    100 rows end in a short window.
    """

    def build(index, workers):
        with nf.Graph(seed=0):
            data = nf.data.Dataset((FEATURES, LABELS, np.arange(100) % 7)).shard(index, workers)
            x, y, word = data.batch(rows // workers // every).next()
            logits = nf.nn.Embedding(50, 3, sparse=True)(word) + nf.nn.Dense(3)(x)
            errors = nf.nn.softmax_cross_entropy(logits, y)
            loss = nf.mean(errors) + nf.nn.weighted_mean(errors, nf.abs(x[:, 0]))
            optimizer = SyncReplicas(rule(), workers, workers) if is_sync else rule()
            return (Accumulate(optimizer, every) if every > 1 else optimizer).minimize(loss)

    return build


def model_of(session):
    """The step and the trained variables. It closes the session."""
    with session:
        graph = session.graph
        return session.get([graph.global_step, *(v for v in graph.variables if v.trainable)])


def model_alone(build, hooks=()):
    session = nf.MonitoredSession((train := build(0, 1)).graph, hooks)
    session.loop(train)
    return model_of(session)

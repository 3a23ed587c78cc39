"""Jobs for `nf.distributed.train`, on threads and on Ray."""

import numpy as np

import numflow as nf
from numflow.hooks import StepHookTrigger
from numflow.optimizers import Adam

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

"""How the Evaluator weighs batches, and which data it accepts."""

import numpy as np
import pytest

import numflow as nf
from numflow.errors import InvalidArgumentError


def evaluated(graph, metrics, **options):
    train = graph.global_step.assign_add(1)
    hook = nf.hooks.Evaluator(metrics, nf.hooks.StepHookTrigger(1), log=False, **options)
    with nf.MonitoredSession(graph, [hook]) as session:
        session.run(train)
    return hook.values


def test_a_weighted_mean_counts_by_its_total_weight(graph):
    mask = np.float32([[1] + [0] * 9, [0] * 10, [1] * 10])
    values = np.float32([[1], [5], [0]]).repeat(10, 1)
    x, weights = nf.data.Dataset((values, mask)).batch(1).next()
    tokens = nf.nn.weighted_mean(x, weights)
    metrics = {
        "tokens": tokens,
        "by_hand": nf.sum(x * weights) / nf.sum(weights),
        "with_rows": 2 * tokens + nf.mean(x),
    }
    expected = {"tokens": 1 / 11, "by_hand": 1 / 11, "with_rows": 2 / 11 + 2}
    assert evaluated(graph, metrics) == pytest.approx(expected)


def test_data_that_a_metric_reads_is_not_training_data(graph):
    x = nf.data.Dataset(np.arange(5)).batch(2).next()
    nf.nn.metrics.Mean(x)
    assert evaluated(graph, {"x": x}) == {"x": 2}


def test_feeding_a_part_of_its_batch_is_refused_before_training(graph):
    x, y = nf.data.Dataset((np.arange(4), np.arange(4))).batch(4).next()
    hook = nf.hooks.Evaluator({"error": x - y}, nf.hooks.NoHookTrigger(), feeds={x: [1] * 4})
    with pytest.raises(InvalidArgumentError, match=f"Feed '{y.name}' .* 1. too"):
        nf.MonitoredSession(graph, [hook])


def test_it_covers_all_rows_of_a_dataset_that_was_resumed_at_another_batch_size(tmp_path):
    for batch in 2, 4:
        with nf.Graph(seed=0) as graph:
            x = nf.data.Dataset(np.arange(5)).batch(batch).next()
            train = graph.global_step.assign_add(1)
        hook = nf.hooks.Evaluator({"x": x}, nf.hooks.StepHookTrigger(1), log=False)
        saver = nf.hooks.CheckpointSaver(tmp_path, nf.hooks.StepHookTrigger(1))
        with nf.MonitoredSession(graph, [hook, saver]) as session:
            if batch == 2:
                session.run(x)
            session.run(train)
            assert hook.values == {"x": 2}
            rest = session.run(x) if batch == 4 else None
    assert rest.tolist() == [2, 3, 4]

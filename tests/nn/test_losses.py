"""Losses and metrics."""

import numpy as np
import pytest
from support import assert_close, compute

import numflow as nf
from numflow.errors import InvalidArgumentError

nn, metrics = nf.nn, nf.nn.metrics
LOGITS = np.log(np.float32([[0.5, 0.25, 0.25], [0.1, 0.6, 0.3], [0.2, 0.3, 0.5]]))


def test_an_ignored_label_or_a_weight_of_zero_adds_nothing_even_of_nan():
    def function(x):
        ignoring = nn.softmax_cross_entropy(x, [0, -100, 2], ignore_label=-100)
        weighted = nn.softmax_cross_entropy(x, [0, 1, 2], weights=[1, 0, 1])
        return [[loss, *nf.gradients(loss, [x])] for loss in (ignoring, weighted)]

    for loss, gradient in compute(function, LOGITS * np.float32([[1], [np.nan], [1]])):
        assert_close(loss, np.log(np.float32([2, 1, 2])))
        assert_close(gradient, np.float32([[-0.5, 0.25, 0.25], [0, 0, 0], [0.2, 0.3, -0.5]]))


def test_another_label_out_of_range_still_fails():
    with pytest.raises(InvalidArgumentError, match="label -1"):
        compute(lambda x: nn.softmax_cross_entropy(x, [0, -1, 2], ignore_label=-100), LOGITS)


def test_smoothing_and_class_weights():
    options = {"label_smoothing": 0.3, "class_weights": [1, 2, 3]}
    actual = compute(lambda x: nn.softmax_cross_entropy(x, [0, 1, 2], **options), LOGITS)
    targets = (0.7 * np.eye(3) + 0.1) * [1, 2, 3]
    assert_close(actual, -(targets * LOGITS).sum(1).astype("float32"))


def test_the_other_losses():
    x = np.float32([[0.5, -3], [0, 2]])
    found = compute(
        lambda x: [
            nn.absolute_error(x, nf.zeros_like(x), weights=[2, 1]),
            nn.huber(x, nf.zeros_like(x)),
            nn.squared_error(x, nf.zeros_like(x), weights=[[1, 0], [1, 1]]),
            nn.kl_divergence(x, [[1, 0], [0, 1]]),
        ],
        x,
    )
    expected = [[3.5, 1], [1.3125, 0.75], [0.125, 2], np.log1p(np.exp([-3.5, -2]))]
    assert_close(found, np.float32(expected))


@pytest.mark.parametrize(("weights", "mean"), [([1, 3, 0], 4), ([0, 0, 0], 0)])
def test_weighted_mean(weights, mean):
    def function(x):
        return (y := nn.weighted_mean(x, weights)), *nf.gradients(y, [x])

    found, gradient = compute(function, np.float32([1, 5, np.inf]))
    assert (found, gradient.tolist()) == (mean, [w / 4 for w in weights])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.huber(LOGITS, LOGITS[0]), "number of axes"),
        (lambda: nn.squared_error(LOGITS[0], LOGITS[0], weights=LOGITS), "more axes of weights"),
        (lambda: nn.softmax_cross_entropy(LOGITS, [0, 1, 2], weights=[1, 2]), "3 != 2"),
        (lambda: nn.softmax_cross_entropy(LOGITS, [0, 1, 2], class_weights=[1]), "class weights"),
        (lambda: nn.softmax_cross_entropy(LOGITS, [0, 1, 2], label_smoothing=1), "below 1"),
        (lambda: metrics.accuracy(LOGITS, LOGITS[0]), "labels must be integers"),
    ],
)
def test_bad_arguments_are_named(graph, build, message):
    with pytest.raises(InvalidArgumentError, match=message):
        build()


def test_accuracy_gives_a_tie_to_the_first_and_nothing_to_nan():
    x = np.float32([[1, 1, 0], [1, 1, 0], [np.nan, 0, 0], [np.nan, 1, 0]])
    values, _ = compute(lambda x: metrics.accuracy(x, [0, 1, 0, 1]), x)
    assert values.tolist() == [1, 0, 0, 0]


def test_an_evaluator_and_the_streaming_metrics_cover_unequal_batches(graph, rng):
    logits, labels = rng.standard_normal((50, 3), "float32"), rng.integers(-1, 3, 50)
    x, y = nf.data.Dataset((logits, labels)).batch(16).next()
    binary = x[:, 0], y == 0
    evaluator = nf.hooks.Evaluator(
        {
            "top 2": metrics.accuracy(x, y, k=2, ignore_label=-1),
            "binary": metrics.binary_accuracy(*binary),
            "precision": metrics.precision(*binary),
            "recall": metrics.recall(*binary),
        },
        nf.hooks.StepHookTrigger(1),
        log=False,
    )
    with nf.MonitoredSession(graph, [evaluator]) as session:
        session.run(graph.global_step.assign_add(1))
    counts, said, truth = labels >= 0, logits[:, 0] > 0, labels == 0
    top = (logits.argmin(1) != labels)[counts].mean()
    expected = [top, (said == truth).mean(), truth[said].mean(), said[truth].mean()]
    assert list(evaluator.values.values()) == pytest.approx(expected)

    streams = [
        metrics.Mean(*metrics.accuracy(x, y, k=2, ignore_label=-1)),
        metrics.ConfusionMatrix(x, y, ignore_label=-1),
        metrics.AUC(*binary, bins=10**5),
    ]
    with nf.Session(graph) as session:
        assert session.loop([stream.update for stream in streams]) == 4
        mean, matrix, auc = session.run([stream.value for stream in streams])
        session.run(streams[1].reset)
        assert not session.run(streams[1].value).any()
    assert mean == pytest.approx(top)
    cells = np.bincount((labels * 3 + logits.argmax(1))[counts], minlength=9)
    assert matrix.ravel().tolist() == cells.tolist()
    assert auc == pytest.approx((logits[truth, :1] > logits[~truth, 0]).mean())

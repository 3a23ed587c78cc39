"""The scikit-learn estimators. slow/test_estimator_checks.py has scikit-learn's own checks."""

import pickle

import numpy as np
import pytest
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from numflow import _memory
from numflow.errors import InvalidArgumentError, NonFiniteError, ResourceExhaustedError
from numflow.estimators import MLPClassifier, MLPRegressor

X = np.random.default_rng(0).standard_normal((120, 4))
LABELS = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]


def test_it_learns_in_a_pipeline_and_survives_pickle_and_clone():
    model = MLPClassifier(16, learning_rate_init=0.02, tol=1e-3, random_state=0)
    pipeline = make_pipeline(StandardScaler(), model).fit(X, LABELS)
    assert pipeline.score(X, LABELS) > 0.95
    for copy in pickle.loads(pickle.dumps(pipeline)), clone(pipeline).fit(X, LABELS):
        np.testing.assert_array_equal(copy.predict_proba(X), pipeline.predict_proba(X))


def test_without_shuffling_it_follows_scikit_learn_and_stops_on_the_same_epoch(capsys):
    settings = {"batch_size": 50, "shuffle": False, "random_state": 0, "alpha": 0.1, "tol": 3e-3}
    ours = MLPClassifier(**settings).fit(X, LABELS)
    theirs = neural_network.MLPClassifier(**settings).fit(X, LABELS)
    assert 64 < ours.n_iter_ == theirs.n_iter_ < 200
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, 5e-3)
    assert MLPClassifier(verbose=True, **settings).fit(X, LABELS).loss_curve_ == ours.loss_curve_
    assert capsys.readouterr().out.count("loss = ") == ours.n_iter_


def test_early_stopping_keeps_the_best_epochs_weights():
    model = MLPClassifier(early_stopping=True, learning_rate_init=0.01, random_state=0)
    best = int(np.argmax(model.fit(X, LABELS).validation_scores_)) + 1
    assert model.n_iter_ == best + 11
    with pytest.warns(ConvergenceWarning, match=f"max_iter={best}") as warned:
        short = clone(model).set_params(max_iter=best).fit(X, LABELS)
    assert warned[0].filename == __file__
    np.testing.assert_array_equal(short.coefs_[0], model.coefs_[0])


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden_layer_sizes": (4, 0)},
        {"activation": "swish"},
        {"solver": "lbfgs"},
        {"alpha": -1},
        {"batch_size": "all"},
        {"max_iter": 0},
        {"beta_1": 1},
        {"n_iter_no_change": 0},
        {"validation_fraction": 0, "early_stopping": True},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InvalidArgumentError, match=next(iter(settings))):
        MLPClassifier(**settings).fit(X, LABELS)


def test_a_fit_that_fails_says_why_and_leaves_no_model():
    model = MLPClassifier(tol=1).fit(X, LABELS)
    with pytest.raises(InvalidArgumentError, match="one class, 'a'"):
        model.fit(X, ["a"] * len(X))
    with pytest.raises(NonFiniteError, match="lower learning_rate_init"):
        model.set_params(learning_rate_init=1e30).fit(X, LABELS)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_divergence_is_named_when_it_first_shows_in_the_held_out_rows():
    model = MLPRegressor(solver="sgd", learning_rate_init=10, early_stopping=True, random_state=0)
    with pytest.raises(NonFiniteError, match="lower learning_rate_init"):
        model.fit(X * 1e8, X[:, 0] * 1e8)


@pytest.mark.parametrize(
    "settings",
    [{"hidden_layer_sizes": (3000, 3000)}, {"hidden_layer_sizes": 9000, "batch_size": 6000}],
)
def test_a_fit_that_cannot_fit_in_memory_is_refused_at_once(monkeypatch, settings):
    monkeypatch.setattr(_memory, "available", lambda: 2**27)
    monkeypatch.delattr("numflow.tabular.perceptron.initial_weights")
    with pytest.raises(ResourceExhaustedError, match=f"GiB.*{[*settings][-1]}"):
        MLPClassifier(**settings).fit(np.tile(X, (50, 1)), np.tile(LABELS, 50))

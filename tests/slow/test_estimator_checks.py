"""scikit-learn's own checks, a parallel search, and its perceptrons as the reference."""

import numpy as np
import pytest
from sklearn import datasets, neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from numflow import estimators
from numflow.estimators import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks([MLPClassifier(), MLPRegressor()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_parallel_search_gives_what_a_serial_one_does():
    X, y = datasets.load_iris(return_X_y=True)
    pipeline = make_pipeline(StandardScaler(), MLPClassifier(random_state=0))
    grid = {"mlpclassifier__learning_rate_init": [1e-6, 1e-2]}
    serial, parallel = (GridSearchCV(pipeline, grid, n_jobs=n, cv=3).fit(X, y) for n in (1, 2))
    assert parallel.best_score_ == serial.best_score_ > 0.9
    assert parallel.best_params_ == {"mlpclassifier__learning_rate_init": 1e-2}


@pytest.mark.parametrize(
    ("kind", "targets", "settings"),
    [
        ("MLPClassifier", lambda X: X[:, 0] > 0, {"activation": "logistic"}),
        ("MLPClassifier", lambda X: X.argmax(1), {"activation": "tanh", "solver": "sgd"}),
        ("MLPRegressor", lambda X: X[:, 0], {"hidden_layer_sizes": (5, 4)}),
        ("MLPRegressor", lambda X: X[:, :2], {"activation": "identity", "solver": "sgd"}),
    ],
)
def test_without_shuffling_it_follows_scikit_learn(kind, targets, settings):
    X = np.random.default_rng(0).standard_normal((50, 4))
    settings |= {"shuffle": False, "random_state": 0, "batch_size": 16, "alpha": 0.1, "tol": 3e-3}
    ours = getattr(estimators, kind)(**settings).fit(X, targets(X))
    theirs = getattr(neural_network, kind)(nesterovs_momentum=False, **settings).fit(X, targets(X))
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, 5e-3)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=0.02)

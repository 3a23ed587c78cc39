import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numflow_dtw import soft_dtw

import numflow as nf
from numflow.testing import check_gradients

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 4, 2)), RANDOM.standard_normal((2, 3, 2))


def costs_of_all_alignments(x, y):
    if not len(x) or not len(y):
        return [] if len(x) or len(y) else [0]
    rests = (x[1:], y), (x, y[1:]), (x[1:], y[1:])
    first = np.sum((x[0] - y[0]) ** 2)
    return [first + cost for rest in rests for cost in costs_of_all_alignments(*rest)]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("gamma", [1e-4, 1, 10])
def test_it_is_the_soft_minimum_over_every_alignment(dtype, gamma):
    with nf.Graph() as graph:
        x, y = (nf.placeholder(dtype, (None, None, 2)) for _ in range(2))
        loss = soft_dtw(x, y, gamma=gamma)
    with nf.Session(graph) as session:
        for n, m in (4, 3), (1, 3), (1, 1):
            found = session.run(loss, {x: X[:, :n], y: Y[:, :m]})
            costs = np.array(list(map(costs_of_all_alignments, X[:, :n], Y[:, :m])))
            assert found.dtype == dtype
            assert found == pytest.approx(-gamma * np.logaddexp.reduce(-costs / gamma, 1), 1e-5)
        with pytest.raises(nf.errors.InvalidArgumentError, match="out of range"):
            session.run(loss, {x: X[:, :0], y: Y})


def test_its_gradient_matches_differences_and_a_second_is_an_error():
    check_gradients(lambda x, y: soft_dtw(x, y, gamma=0.5), X, Y)
    with pytest.raises(nf.errors.InvalidArgumentError, match="has no gradient"):
        check_gradients(soft_dtw, X, Y, order=2)


def test_bad_arguments_are_refused():
    for arguments, gamma, message in ((X, Y), 0, "gamma"), ((X[0], Y), 1, "not 2 and 3 axes"):
        with nf.Graph(), pytest.raises(nf.errors.InvalidArgumentError, match=message):
            soft_dtw(*arguments, gamma=gamma)


def test_it_is_a_plugin_that_loads_without_numba_and_its_readme_runs():
    [entry] = importlib.metadata.entry_points(group="numflow", name="dtw")
    readme = (Path(__file__).parent.parent / "README.md").read_text()
    code = f"import sys, {entry.module}\nassert 'numba' not in sys.modules\n"
    code += re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    code += "nf.MonitoredSession(graph).close()"
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True, timeout=300)

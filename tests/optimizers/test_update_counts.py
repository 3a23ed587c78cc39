"""Adam counts each variable's updates apart, and checkpoints hold the counts by name."""

import numpy as np
import pytest
import safetensors.numpy
from support import ROOT, calls_of, classifier, plan_for

import numflow as nf
from numflow.optimizers import Accumulate, Adam, AdamW


def pair():
    """Two variables whose gradients are 1, so that each update of Adam(1.0) moves them by 1."""
    a, b = nf.Variable(0.0, "a"), nf.Variable(0.0, "b")
    return a, b, a + b


@pytest.mark.parametrize("both_first", [False, True])
@pytest.mark.parametrize(
    "make", [lambda: Adam(1.0), lambda: Accumulate(AdamW(1.0, weight_decay=0), 2)]
)
def test_a_variable_that_is_unfrozen_late_starts_its_own_count(graph, make, both_first):
    (a, b, loss), optimizer = pair(), make()
    both = optimizer.minimize(loss) if both_first else None
    one = optimizer.minimize(loss, [a])
    with nf.Session(graph) as session:
        session.loop(one, 3000)
        session.loop(both or optimizer.minimize(loss), 10)
        assert session.get([a, b]) == pytest.approx([-3010, -10], rel=1e-4)


def test_counts_follow_their_variables_into_a_graph_that_groups_them_otherwise(tmp_path):
    path = tmp_path / "checkpoint.safetensors"
    with nf.Graph(seed=0) as graph:
        a, _, loss = pair()
        one = Adam(1.0).minimize(loss, [a])
    with nf.Session(graph) as session:
        session.loop(one, 3000)
        session.save(path)
    for order, moves in ((1, 0), [-3010, -10]), ((0, 1), [-3020, -20]):
        with nf.Graph(seed=0) as graph:
            *variables, loss = pair()
            both = Adam(1.0).minimize(loss, [variables[i] for i in order])
        with nf.Session(graph) as session:
            assert session.restore(path, strict=order == (0, 1)).unused == []
            session.loop(both, 10)
            assert session.get(variables) == pytest.approx(moves, rel=1e-4)
            session.save(path)
    stored = safetensors.numpy.load_file(path)
    assert (stored["adam/a/step"], stored["adam/b/step"]) == (3020, 20)


def test_a_checkpoint_of_version_1_gives_each_variable_the_shared_count():
    with nf.Session(classifier().graph) as session:
        assert session.restore(ROOT / "tests/goldens/checkpoint_v1.safetensors") == ([], [])
        assert session.get("adam/steps").tolist() == [10] * 4


def test_a_variable_adds_one_kernel_to_the_step():
    def kernels(count):
        with nf.Graph():
            variables = [nf.Variable(np.zeros(3, "float32")) for _ in range(count)]
            return len(calls_of(plan_for(Adam(1.0).apply_gradients([(w, w) for w in variables]))))

    assert [kernels(2), kernels(9)] == [4 + 2, 4 + 9]

"""`x[...]` with several arrays, and the advice that errors of ops give."""

import numpy as np
import pytest
from support import compute

import numflow as nf
from numflow.errors import InvalidArgumentError

A, B = np.array([1, -1, 0]), np.array([[2], [0]])
INDICES = [
    np.s_[A, A],
    np.s_[:, A, B],
    np.s_[A, :, B],
    np.s_[0, :, A],
    np.s_[1:, A, 1, B],
    np.s_[:, A, ..., B, 0],
    np.s_[None, A, None, A, ::2],
    np.s_[..., [0, 1], range(2)],
    np.s_[[], []],
]


def test_arrays_of_indices_give_numpys_result():
    x = np.arange(120, dtype="float32").reshape(2, 3, 4, 5)
    for index, found in zip(INDICES, compute(lambda x: [x[i] for i in INDICES], x), strict=True):
        np.testing.assert_array_equal(found, x[index], strict=True)


def test_picking_one_entry_of_each_row_with_run_time_sizes(graph):
    logp, actions = nf.placeholder("float32", [None, None]), nf.placeholder("int32", [None])
    picked = logp[np.arange(4), actions]
    fetches, table = [picked, *nf.gradients(picked, [logp])], np.arange(12).reshape(4, 3)
    with nf.Session(graph) as session:
        found, gradient = session.run(fetches, {logp: table, actions: [2, 0, -1, 1]})
        assert found.tolist() == [2, 3, 8, 10]
        assert gradient.tolist() == np.eye(3)[[2, 0, 2, 1]].tolist()
        with pytest.raises(InvalidArgumentError, match=r"index 3.*axis 1 of size 3"):
            session.run(picked, {logp: table, actions: [3, 0, 0, 0]})


def test_the_advice_for_a_mask_gives_what_numpy_does():
    array = np.arange(6, dtype="float32").reshape(2, 3)
    mask = array % 2 == 1

    def advised(x, chosen):
        with pytest.raises(InvalidArgumentError, match=r"nf\.nonzero.*nf\.where.*nf\.sum\(mask\)"):
            x[chosen]
        return x[mask], nf.sum(nf.where(chosen, x, 0)) / nf.sum(chosen)

    elements, mean = compute(advised, array, mask)
    assert (elements.tolist(), mean) == (array[mask].tolist(), array[mask].mean())


def test_the_advice_to_stop_the_gradient_works_on_either_side_of_an_op(graph):
    op, x = nf.custom_op(lambda x: x), nf.constant(1.0)
    with pytest.raises(InvalidArgumentError, match=r"nf\.stop_gradient"):
        nf.gradients(op(x), [x])
    for y in op(nf.stop_gradient(x)), nf.stop_gradient(op(x)):
        assert nf.gradients(y, [x]) == [None]

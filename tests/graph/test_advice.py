"""Following the advice of an error gives the result that was meant."""

import numpy as np
import pytest

import numflow as nf
from numflow.errors import InvalidArgumentError


def test_the_advice_for_an_integer_attention_mask_covers_both_meanings(graph):
    query, values = nf.ones((2, 1)), nf.constant([[10.0], [20.0]])
    allowed, added = (nf.constant([row] * 2) for row in ([1, 0], [0, -10000]))
    with pytest.raises(InvalidArgumentError, match=r"`mask != 0`.*`mask.astype\('float32'\)`"):
        nf.nn.dot_product_attention(query, query, values, mask=added)
    masks = allowed != 0, added.astype("float32")
    with nf.Session(graph) as session:
        results = session.run(
            [nf.nn.dot_product_attention(query, query, values, mask=mask) for mask in masks]
        )
    assert np.ravel(results).tolist() == [10] * 4


def test_the_advice_for_python_and_numpy_functions_keeps_the_work_in_the_graph(graph):
    w = nf.Variable([-1.0, 4.0])
    with pytest.raises(TypeError, match=r"&, \| and ~"):
        _ = w > 0 and w < 9
    with pytest.raises(TypeError, match=r"nf\.mean"):
        np.mean(w)
    [slope] = nf.gradients(nf.mean(nf.where((w > 0) & (w < 9), w, 0)), [w])
    with nf.Session(graph) as session:
        assert session.run(slope).tolist() == [0, 0.5]

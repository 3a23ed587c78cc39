"""The base class of layers: where weights may be made, and freezing them."""

import pytest

import numflow as nf
from numflow import nn
from numflow.errors import InvalidArgumentError


class Calling(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.Dense(2)(x),
        lambda x: nn.Sequential(nn.MultiHeadAttention(1))(x),
        lambda x: x * nf.Variable(1.0),
        lambda x: nf.scan(lambda c, row: (c, nn.Dense(2)(row)), None, x)[1],
    ],
)
@pytest.mark.parametrize("outer", [Calling, nn.Sequential])
def test_weights_made_in_a_call_are_refused(graph, outer, function):
    with pytest.raises(InvalidArgumentError, match=r"new weights; make it in __init__\(\) or bu"):
        outer(function)(nf.ones((3, 2)))


def test_layers_may_be_made_in_build_in_a_scan_and_without_weights(graph):
    x = nf.ones((3, 2))
    model = nn.Sequential(nn.MultiHeadAttention(1), Calling(lambda x: nn.Flatten()(x)))
    model(model(x))
    nf.scan(lambda c, row: (c, nn.Dense(2)(row)), None, x)
    assert (len(model.variables), len(graph.variables)) == (4, 7)


def test_a_layer_unfrozen_within_a_frozen_one_stays_so(graph):
    model = nn.Sequential(nn.MultiHeadAttention(1), head := nn.Dense(2))
    model.trainable = False
    head.trainable = True
    model(model(nf.ones((3, 2))))
    assert [v.name for v in model.trainable_variables] == [v.name for v in head.variables]
    model.trainable = True
    assert len(model.trainable_variables) == 6

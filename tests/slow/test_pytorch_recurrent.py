"""GRU and LSTM against PyTorch's, from equal weights."""

import numpy as np
import pytest
import torch
from torch.nn.utils import rnn

import numflow as nf

BATCH, TIME, FEATURES, UNITS = 5, 7, 3, 6
ROLES = {
    "weights": "weight_ih",
    "recurrent_weights": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
}


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
@pytest.mark.parametrize(
    ("dtype", "use_bias", "lengths"),
    [("float32", True, None), ("float64", True, [7, 1, 4, 7, 2]), ("float64", False, None)],
)
def test_outputs_states_and_gradients_agree_in_both_directions(rng, kind, dtype, use_bias, lengths):
    def normal(*shape):
        return rng.standard_normal(shape).astype(dtype)

    torch.manual_seed(0)
    options = {"bias": use_bias, "batch_first": True, "bidirectional": True}
    peer = getattr(torch.nn, kind)(FEATURES, UNITS, dtype=getattr(torch, dtype), **options)
    arrays = [normal(BATCH, TIME, FEATURES), *(normal(2, BATCH, UNITS) for _ in kind[2:])]
    x, *first = given = [torch.tensor(array, requires_grad=True) for array in arrays]
    if lengths:
        x = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, last = peer(x, tuple(first) if kind == "LSTM" else first[0])
    y = rnn.pad_packed_sequence(y, batch_first=True)[0] if lengths else y
    theirs = [y, *(last if kind == "LSTM" else [last])]
    projections = [normal(*result.shape) for result in theirs]
    sum((t * torch.tensor(p)).sum() for t, p in zip(theirs, projections, strict=True)).backward()

    with nf.Graph() as graph:
        inputs = [nf.placeholder(dtype, (None, None, FEATURES))]
        inputs += [nf.placeholder(dtype, (2, None, UNITS)) for _ in first]
        ys, lasts, parameters = [], [], {}
        for side, suffix in enumerate(["_l0", "_l0_reverse"]):
            options = {"return_sequences": True, "return_state": True, "reverse": bool(side)}
            layer = getattr(nf.nn, kind)(UNITS, use_bias=use_bias, dtype=dtype, **options)
            state = [part[side] for part in inputs[1:]]
            y, last = layer(inputs[0], state=state if kind == "LSTM" else state[0], lengths=lengths)
            ys.append(y)
            lasts.append(last if kind == "LSTM" else [last])
            for variable in layer.variables:
                parameters[variable] = getattr(peer, ROLES[variable.name.split("/")[1]] + suffix)
        ours = [
            nf.concatenate(ys, 2),
            *(nf.concatenate([a[None], b[None]]) for a, b in zip(*lasts, strict=True)),
        ]
        loss = sum(nf.sum(t * p) for t, p in zip(ours, projections, strict=True))
        ours += nf.gradients(loss, [*inputs, *parameters])
    assert len(parameters) == len(list(peer.parameters()))
    theirs += [*(x.grad for x in given), *(p.grad.t() for p in parameters.values())]
    with nf.Session(graph) as session:
        session.set({v: p.detach().t().numpy() for v, p in parameters.items()})
        found = session.run(ours, dict(zip(inputs, arrays, strict=True)))
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    for actual, expected in zip(found, theirs, strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=tolerance, atol=tolerance)

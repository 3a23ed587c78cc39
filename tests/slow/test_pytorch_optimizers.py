"""Twenty steps of every optimizer and schedule against PyTorch's, from equal weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import optim

import numflow as nf

STEPS, ROWS = 20, 30
ours = nf.optimizers

OPTIMIZERS = {
    "sgd": (lambda **k: ours.SGD(0.1, **k), lambda p: optim.SGD(p, 0.1)),
    "momentum": (lambda **k: ours.SGD(0.1, 0.9, **k), lambda p: optim.SGD(p, 0.1, 0.9)),
    "adam": (
        lambda **k: ours.Adam(0.01, 0.8, 0.9, 1e-4, **k),
        lambda p: optim.Adam(p, 0.01, (0.8, 0.9), 1e-4),
    ),
    "adamw": (lambda **k: ours.AdamW(0.01, **k), lambda p: optim.AdamW(p, 0.01)),
    "adamw of matrices": (
        lambda **k: ours.AdamW(0.01, weight_decay=0.5, decays=lambda w: w.ndim > 1, **k),
        lambda p: optim.AdamW(
            [{"params": p[:2], "weight_decay": 0.5}, {"params": p[2:]}], 0.01, weight_decay=0
        ),
    ),
    "rmsprop": (lambda **k: ours.RMSProp(0.01, **k), lambda p: optim.RMSprop(p, 0.01)),
    "centered rmsprop": (
        lambda **k: ours.RMSProp(0.01, decay=0.9, eps=1e-4, momentum=0.5, centered=True, **k),
        lambda p: optim.RMSprop(p, 0.01, 0.9, 1e-4, momentum=0.5, centered=True),
    ),
    "adagrad": (lambda **k: ours.Adagrad(0.1, **k), lambda p: optim.Adagrad(p, 0.1)),
    "adagrad with a start": (
        lambda **k: ours.Adagrad(0.1, initial_sum=0.1, eps=1e-3, **k),
        lambda p: optim.Adagrad(p, 0.1, initial_accumulator_value=0.1, eps=1e-3),
    ),
}


def compare(optimizer, make_theirs, dtype, *, sparse=False, schedule=None):
    """Trains an embedding and a dense layer. With `sparse`, only the embedding."""
    random = np.random.default_rng(0)
    start = [random.standard_normal(shape).astype(dtype) for shape in ((ROWS, 6), (6, 4), (4,))]
    ids, labels = random.integers(0, ROWS, (STEPS, 16)), random.integers(0, 4, (STEPS, 16))

    with nf.Graph() as graph:
        x, y = nf.data.Dataset((ids, labels)).next()
        table = nf.nn.Embedding(ROWS, 6, sparse=sparse, weight_initializer=start[0], dtype=dtype)
        dense = nf.nn.Dense(4, weight_initializer=start[1], bias_initializer=start[2], dtype=dtype)
        loss = nf.mean(nf.nn.softmax_cross_entropy(dense(nf.tanh(table(x))), y))
        train = optimizer.minimize(loss, table.variables if sparse else None)
    with nf.Session(graph) as session:
        assert session.loop(train) == STEPS
        actual = session.get(table.variables + dense.variables)

    parameters = [torch.tensor(array, requires_grad=True) for array in start]
    theirs = make_theirs(parameters[:1] if sparse else parameters)
    scheduler = schedule and schedule(theirs)
    for x, y in zip(torch.tensor(ids), torch.tensor(labels), strict=True):
        theirs.zero_grad()
        rows = torch.nn.functional.embedding(x, parameters[0], sparse=sparse)
        logits = rows.tanh() @ parameters[1] + parameters[2]
        torch.nn.functional.cross_entropy(logits, y).backward()
        if optimizer.clip_norm:
            assert torch.nn.utils.clip_grad_norm_(parameters, optimizer.clip_norm) > 0.1
        theirs.step()
        if scheduler:
            scheduler.step()

    # PyTorch's clipping adds 1e-6 to the norm.
    tolerance = 2e-5 if dtype == "float32" or optimizer.clip_norm else 1e-9
    assert np.abs(actual[0] - start[0]).max() > 100 * tolerance
    for found, expected in zip(actual, parameters, strict=True):
        np.testing.assert_allclose(found, expected.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, clip_norm, dtype):
    make_ours, make_theirs = OPTIMIZERS[name]
    compare(make_ours(clip_norm=clip_norm), make_theirs, dtype)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_sparse_optimizer(name):
    make_ours, make_theirs = OPTIMIZERS[name]
    if name == "adam":  # SparseAdam adds eps before the bias correction, so it must not matter.
        make_ours, make_theirs = (
            lambda: ours.Adam(0.01, eps=1e-20),
            lambda p: optim.SparseAdam(p, 0.01, eps=1e-20),
        )
    compare(make_ours(), make_theirs, "float64", sparse=True)


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon(nesterov, monkeypatch):
    """PyTorch's Muon takes only the matrix, and iterates in bfloat16 unless that is disabled."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)

    def make_theirs(p):
        muon = optim.Muon(p[1:2], 0.01, 0.2, nesterov=nesterov, adjust_lr_fn="match_rms_adamw")
        both = muon, optim.AdamW(p[::2], 0.01, weight_decay=0.2)
        return SimpleNamespace(
            zero_grad=lambda: [x.zero_grad() for x in both], step=lambda: [x.step() for x in both]
        )

    compare(ours.Muon(0.01, nesterov=nesterov, weight_decay=0.2), make_theirs, "float64")


rates = optim.lr_scheduler
SCHEDULES = {
    "cosine": (
        ours.cosine_decay(0.1, STEPS, final=0.01),
        lambda o: rates.CosineAnnealingLR(o, STEPS, 0.01),
    ),
    "linear": (ours.linear_decay(0.1, 15, final=0.02), lambda o: rates.LinearLR(o, 1, 0.2, 15)),
    "step": (ours.step_decay(0.1, 6, factor=0.5), lambda o: rates.StepLR(o, 6, 0.5)),
    "warm-up": (
        ours.warmup(ours.cosine_decay(0.1, 15), 5),
        lambda o: rates.SequentialLR(
            o, [rates.LinearLR(o, 0.2, 1, 4), rates.CosineAnnealingLR(o, 15)], [5]
        ),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(name):
    rate, schedule = SCHEDULES[name]
    compare(ours.SGD(rate), lambda p: optim.SGD(p, 0.1), "float64", schedule=schedule)

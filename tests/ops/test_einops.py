"""einops on tensors, against einops on NumPy's arrays."""

import numpy as np
import pytest
from support import assert_close, evaluate, run_python

import numflow as nf

einops = pytest.importorskip("einops")
pytest.importorskip("einops.array_api")

X = np.arange(48.0).reshape(4, 2, 6)


def formulas(e, x, n):
    packed, sizes = e.pack([x, x[:, 0], x[:, 0, 0]], "b *")
    made = [
        e.rearrange(x, "b t (h d) -> (b h) t d", h=3),
        e.rearrange(x, "(a b) t d -> a (t b) d", b=2),
        e.rearrange(e.rearrange(x, "b t d -> (b t) d"), "(b t) d -> t b d", b=n),
        e.rearrange([x, x], "k b ... -> b (k ...)"),
        e.reduce(x, "b t (d 2) -> d t", "mean"),
        e.reduce(x, "b t d -> b 1", "max"),
        e.repeat(x, "b t d -> (b r) t k d", r=2, k=n),
        packed,
        *e.unpack(packed, sizes, "b *"),
    ]
    return made + ([e.einsum(x, x, "b i d, b j d -> b i j")] if e is einops else [])


@pytest.mark.parametrize(("module", "rows"), [(einops, 4), (einops, None), (einops.array_api, 4)])
def test_einops_builds_ops(module, rows):
    with nf.Graph():
        x = nf.placeholder("float64", [rows, 2, 6])
    made = formulas(module, x, nf.shape(x)[0])
    for actual, expected in zip(evaluate(made, {x: X}), formulas(module, X, 4), strict=True):
        assert_close(actual, expected)
    assert made[0].shape[1:] == (2, 2)


def test_einops_may_be_imported_after_numflow():
    run_python("""
        import sys, numflow as nf
        assert "einops" not in sys.modules
        from einops import rearrange
        with nf.Graph():
            assert rearrange(nf.zeros((2, 3)), "a b -> (b a)").shape == (6,)
    """)

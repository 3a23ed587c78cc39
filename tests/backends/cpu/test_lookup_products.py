"""Products of rows of a small table, which the CPU takes with the table itself."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_identical, evaluate

import numflow as nf

IDS = np.random.default_rng(0).integers(0, 4, (3, 7))  # The table's last row is never used.


@pytest.fixture
def model(graph, rng):
    values = [rng.standard_normal(shape) for shape in ((5, 64), (64, 3), (64, 3))]
    values[0][-1] = np.nan
    table, u, v = variables = [nf.Variable(value) for value in values]
    ids = nf.placeholder("int64", (None, 7))
    x = table[ids]
    by_time = nf.swapaxes(x, 0, 1)
    y = nf.tanh(by_time @ u) * (by_time @ v)
    return ids, x, [y, *nf.gradients(y, variables)], dict(zip(variables, values, strict=True))


def test_no_product_is_as_long_as_the_lookups_and_the_results_agree(graph, model):
    ids, x, results, values = model
    with nf.Session(graph) as session:
        lines = session.explain(fetches=results).splitlines()
        read = [after for line, after in itertools.pairwise(lines) if " matmul " in line]
        assert len(read) == 6
        assert not any("None" in line for line in read)
        for given in IDS, IDS[:0]:
            found = session.run(results, {ids: given})
            for ours, wanted in zip(found, evaluate(results, values | {ids: given}), strict=True):
                assert np.isfinite(ours).all()
                assert_close(ours, wanted, ulps=4096)
        [dx] = nf.gradients(results[0], [x])
        more = session.run([*results, x, dx], {ids: IDS})
        assert_identical(more[:-2], session.run(results, {ids: IDS}))
        with pytest.raises(nf.errors.InvalidArgumentError, match="out of range"):
            session.run(results[2], {ids: IDS + 2})


def test_the_looked_up_rows_can_be_fed(graph, model, rng):
    _, x, (y, _, du, _), values = model
    fed = {x: rng.standard_normal((3, 7, 64))}
    with nf.Session(graph) as session:
        for ours, wanted in zip(
            session.run([y, du], fed), evaluate([y, du], values | fed), strict=True
        ):
            assert_close(ours, wanted, ulps=4096)

"""numflow.testing: each check must fail for the fault that it is there to find."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import compute, run_python

import numflow as nf
from numflow.testing import arrays, check_gradients, shapes


@given(st.sampled_from(["float32", "uint8", "bool"]), shapes(), st.data())
def test_arrays_can_be_fed(dtype, shape, data):
    array = data.draw(arrays(dtype, shape))
    assert (array.dtype, array.shape) == (dtype, shape)
    assert np.all(abs(array.astype(float)) <= 100)
    np.testing.assert_array_equal(compute(nf.identity, array), array)


def test_check_gradients(rng):
    x = rng.standard_normal(3)
    check_gradients(lambda x, i: nf.take(x * x * nf.random.uniform([3]), i), x, [2, 0], order=2)
    with pytest.raises(AssertionError, match=r"order 1 for input 0 at \[\d\]"):
        check_gradients(lambda x: x * nf.stop_gradient(x), x)

    def right_only_once(x):
        return nf.stop_gradient(x * x) + nf.stop_gradient(2 * x) * (x - nf.stop_gradient(x))

    check_gradients(right_only_once, x)
    with pytest.raises(AssertionError, match="order 2"):
        check_gradients(right_only_once, x, order=2)


def test_the_pytest_plugin_gives_fixtures_and_needs_no_hypothesis(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import numflow as nf\n"
        "def test_it(numflow_session):\n    assert numflow_session.get(nf.Variable(3)) == 3\n"
    )
    script = f"""
        import sys, pytest
        sys.modules["hypothesis"] = None
        sys.exit(pytest.main(["-p", "numflow", {str(tmp_path)!r}]))
    """
    assert "1 passed" in run_python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).out

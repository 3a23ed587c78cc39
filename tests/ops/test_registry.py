"""Every op against its NumPy reference, and every gradient against finite differences."""

import gpus
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES, Case, allowed_ulps
from support import assert_close, evaluate, examples, run_poisoned

import numflow as nf
from numflow.graph import build
from numflow.graph.op import REGISTRY, Kind
from numflow.graph.walk import ancestors
from numflow.ops import onnx

PURE = sorted(name for name, op in REGISTRY.items() if op.reference)
DIFFERENTIABLE = [name for name in PURE if REGISTRY[name].grad]


def test_every_op_has_a_case():
    assert set(CASES) == set(PURE), "Each op needs a case in tests/op_cases/."


def test_every_stored_op_that_computes_has_a_reference():
    """The others stand for feeds, state or a loop, or pass their first input on."""
    for op in REGISTRY.values():
        is_structure = op.kind in (Kind.SOURCE, Kind.EFFECT, Kind.LOOP)
        computes = not is_structure and op.onnx is not onnx.first_operand
        assert op.reference or not (op.dtypes and computes), op


def check_op(name, case, device, run):
    with nf.Graph() as graph:
        y = CASES[name](case)
    assert REGISTRY[name] in {node.op for node in ancestors([y])}
    for node in ancestors([y]):
        if node.op.dtypes:
            build.check(node.op, node.inputs, node.dtype, node.attrs)
    with nf.Session(graph, device=device) as session:
        actual = run(session, y, case.feeds)
    [expected] = evaluate([y], case.feeds)
    assert_close(actual, expected, ulps=allowed_ulps(name, expected))
    assert all(size in (None, found) for size, found in zip(y.shape, actual.shape, strict=True))


@pytest.mark.parametrize("name", PURE)
@given(data=st.data())
def test_op_matches_its_reference(name, data):
    check_op(name, Case(data.draw), "cpu", run_poisoned)


class SmallCase(Case):
    def size(self, least=0):
        return max(self.draw(st.sampled_from([3, 1, 2, 0, 5])), least)


@pytest.mark.parametrize("engine", ["gpu"] if gpus.HAS_DRIVER else ["simulator", "host"])
@pytest.mark.parametrize("name", PURE)
def test_op_matches_its_reference_on_cuda(name, engine):
    """Nearly every example compiles a kernel, except on the simulator."""

    @examples(1 if gpus.IS_THOROUGH else 0.5 if engine == "simulator" else 0.17)
    @given(data=st.data())
    def check(data):
        case = (SmallCase if engine == "simulator" else Case)(data.draw)
        check_op(name, case, "cuda", gpus.run_poisoned)

    with gpus.using(engine):
        check()


def check_gradient(session, y, feeds, random):
    """Compares the gradient of a random projection of `y` along a random direction of each input.

    Returns that gradient as one scalar, so that it can be checked in turn.
    """
    projected = nf.sum(y * random.standard_normal(session.run(y, feeds).shape))
    inputs = [x for x in feeds if x.dtype.kind == "f"]
    slopes = []
    for x, gradient in zip(inputs, nf.gradients(projected, inputs), strict=True):
        direction = random.standard_normal(feeds[x].shape)
        step = 1e-3 if any(node.op.name == "cast" for node in ancestors([y])) else 1e-6
        up, down = (
            evaluate([projected], feeds | {x: feeds[x] + sign * step * direction})[0]
            for sign in (1, -1)
        )
        slope = 0
        if gradient is not None:
            assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
            slopes.append(nf.sum(gradient * direction))
            slope = run_poisoned(session, slopes[-1], feeds)
        assert slope == pytest.approx((up - down) / (2 * step), rel=100 * step, abs=step)
    return sum(slopes)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@examples(0.34)
@given(data=st.data())
def test_first_and_second_gradients_match_finite_differences(name, data):
    case = Case(data.draw, smooth=True)
    with nf.Graph() as graph:
        y = nf.sin(CASES[name](case))  # So that linear ops have a second gradient too.
    with nf.Session(graph) as session:
        slope = check_gradient(session, y, case.feeds, case.random)
        check_gradient(session, slope, case.feeds, case.random)

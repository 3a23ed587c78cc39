"""The first checks of the hardware report: the main job and every primitive, on both devices."""

import gpus
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES, Case, allowed_ulps
from support import accuracy_in, assert_close, examples

import numflow as nf
from numflow.cli.main import main

device = gpus.fixture("host")


def test_the_command_trains_digits_as_on_the_cpu(device, capsys):
    accuracies, epochs = [], [] if gpus.HAS_DRIVER else ["--epochs", "10"]
    for name in "cuda", "cpu":
        assert main(["train", "digits", "--device", name, *epochs]) == 0
        accuracies.append(accuracy_in(capsys.readouterr().out))
    assert accuracies[0] > 90
    assert accuracies[0] == pytest.approx(accuracies[1], abs=1)


@pytest.mark.parametrize("name", sorted(CASES))
def test_op_matches_the_cpu(device, name):
    @examples(0.5)
    @given(data=st.data())
    def check(data):
        case = Case(data.draw)
        with nf.Graph() as graph:
            y = CASES[name](case)
        with nf.Session(graph, device="cuda") as gpu, nf.Session(graph) as cpu:
            actual, expected = gpus.run_poisoned(gpu, y, case.feeds), cpu.run(y, case.feeds)
        # The registry's tests allow each device half of this, against NumPy.
        assert_close(actual, expected, ulps=2 * allowed_ulps(name, expected))

    check()

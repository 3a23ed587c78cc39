"""The state machines pass our accumulators, and fail faulty ones."""

import pytest
import safetensors.numpy
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from support import examples

import numflow as nf
from numflow.testing import AccumulatorMachine, SparseAccumulatorMachine

pytestmark = pytest.mark.hypothesis
both = pytest.mark.parametrize(
    ("machine", "kind"),
    [(AccumulatorMachine, nf.Accumulator), (SparseAccumulatorMachine, nf.SparseAccumulator)],
    ids=["dense", "sparse"],
)


def through_safetensors(accumulator):
    dtype, shape, reduction_type = accumulator._settings
    restored = type(accumulator)(dtype, shape, reduction_type=reduction_type)
    restored._load_snapshot(safetensors.numpy.load(safetensors.numpy.save(accumulator._snapshot())))
    return restored


@both
@pytest.mark.parametrize("options", [{}, {"restore": through_safetensors}], ids=["pickle", "file"])
def test_accumulators_agree_with_the_model(machine, kind, options):
    run_state_machine_as_test(lambda: machine(kind, **options), settings=examples(3))


class GreaterForGreaterOrEqual:
    def apply_grad(self, *gradient, local_step, weight):
        return super().apply_grad(*gradient, local_step=local_step - 1, weight=weight)


class NoReset:
    """The counts are reset, but the first add does not overwrite the sum."""

    def _new_round(self):
        made = super()._new_round()
        add, result, left = made.add, made.result, vars(self).setdefault("left", [])

        def result_and_keep():
            left[:] = [(made.save(), made.shape)] if made.weight else []
            return result()

        def add_to_the_old(gradient, weight, *rest, **options):
            add(gradient, weight, *rest, **options)
            if weight and left and (old := left.pop())[1] == made.shape:
                total = made.weight
                made.merge(old[0], 0, 1.0)
                made.weight = total

        made.add, made.result = add_to_the_old, result_and_keep
        return made


class NoStepIncrement:
    def take_grad(self, num_required, timeout):
        result = super().take_grad(num_required, timeout)
        self.set_global_step(self.global_step - 1)
        return result


class DividingByNumRequired:
    def take_grad(self, num_required, timeout):
        held = self.num_accumulated()
        result = super().take_grad(num_required, timeout)
        if self._settings.reduction_type == "SUM" or held <= num_required:
            return result
        if isinstance(result, nf.IndexedSlices):
            return result._replace(values=result.values * (held / num_required))
        return result * (held / num_required)


@both
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (GreaterForGreaterOrEqual, "gave False at a lag of 0"),
        (NoReset, "Not equal to tolerance|other rows"),
        (NoStepIncrement, "step, held, dropped"),
        (DividingByNumRequired, "Not equal to tolerance"),
    ],
)
def test_a_fault_fails_the_machine(machine, kind, fault, symptom):
    faulty = type("Faulty", (fault, kind), {})
    unshrunk = settings(max_examples=600, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=symptom):
        run_state_machine_as_test(lambda: machine(faulty, restore=None), settings=unshrunk)

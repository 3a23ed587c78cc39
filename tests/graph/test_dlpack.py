"""Other libraries' arrays as feeds, variables and data."""

import importlib
import os

import gpus
import numpy as np
import pytest

import numflow as nf

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Foreign:
    """An array that offers DLPack alone. One "on a GPU" gives its data only as a copy."""

    def __init__(self, array, is_on_gpu=False):
        self._array, self._is_on_gpu = array, is_on_gpu

    def __dlpack_device__(self):
        return 2 if self._is_on_gpu else 1, 0

    def __dlpack__(self, *, dl_device=None, **options):
        if self._is_on_gpu and dl_device != (1, 0):
            raise BufferError("it is on a GPU")
        return self._array.__dlpack__(**options)


class Lazy(Foreign):
    """As PyTorch's tensor: DLPack drops its negative bit, and `__array__` refuses one."""

    def __init__(self, array, is_negated=False, gpu=None):
        super().__init__(array, gpu is not None)
        self._is_negated, self._gpu = is_negated, gpu

    def __dlpack__(self, **options):
        if self._gpu:
            raise BufferError("Can't export tensors on a different CUDA device index")
        return super().__dlpack__(**options)

    def __array__(self, dtype=None, copy=None):
        if self._is_on_gpu or self._is_negated:
            raise TypeError("Use Tensor.cpu() and Tensor.resolve_neg() first")
        return self._array

    def resolve_neg(self):
        return Lazy(-self._array, gpu=self._gpu) if self._is_negated else self

    def cpu(self):
        return Lazy(self._array, self._is_negated)


class Old(Foreign):
    """A GPU array from before DLPack could copy between devices."""

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None):
        raise BufferError("Unsupported device in DLTensor")

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


class OldCupy(Old):
    __cuda_array_interface__ = None

    def get(self):
        return self._array


def library(name):
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip(f"needs {name}")
    return importlib.import_module(name)


def from_torch(array):
    torch = library("torch")
    return torch.from_numpy(array).to("cuda" if torch.cuda.is_available() else "cpu")


MAKERS = {
    "DLPack alone": Foreign,
    "DLPack on a GPU": lambda array: Foreign(array, is_on_gpu=True),
    "a negative bit": lambda array: Lazy(-array, is_negated=True),
    "a negative bit on a GPU": lambda array: Lazy(-array, is_negated=True, gpu=0),
    "on a GPU that is not current": lambda array: Lazy(array, gpu=1),
    "an old CuPy": OldCupy,
    "PyTorch": from_torch,
    "JAX": lambda array: library("jax.numpy").asarray(array),
    "CuPy": lambda array: library("cupy").asarray(array),
}


@pytest.mark.filterwarnings("ignore:::(torch|jax|cupy)")
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * (gpus.HAS_DRIVER and gpus.HAS_EXTRA)])
@pytest.mark.parametrize("maker", MAKERS)
def test_an_array_can_be_a_feed_a_variable_and_data(graph, maker, device):
    array, make = np.arange(6, dtype="float32").reshape(2, 3), MAKERS[maker]
    x, w = nf.placeholder("float32", (None, 2)), nf.Variable(make(array))
    batch = nf.data.Dataset(make(array)).repeat().batch(2).next()
    with nf.Session(graph, device=device) as session:
        result = session.run(x @ w @ nf.transpose(batch), {x: make(array.T)})
        np.testing.assert_array_equal(result, array.T @ array @ array.T)
        session.set({w: make(array + 1)})
        np.testing.assert_array_equal(np.from_dlpack(session.get(w)), array + 1)


def test_dlpack_keeps_float64_and_a_constant_may_be_of_another_kind(graph):
    assert nf.constant(Foreign(np.ones(2))).dtype == "float64"
    assert nf.Session(graph).run(nf.constant(Foreign(np.ones(2)), "int32")).tolist() == [1, 1]


def test_a_function_sees_the_negative_bit():
    assert nf.function(lambda x: x + 0)(Lazy(np.full(1, 2, "float32"), is_negated=True)) == -2


def test_a_gpus_array_needs_no_device_argument_which_numpy_2_0_lacks(graph, monkeypatch):
    monkeypatch.setattr(np, "from_dlpack", lambda x, real=np.from_dlpack: real(x))
    assert nf.constant(Foreign(np.ones(2), is_on_gpu=True)).shape == (2,)


def test_a_gpus_array_that_cannot_be_copied_gives_every_reason(graph):
    with pytest.raises(nf.errors.InvalidArgumentError, match=r"DLPack: .*dl_device.*Implicit"):
        nf.constant(Old(np.ones(2)))


def test_a_mask_is_not_lost_inside_a_list(graph):
    row = np.ma.array([1.0, 2.0], mask=[False, True])
    for value in row, [row, row], ([[0.0, 1.0], row],):
        with pytest.raises(nf.errors.InvalidArgumentError, match="has masked entries"):
            nf.constant(value)
    assert nf.constant([row[:1], row[:1]]).shape == (2, 1)


def test_an_array_that_cannot_be_exported_is_a_named_error(graph):
    x = nf.placeholder("float32", (2,), name="x")
    with pytest.raises(nf.errors.InvalidArgumentError, match=r"'x' is not an array.*DLPack"):
        nf.Session(graph).run(x + 1, {x: Foreign(np.array(["a", "b"]))})


def test_pytorch_takes_results_without_a_copy_and_is_told_to_detach(graph):
    torch, x = library("torch"), nf.placeholder("float32", (2,))
    with nf.Session(graph) as session:
        result = session.run(x + 1, {x: torch.ones(2)})
        assert torch.from_dlpack(result).data_ptr() == result.ctypes.data
        with pytest.raises(nf.errors.InvalidArgumentError, match="detach"):
            session.run(x + 1, {x: torch.ones(2, requires_grad=True)})

"""PyTorch's tensors whose memory does not hold their values."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import numflow as nf

identity = nf.function(lambda x: x + 0)


def test_the_negative_bit_is_applied():
    assert identity(torch.tensor([1 + 2j]).conj().imag) == -2


def test_a_plain_tensor_is_read_in_place(graph):
    tensor = torch.zeros(2)
    row = nf.data.Dataset(tensor).batch(2).next()
    tensor += 1
    np.testing.assert_array_equal(nf.Session(graph).run(row), [1, 1])


def test_a_tensor_with_no_memory_or_a_conjugate_is_refused():
    with FakeTensorMode():
        fake = torch.ones(3)
    for tensor in fake, torch._efficientzerotensor(3), torch.tensor([1 + 2j]).conj():
        with pytest.raises(nf.errors.InvalidArgumentError, match="not an array of numbers"):
            identity(tensor)

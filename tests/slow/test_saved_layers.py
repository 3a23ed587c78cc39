"""Saved models of each kind of layer, which between them compile many kernels."""

import pytest
from models import MODELS, example, saved
from support import assert_identical

import numflow as nf


@pytest.mark.parametrize("model", MODELS)
def test_a_loaded_model_gives_the_same_bits(model, tmp_path):
    value = example(model)
    expected = saved(tmp_path / "model", model, value.dtype, MODELS[model][0], value)
    with nf.load(tmp_path / "model") as loaded:
        assert_identical(loaded(x=value).values(), expected.values())

import sys

import pytest
from support import ROOT, accuracy_in, output_of


@pytest.mark.parametrize(("script", "least"), [("fashion_mnist", 88), ("fashion_mnist_cnn", 91)])
def test_an_example_reaches_its_accuracy(script, least):
    assert accuracy_in(output_of(sys.executable, ROOT / "examples" / f"{script}.py")) >= least

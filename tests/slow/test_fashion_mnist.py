import sys

from support import ROOT, accuracy_in, output_of


def test_the_mlp_reaches_88_percent():
    assert accuracy_in(output_of(sys.executable, ROOT / "examples" / "fashion_mnist.py")) >= 88

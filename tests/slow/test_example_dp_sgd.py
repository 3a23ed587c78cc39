import re
import sys

from support import ROOT, accuracy_in, output_of


def test_the_private_classifier_is_accurate_within_its_budget():
    output = output_of(sys.executable, ROOT / "examples" / "dp_sgd.py", "0")
    assert accuracy_in(output) > 91
    assert 3.5 < float(re.search(r"Epsilon: ([\d.]+\d)", output)[1]) < 4

import re
import sys

import pytest
from support import ROOT, output_of


def test_the_physics_informed_example_finds_the_stiffness_and_the_motion():
    output = output_of(sys.executable, ROOT / "examples" / "pinn.py")
    _, early, stiffness, error = map(float, re.findall(r": ([\d.]+)", output))
    assert stiffness == pytest.approx(36, abs=0.005)
    assert error < min(2e-4, early / 20)

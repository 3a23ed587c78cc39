import re
import sys

from support import ROOT, output_of


def test_the_diffusion_example_draws_varied_digits_that_can_be_read():
    output = output_of(sys.executable, ROOT / "examples" / "diffusion.py")
    accuracy, variety = map(float, re.findall(r": ([\d.]+)%", output))
    assert accuracy > 90
    assert 60 < variety < 120

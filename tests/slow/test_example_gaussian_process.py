import re
import sys

from support import ROOT, output_of


def test_the_gaussian_process_finds_the_noise_and_the_idle_input_and_is_calibrated():
    output = output_of(sys.executable, ROOT / "examples" / "gaussian_process.py")
    fast, slow, idle, noise, error, covered = map(float, re.findall(r"\d+\.\d+", output))
    assert 2 * fast < slow < idle / 5
    assert 0.085 < noise < 0.115
    assert error < 0.12
    assert 92 < covered < 98

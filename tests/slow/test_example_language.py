"""The examples that take a minute or more, and need no other library."""

import re
import sys

from support import ROOT, output_of


def test_the_transformer_learns_a_file_and_a_finished_job_only_samples(tmp_path):
    (tmp_path / "text").write_text("déjà vu, " * 400, "utf-8")
    command = sys.executable, ROOT / "examples" / "char_transformer.py", "text", "--steps", "60"
    first, second = (output_of(*command, cwd=tmp_path) for _ in range(2))
    assert "Made 60 updates" in first
    assert float(re.search(r"held-out loss = (\S+)", first)[1]) < 0.1
    assert "Made 0 updates" in second
    assert second.count("déjà vu, ") > 30


def test_the_factorisation_comes_near_the_noise():
    output = output_of(sys.executable, ROOT / "examples" / "matrix_factorization.py")
    assert float(re.search(r"Held-out RMSE: ([\d.]+)", output)[1]) < 0.15

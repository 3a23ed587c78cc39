"""The examples, and the code in the docs."""

import re
import sys

import pytest
from support import ROOT, accuracy_in, output_of

BLOCKS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    code = "\n".join(BLOCKS[page])
    assert "assert " in code
    output_of(sys.executable, "-W", "error", "-c", code, cwd=tmp_path)


def test_the_digits_example_logs_and_reaches_96_percent():
    output = output_of(sys.executable, ROOT / "examples" / "digits.py")
    assert output.count("loss = ") == 9
    assert accuracy_in(output) >= 96


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()

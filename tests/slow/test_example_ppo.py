import re
import sys

from support import ROOT, output_of


def test_the_policy_learns_to_balance_the_pole():
    output = output_of(sys.executable, ROOT / "examples" / "ppo.py")
    before, after = map(int, re.findall(r": (\d+) steps", output))
    assert before < 200
    assert after >= 475

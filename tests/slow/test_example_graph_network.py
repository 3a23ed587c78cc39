import re
import sys

from support import ROOT, output_of


def test_the_graph_network_beats_the_features_alone():
    output = output_of(sys.executable, ROOT / "examples" / "graph_network.py")
    alone, with_graph = map(float, re.findall(r": ([\d.]+)%", output))
    assert alone < 55
    assert with_graph > 88

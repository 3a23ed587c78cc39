"""The stored format of each op, which is derived from its record, against a snapshot.

Saved models depend on every line of the snapshot, so a line may be added or widened, but never
removed or narrowed. To write it again: `python tests/saved/test_op_signatures.py`.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numflow  # noqa: F401  It defines the ops.
from numflow.graph.op import DTYPE_SETS, REGISTRY, Effect
from numflow.graph.shapes import Mismatch

SNAPSHOT = Path(__file__).parent.parent / "goldens" / "op_signatures.txt"
# Each attribute's parser is tried on these values, for inputs with 3, 2 and 1 axes.
INPUTS = [SimpleNamespace(ndim=ndim) for ndim in (3, 2, 1)]
PROBES = [None, True, 0.5, "a", "{value}", "{value.real}", -1, 0, 1, 2, 3, 1024, 1025, 2**40 + 1]
PROBES += [[], [-1], [-2], [1], [0, 2], [2, 0], [2, 0, 1], [1, 2], [2**16 + 1], [[0, 1]], [[0, -1]]]
PROBES += [[[None, 5, -1]], [[0, 5, 0]], [[[None, 5, 2]]], [[2, 1, 1]]]


def accepted(parse):
    for probe in PROBES:
        try:
            parse(probe, INPUTS)
        except (Mismatch, TypeError, ValueError):
            continue
        yield json.dumps(probe, separators=(",", ":"))


def signatures():
    for name, dtypes in DTYPE_SETS.items():
        yield f"dtypes {name}: {' '.join(map(str, dtypes))}\n"
    for name, op in sorted(REGISTRY.items()):
        if op.dtypes is not None:
            controls = ", with control inputs" if op.effect is Effect.ORDER else ""
            yield f"op {name}: {op.dtypes}{controls}\n"
            for key, parse in sorted(op.attributes.items()):
                yield f"    {key} takes {' '.join(accepted(parse))}\n"


def test_the_stored_format_of_every_op_is_as_pinned():
    advice = "If the format only grew, pin it: python tests/saved/test_op_signatures.py"
    assert "".join(signatures()) == SNAPSHOT.read_text(), advice


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(signatures()))

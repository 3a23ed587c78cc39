"""The documented API is a promise: api.txt holds the signatures that docs/api.md shows.

After changing the API, run this file as a script to write the list again. A signature may go or
change only if CHANGELOG.md names it.
"""

import re
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SNAPSHOT = Path(__file__).with_name("api.txt")
_MODULE_LEVEL = 2  # Of a heading in the reference.


def documented():
    entries = runpy.run_path(ROOT / "docs" / "make_api.py")["entries"]
    return [heading for level, heading, _ in entries() if level > _MODULE_LEVEL]


def unannounced(old, new, changelog):
    """The signatures of `old` that `new` lacks, and whose names the changelog has in no code."""
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", changelog))))
    gone = [line for line in old if line not in new]
    return [line for line in gone if line.partition("(")[0].rpartition(".")[2] not in named]


def test_the_documented_api_is_as_recorded():
    assert documented() == SNAPSHOT.read_text().splitlines()


def test_a_signature_changes_only_with_the_changelog():
    old, new = ["nf.a(x)", "B.c(x)", "nf.d"], ["nf.a(x)", "B.c(y)", "nf.e"]
    assert unannounced(old, new, "c and d") == ["B.c(x)", "nf.d"]
    assert unannounced(old, new, "`b.c(y=)` replaces `nf.d`") == []


if __name__ == "__main__":
    lines, changelog = documented(), (ROOT / "CHANGELOG.md").read_text()
    if missing := unannounced(SNAPSHOT.read_text().splitlines(), lines, changelog):
        sys.exit("\n  ".join(["Say in CHANGELOG.md what became of:", *missing]))
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines))

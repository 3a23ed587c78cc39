"""docs/api.md. After changing a public name or its docstring, run docs/make_api.py."""

import runpy

from support import ROOT

SCRIPT = runpy.run_path(ROOT / "docs" / "make_api.py")


def test_the_reference_is_current():
    assert SCRIPT["page"]().splitlines() == SCRIPT["PAGE"].read_text().splitlines()


def test_everything_public_has_a_docstring():
    assert [title for _, title, text in SCRIPT["entries"]() if not text] == []

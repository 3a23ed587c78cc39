"""The examples, and the code, links and paths in the docs."""

import re
import sys

import pytest
from support import ROOT, accuracy_in, output_of

BLOCKS = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
# A path from the root, in a code span: a file, or a folder with its slash.
PATH = r"`(?:\w+ )?((?:numflow|tests|benchmarks|examples|plugins|docs)/[\w/-]*(?:\.\w+|(?<=/)))[` ]"


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub makes from a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def paths_in(page):
    """The paths from the root, and the files in each table whose head names their folder."""
    yield from re.findall(PATH, text := prose_of(page))
    for folder, rows in re.findall(r"^\| In `([\w/]+/)` .*\n((?:\|.*\n)+)", text, re.MULTILINE):
        yield from (folder + name for name in re.findall(r"`([\w/]+\.py)`", rows))


def broken_references(page):
    """The page's relative links, and its paths from the root, that lead nowhere."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`.*?`", "", prose_of(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link
    yield from (path for path in paths_in(page) if not (ROOT / path).exists())


def test_every_link_anchor_and_path_exists():
    assert [(page.name, link) for page in PAGES for link in broken_references(page)] == []


def test_broken_references_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `nf.scan`, and more\n[a](#nfscan-and-more) [b](page.md#less) [`c`](gone.md)\n"
        "`numflow/errors.py`, `numflow/ops/`, `numflow/ops/gone.py`, `numflow/gone/`\n"
        "| In `numflow/ops/` | Job |\n|---|---|\n| `api.py`, `lost.py` | |\n"
    )
    broken = ["page.md#less", "gone.md", "numflow/ops/gone.py", "numflow/gone/"]
    assert list(broken_references(page)) == [*broken, "numflow/ops/lost.py"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"](docs/{page.name}) |" not in readme
    ] == []


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    code = "\n".join(BLOCKS[page])
    assert "assert " in code
    output_of(sys.executable, "-W", "error", "-c", code, cwd=tmp_path)


def test_the_architecture_page_shows_what_explain_prints(tmp_path):
    page = (ROOT / "docs" / "architecture.md").read_text()
    (script := tmp_path / "step.py").write_text(
        "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:2])
    )
    plan, kernel = re.findall(r"```text\n((?:run of|kernel 2).*?)```", page, re.DOTALL)
    printed = output_of(sys.executable, script)
    assert printed.startswith(f"{plan}\n")
    assert f"\n{kernel}\n" in printed


def test_the_digits_example_logs_and_reaches_96_percent():
    output = output_of(sys.executable, ROOT / "examples" / "digits.py")
    assert output.count("loss = ") == 9
    assert accuracy_in(output) >= 96


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci" / "run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text()

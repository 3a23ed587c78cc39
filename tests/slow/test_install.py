"""The main job, installed outside the checkout from what is committed."""

import sys

import pytest
from support import ROOT, accuracy_in, output_of


def from_a_wheel(folder):
    output_of("git", "clone", ROOT, folder / "clone")
    output_of(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")
    [wheel] = folder.glob("*.whl")
    return f"{wheel}[cli]"


def from_git(folder):
    return f"numflow-engine[cli] @ git+file://localhost{ROOT.resolve()}"


@pytest.mark.parametrize("source", [from_a_wheel, from_git])
def test_the_main_job_runs(source, tmp_path):
    output_of(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env" / "bin"
    output_of(programs / "pip", "install", source(tmp_path), cwd=tmp_path)
    assert accuracy_in(output_of(programs / "numflow", "train", "digits", cwd=tmp_path)) >= 96

"""The `numflow` command."""

import re
import sys

import pytest
from support import accuracy_in

from numflow.cli import arguments
from numflow.cli.main import main


def test_digits_prints_a_falling_loss_and_reaches_96_percent(capsys):
    assert main(["train", "digits"]) == 0
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert len(losses) == 10
    assert sum(losses[-3:]) < sum(losses[:3])
    assert "4500/4500" in output
    assert accuracy_in(output) >= 96


@pytest.mark.parametrize(
    ("option", "cause"),
    [("--learning-rate=-1", "learning rate"), ("--learning-rate=1e30", "try a lower")],
)
def test_a_failure_is_one_line(capsys, option, cause):
    assert main(["train", "digits", "--epochs", "1", option]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    "arguments", ["", "train cats", "train digits --epochs 0", "train digits --accumulate 10001"]
)
def test_bad_arguments_give_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert "usage: numflow" in capsys.readouterr().err


def test_a_missing_extra_is_named(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "numflow.cli.train", raising=False)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["train", "digits"]) == 1
    assert "[cli]" in capsys.readouterr().err


def test_abbreviations_of_the_first_flags_still_work():
    options = arguments.parse(["train", "digits", "--e=2", "--ba", "3", "--t", "1", "--de", "cuda"])
    found = options.epochs, options.batch_size, options.threads, options.device
    assert found == (2, 3, 1, "cuda")

"""That the hardware report outlives its checks, keeps to its time, and says what happened."""

import json
import time

import pytest
from support import ROOT

CHECKS = """
import os, time, pytest
def test_passes(): pass
def test_crashes(): os.abort()
def test_fails(): assert 1 == 2, "the cause"
def test_hangs(): time.sleep(999)
def test_is_skipped(): pytest.skip()
def test_still_runs(): pass
"""


@pytest.fixture(autouse=True)
def benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def results_in(folder):
    _, *rows = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return {row["name"].rpartition("::")[2]: row["status"] for row in rows}


def run_pool(folder, source, seconds, selection=None):
    from hardware_checks import processes, pytest_pool, report

    (folder / "test_checks.py").write_text(source)
    written = report.Report(folder / "out", {})
    written.begin("part", "A part")
    with processes.Processes(folder, None, None) as started:
        selection = selection or [folder / "test_checks.py"]
        pytest_pool.run(selection, started, written, time.monotonic() + seconds)
    return written


def test_a_crash_a_failure_and_a_hang_each_cost_one_check(tmp_path, monkeypatch):
    monkeypatch.setattr("hardware_checks.pytest_pool.MAX_WORKERS", 1)
    monkeypatch.setattr("hardware_checks.pytest_pool.TEST_SECONDS", 3)
    assert not run_pool(tmp_path, CHECKS, 300).is_clean
    assert results_in(tmp_path / "out") == {
        "test_passes": "passed",
        "test_crashes": "crashed",
        "test_fails": "failed",
        "test_hangs": "timed out",
        "test_is_skipped": "skipped",
        "test_still_runs": "passed",
    }
    log = (tmp_path / "out" / "log.txt").read_text()
    assert "the cause" in log
    assert "Fatal Python error: Aborted" in log
    assert "Unfinished" in (tmp_path / "out" / "report.md").read_text()


def test_checks_that_cannot_be_imported_do_not_pass(tmp_path):
    assert not run_pool(tmp_path, "import no_such_package", 300).is_clean
    assert "no_such_package" in (tmp_path / "out" / "log.txt").read_text()


def test_the_reports_processes_can_import_every_test(tmp_path, monkeypatch):
    monkeypatch.setattr("hardware_checks.pytest_pool.MAX_WORKERS", 1)
    run_pool(tmp_path, "", 300, ["-k", "test_tensors_of_two_graphs_do_not_mix"])
    assert list(results_in(tmp_path / "out").values()) == ["passed"]


def test_it_stops_when_its_time_is_up_and_keeps_an_earlier_report(tmp_path, monkeypatch):
    import hardware

    monkeypatch.setattr(hardware, "has_driver", lambda: False)
    monkeypatch.setattr(hardware.signal, "signal", lambda *_: None)
    assert hardware.main([str(tmp_path), "--only", "cpu", "--minutes", "0.001"]) == 1
    assert hardware.main([str(tmp_path), "--only", "ops"]) == 0
    assert results_in(tmp_path) == dict.fromkeys(hardware.CPU_WORKLOADS, "not run")
    assert "no NVIDIA driver" in (tmp_path / "report-2.md").read_text()

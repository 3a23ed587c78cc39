"""Replacing and locking files, and what saving will not replace."""

import errno
import fcntl
import os
import stat
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import numflow as nf
from numflow.errors import FailedPreconditionError, ResourceExhaustedError
from numflow.hooks import CheckpointSaver, StepHookTrigger


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o755])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, mode):
    (path := tmp_path / "file").write_text("old")
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    with nf.files.writing(link, "t") as file:
        file.write("new")
        assert [mode_of(draft) for draft in tmp_path.glob(".*.part")] == [0o600]
    assert (path.read_text(), mode_of(path), link.is_symlink()) == ("new", mode, True)


def test_private_checkpoints_stay_private(tmp_path, graph):
    tick = graph.global_step.assign_add(1)
    with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1))]) as session:
        session.run(tick)
        session.save(tmp_path / "by-hand")
        for file in tmp_path.iterdir():
            file.chmod(0o600)
        session.run(tick)
        session.save(tmp_path / "by-hand")
    assert [mode_of(file) for file in tmp_path.iterdir()] == [0o600] * 3


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_not_replaced_under_any_name(tmp_path, link):
    (source := tmp_path / "source").write_text("rows")
    link(source, other := tmp_path / "other")
    for path, inputs in (other, [tmp_path / "missing", source]), (source, [other]):
        refusal = pytest.raises(FailedPreconditionError, match="it is the input")
        with refusal, nf.files.writing(path, "b", inputs=inputs):
            pass
    assert source.read_text() == "rows"


def test_a_full_disk_is_explained_and_the_old_file_stays(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with (
        pytest.raises(ResourceExhaustedError, match="Cannot log: No space"),
        nf.files.explaining("log"),
        nf.files.writing(path, "b"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_a_folder_that_cannot_be_synced_or_locked_takes_checkpoints(tmp_path, graph, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    def lock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(fcntl, "flock", lock)
    for step in 1, 2:
        with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1))]) as session:
            assert session.run(graph.global_step.assign_add(1)) == step


def test_save_replaces_no_model_weights_data_or_other_jobs_checkpoint(tmp_path, graph):
    np.save(tmp_path / "rows.npy", np.ones((4, 2), np.float32))
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "theirs")
    nf.data.Dataset(np.load(tmp_path / "rows.npy", mmap_mode="r")[1:]).next()
    x = nf.placeholder("float32", [])
    with nf.MonitoredSession(graph, [CheckpointSaver(tmp_path, StepHookTrigger(1))]) as session:
        session.set({"global_step": 1})
        nf.save(tmp_path / "model", session, inputs={"x": x}, outputs={"y": -x})
    causes = {
        "model": "a saved model",
        "theirs": "another tool's weights",
        "rows.npy": "the input",
        "checkpoint-00000001.safetensors": "another job's checkpoint",
    }
    with nf.Session(graph) as session:
        for name, cause in causes.items():
            before = (tmp_path / name).read_bytes()
            with pytest.raises(FailedPreconditionError, match=f"{name}: it is {cause}"):
                session.save(tmp_path / name)
            assert (tmp_path / name).read_bytes() == before


def test_saving_needs_one_copy_of_the_variables(tmp_path, graph):
    w = nf.Variable(np.ones(2**20, np.float32), "w")
    with nf.Session(graph) as session:
        tracemalloc.start()
        try:
            session.save(tmp_path / "file")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1.2 * session.get(w).nbytes
    assert safetensors.numpy.load_file(tmp_path / "file")["w"].sum() == 2**20

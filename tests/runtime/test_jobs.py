"""A job's identity: what may change between a checkpoint and its resume, and what may not."""

import dataclasses
import re
import shutil
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from kills import steps_in
from support import ROOT, assert_identical, classifier

import numflow as nf
from numflow.errors import FailedPreconditionError, NotFoundError
from numflow.hooks import CheckpointSaver, StepHookTrigger, StopAtStep
from numflow.runtime.checkpoints import training_data

ROWS = np.arange(20, dtype=np.float32)


def summing(data=None, seed=0, before=lambda: None):
    """A job that adds up its batches."""
    with nf.Graph(seed=seed) as graph:
        before()
        data = data or nf.data.Dataset(ROWS).shuffle().repeat().batch(2)
        x, total = data.next(), nf.Variable(0.0, "total")
        train = nf.group(total.assign_add(nf.sum(x)), graph.global_step.assign_add(1))
    return SimpleNamespace(**locals())


def opened(folder, job, *hooks, **options):
    saver = CheckpointSaver(folder, StepHookTrigger(10))
    return nf.MonitoredSession(job.graph, [saver, *hooks], **options)


def batches(folder, job, count):
    with opened(folder, job) as session:
        return [session.run(job.x, targets=job.train).tolist() for _ in range(count)]


def fit(folder, job, last_step, *hooks):
    with opened(folder, job, StopAtStep(last_step), *hooks) as session:
        return session.loop(job.train), session.job


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_each_fresh_start_is_a_job_and_a_resume_is_the_same_one(tmp_path):
    first, second = (fit(tmp_path / name, summing(seed=None), 3)[1] for name in "ab")
    assert re.fullmatch("[0-9a-f]{16}", first.id)
    assert (first.model, first.data, first.predates_ids) == (second.model, second.data, False)
    assert (first.id != second.id, first.seed != second.seed) == (True, True)
    assert fit(tmp_path / "a", summing(seed=None), 5) == (2, first)
    with nf.Session(summing().graph) as session:
        session.restore(tmp_path / "a", variables=["total"])
        assert session.job.id != first.id
        session.restore(tmp_path / "a")
        assert session.job == first
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.id = "another"


def one_row_changed():
    return nf.data.Dataset(np.where(ROWS == 13, -1, ROWS)).shuffle().repeat().batch(2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: summing(one_row_changed()), "other data"),
        (lambda: summing(nf.data.Dataset(ROWS[:10]).shuffle().repeat().batch(2)), "other data"),
        (lambda: summing(nf.data.Dataset(ROWS).shuffle(3).repeat().batch(2)), "another shuffle"),
        (lambda: summing(nf.data.Dataset(ROWS).shuffle().shard(1, 2).batch(2)), "or shard"),
        (lambda: summing(seed=1), "the seed 0, not 1"),
    ],
)
def test_a_folder_of_other_data_or_another_seed_is_refused_and_the_advice_works(
    tmp_path, make, cause
):
    old, job = tmp_path / "old", make()
    total = np.sum(batches(old, summing(), 3))
    before = contents(old)
    with pytest.raises(FailedPreconditionError, match=f"(?s){cause}.*variables=model.variables"):
        opened(old, job)
    assert contents(old) == before
    with opened(tmp_path / "new", job) as session:
        session.restore(old, variables=[job.total])
        assert session.get([job.total, "global_step"]) == [total, 0]
        session.loop(job.train, 3)
    assert fit(tmp_path / "new", job, 5)[0] == 2


def test_data_in_constants_is_known_too_but_a_schedule_is_not_data(tmp_path):
    def job(target, rates):
        with nf.Graph(seed=0) as graph:
            loss = nf.sum(nf.square(nf.Variable(ROWS) - target))
            rate = nf.take(nf.constant(rates), graph.global_step % 2)
            return SimpleNamespace(graph=graph, train=nf.optimizers.SGD(rate).minimize(loss))

    fit(tmp_path, job(ROWS * 2, [0.1, 0.2]), 2)
    assert fit(tmp_path, job(ROWS * 2, [0.01, 0.02]), 3)[0] == 1
    with pytest.raises(FailedPreconditionError, match="other data"):
        opened(tmp_path, job(ROWS * 3, [0.1, 0.2]))


def test_a_huge_mapped_array_is_sampled_and_matches_itself_in_memory(tmp_path, monkeypatch):
    def job(array, labels=np.zeros(2**10, np.float32)):  # noqa: B008
        with nf.Graph(seed=0) as graph:
            x, y = nf.data.Dataset((array, labels)).batch(2).next()
            nf.Variable(0.0).assign_add(nf.sum(x) + nf.sum(y))
        with nf.Session(graph) as session:
            return session.job.data

    read, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda x, *start: read.append(len(x)) or crc32(x, *start))
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=(2**10, 2**15))
    digest = job(mapped)
    assert sum(read) < mapped.nbytes / 30
    assert job(np.zeros(mapped.shape, np.float32)) == digest
    assert job(mapped, np.eye(2**10, dtype=np.float32)[777]) != digest
    mapped[500:510] = 1
    assert job(mapped) != digest


def test_fine_tuning_on_other_data_is_a_new_job_that_starts_at_its_first_row(tmp_path):
    old = fit(tmp_path, summing(), 10)[1]
    job = summing(nf.data.Dataset(ROWS[:4] + 100).batch(2), seed=5)
    with nf.Session(job.graph) as session:
        assert session.restore(tmp_path) == ([], [])
        assert (session.loop(job.train), session.get(job.total)) == (2, 190 + 406)
        assert (session.job.id != old.id, session.job.seed) == (True, 5)


def test_more_epochs_another_rate_and_added_evaluation_need_no_flag(tmp_path):
    first = fit(tmp_path, classifier(epochs=1), 99)
    job = classifier(epochs=2, rate=1e-3)
    with job.graph:
        held_out = nf.data.Dataset(job.features[:16]).batch(16).next()
        nf.nn.metrics.Mean(held_out)
    assert fit(tmp_path, job, 99, nf.hooks.NanGuard()) == (7, first[1])
    assert fit(tmp_path, classifier(epochs=3), 99) == (7, first[1])


def test_a_hook_with_variables_may_be_added_and_removed(tmp_path):
    class Averager(nf.hooks.Hook):
        def begin(self, graph):
            nf.Variable(0.0, "average")

    hooks = [], [Averager()], []
    assert [fit(tmp_path, summing(), step, *x)[0] for step, x in enumerate(hooks, 1)] == [1, 1, 1]


def test_evaluation_data_made_ahead_of_the_training_data_changes_no_batch(tmp_path):
    renamed = summing(before=lambda: nf.data.Dataset(ROWS[:4]).batch(2).next())
    seen = batches(tmp_path / "a", summing(), 3) + batches(tmp_path / "a", renamed, 9)
    seen += batches(tmp_path / "a", summing(), 3)
    assert seen == batches(tmp_path / "b", summing(), 15)


@pytest.mark.parametrize("sizes", [(2, 8), (8, 2), (3, 7, 2), (1, 30, 6)])
def test_another_batch_size_goes_on_from_the_same_row(tmp_path, sizes):
    def job(size):
        return summing(nf.data.Dataset(ROWS).shuffle().repeat(3).batch(size))

    seen = [batch for size in sizes[:-1] for batch in batches(tmp_path / "a", job(size), 1)]
    last = job(sizes[-1])
    with opened(tmp_path / "a", last) as session:
        while True:
            seen.append(session.run(last.x, targets=last.train).tolist())
    assert np.hstack(seen).tolist() == np.hstack(batches(tmp_path / "b", job(20), 3)).tolist()
    assert len(seen[len(sizes) - 1]) == sizes[-1]


def test_a_shifted_epoch_drops_its_remainder_and_a_rewind_undoes_the_shift(tmp_path):
    batches(tmp_path, summing(nf.data.Dataset(ROWS).repeat().batch(2)), 5)
    job = summing(nf.data.Dataset(ROWS).repeat().batch(8, drop_remainder=True))
    with opened(tmp_path, job) as session:
        assert [session.run(job.x, targets=job.train)[0] for _ in range(3)] == [10, 0, 8]
        session.rewind(job.data)
        assert [session.run(job.x, targets=job.train)[0] for _ in range(2)] == [0, 8]


def test_a_team_of_another_size_goes_on_from_as_far_into_the_epoch():
    old = training_data.DataDescription("rows", True, "", "", shard=(0, 2), batch=2, steps=10)
    state = {"counter": 16, "shift": 0, "shifted_epoch": 0}  # 24 of 40 rows into the second epoch.
    arrays = {training_data.slot_name("rows", role): np.array(x) for role, x in state.items()}
    moved = training_data.position(old, old._replace(shard=(0, 4), steps=5), arrays, rows=10)
    assert moved["numflow/counters/rows"] == 5 + 3


def towers(*widths):
    with nf.Graph(seed=0) as graph:
        x = nf.placeholder("float32", [None, 8])
        for width in widths:
            nf.nn.Dense(width)(x)
    return SimpleNamespace(graph=graph)


def test_a_folder_of_a_model_with_a_layer_more_or_fewer_is_refused(tmp_path):
    with opened(tmp_path, towers(16, 16)) as session:
        session.set({"global_step": 1})
    before = contents(tmp_path)
    with pytest.raises(FailedPreconditionError, match=r"(?s)no place for 'dense_1/.*both models"):
        opened(tmp_path, towers(16))
    with pytest.raises(NotFoundError, match=r"(?s)no value for 'dense_2/.*both models"):
        opened(tmp_path, towers(16, 16, 16))
    assert contents(tmp_path) == before


def test_the_folder_of_a_second_saver_is_checked_too(tmp_path):
    fit(tmp_path / "a", summing(), 5)
    fit(tmp_path / "b", summing(seed=1), 2)
    with pytest.raises(FailedPreconditionError, match="the seed 1, not 0"):
        opened(tmp_path / "a", summing(), CheckpointSaver(tmp_path / "b", StepHookTrigger(1)))


def test_strict_refuses_unused_model_weights_unless_they_are_left_out_on_purpose(tmp_path):
    with nf.Session(towers(16, 16).graph) as session:
        session.save(tmp_path / "both")
        critic = session.get("dense_1/weights")
    with nf.Session(towers(16).graph) as session:
        with pytest.raises(FailedPreconditionError, match="no place for 'dense_1/"):
            session.restore(tmp_path / "both")
        assert len(session.restore(tmp_path / "both", strict=False).unused) == 2
        rename = lambda x: None if x.startswith("dense/") else x.replace("dense_1/", "dense/")  # noqa: E731
        session.restore(tmp_path / "both", rename=rename)
        assert_identical([session.get("dense/weights")], [critic])


def released_job(before=lambda: None):
    """The job that the first release's saver ran for tests/goldens/saver_v1."""
    with nf.Graph(seed=0) as graph:
        before()
        x = nf.data.Dataset(ROWS).shuffle().repeat().batch(3).next()
        w, optimizer = nf.Variable(0.0, "w"), nf.optimizers.Accumulate(nf.optimizers.SGD(0.1), 2)
        train = optimizer.minimize(nf.mean(nf.square(w - x)))
    return SimpleNamespace(**locals())


@pytest.mark.parametrize("before", [lambda: None, lambda: nf.data.Dataset(ROWS).next()])
def test_a_released_savers_folder_resumes_and_is_pruned_as_one_job(tmp_path, before):
    folder = shutil.copytree(ROOT / "tests/goldens/saver_v1", tmp_path / "run")
    job = released_job(before)
    first = fit(folder, job, 4)[1]
    assert (first.predates_ids, fit(folder, job, 4)[1]) == (True, first)
    assert batches(folder, job, 3) == [[13, 0, 6], [4, 1, 8], [2, 18, 11]]  # As in that release.
    with opened(folder, job) as session:
        assert (session.job, session.get(job.w)) == (first, pytest.approx(6.5204053))
    fit(folder, job, 50)
    assert steps_in(folder) == [10, 20, 30, 40, 50]


def test_a_released_checkpoint_tells_weights_from_optimizers_state(graph):
    golden = ROOT / "tests/goldens/saver_v1"
    with nf.Session(graph) as session:
        with pytest.raises(FailedPreconditionError, match=r"no place for 'w'\. "):
            session.restore(golden)
        nf.Variable(0.0, "w")
        assert {x.split("/")[0] for x in session.restore(golden).unused} == {"sgd", "accumulate"}


def test_an_optimizer_may_be_added_or_given_more_layers_but_not_swapped(tmp_path):
    def job(*rules, layers=slice(None)):
        with nf.Graph(seed=0) as graph:
            weights = [nf.Variable(ROWS, name) for name in "ab"]
            loss = nf.sum(nf.square(weights[0] + weights[1]))
            train = [rule(0.5).minimize(loss, weights[layers]) for rule in rules][-1]
        return SimpleNamespace(graph=graph, train=train)

    adam, sgd = nf.optimizers.Adam, nf.optimizers.SGD
    fit(tmp_path, job(adam, layers=slice(1)), 3)
    with pytest.raises(NotFoundError, match=r"(?s)no value for 'sgd/.*variables=model.variables"):
        opened(tmp_path, job(sgd))
    assert fit(tmp_path, job(adam), 4)[0] == 1
    with opened(tmp_path, job(adam)) as session:
        assert session.get("b")[1:] == pytest.approx(ROWS[1:] - 0.5, abs=1e-4)  # Adam's first step.
    assert fit(tmp_path, job(adam, sgd), 5)[0] == 1


@pytest.mark.parametrize("is_data_late", [False, True])
def test_training_that_is_built_after_the_session_opens_resumes_too(tmp_path, is_data_late):
    def trained(folder, last_step, rows=ROWS):
        data = nf.data.Dataset(rows).shuffle().repeat().batch(2)
        with nf.Graph(seed=0) as graph:
            w = nf.Variable(0.0, "w")
            is_data_late or data.next()
        job = SimpleNamespace(graph=graph)
        with graph, opened(tmp_path / folder, job, StopAtStep(last_step)) as session:
            session.loop(nf.optimizers.Adam(0.5).minimize(nf.sum(nf.square(w - data.next()))))
            return session.get(w)

    trained("a", 3)
    before = contents(tmp_path / "a")
    with pytest.raises(FailedPreconditionError, match="other data"):
        trained("a", 8, -ROWS)
    assert contents(tmp_path / "a") == before
    assert trained("a", 8) == trained("b", 8)


def test_rows_that_a_dataset_of_row_numbers_picks_are_data(tmp_path):
    def job(rows, weights):
        with nf.Graph(seed=0) as graph:
            picked = nf.data.Dataset(np.arange(20)).repeat().batch(2).next()
            x = nf.take(nf.constant(rows), picked) * nf.take(nf.constant(weights), picked % 2)
            train = nf.optimizers.SGD(0.1).minimize(nf.sum(nf.square(nf.Variable(0.0) - x)))
        return SimpleNamespace(graph=graph, train=train)

    fit(tmp_path, job(ROWS, [1.0, 2.0]), 2)
    assert fit(tmp_path, job(ROWS.copy(), [1.0, 3.0]), 3)[0] == 1
    with pytest.raises(FailedPreconditionError, match="other data"):
        opened(tmp_path, job(-ROWS, [1.0, 3.0]))

"""`numflow train` on a file, and `numflow predict`."""

import contextlib
import errno
import fcntl
import gzip
import io
import json
import pickle
import re
import shlex
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import ROOT, accuracy_in, run_python
from tables import (
    HEADER,
    changed,
    clinic,
    parquet,
    plants,
    read,
    refusal,
    rows_of,
    succeed,
    text_of,
    write,
)

import numflow as nf
from numflow import _memory
from numflow.cli import arguments, hook_flag
from numflow.cli.main import main
from numflow.tabular import network, run_folder, training_run
from numflow.tabular.formats import delimited
from numflow.tabular.settings import TrainingSettings

TABLE, NEW = plants(), plants(12, seed=1)
SMALL = "--hidden", "16", "--learning-rate", "0.02", "--threads", "1"
GOLDEN = ROOT / "tests" / "goldens" / "run_v1"


def command(folder, *flags, out="run", table=TABLE, target="kind"):
    data = write(folder / "plants.csv", table)
    return "train", data, "--target", target, "--out", folder / out, *SMALL, *flags


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, command(folder, "--epochs", "12"))]) == 0
    return folder / "run", output.getvalue()


@pytest.fixture
def predict(trained, tmp_path, capsys):
    def run(content, *flags, folder=trained[0]):
        return succeed(capsys, "predict", folder, write(tmp_path / "new.csv", content), *flags)

    return run


def test_it_reports_beside_a_baseline_and_draws_the_curves(trained):
    run, output = trained
    assert "Classification of 'kind' into 3 classes: '=tree', 'fern', 'moss'." in output
    assert accuracy_in(output) >= 90
    assert re.search(r"Baseline accuracy: [45]\d\.\d+% \(always '=tree'\)", output)
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("is_golden", [False, True])
def test_predictions_have_the_labels_and_stay_text(predict, trained, is_golden):
    header, *rows = rows_of(predict(NEW, folder=GOLDEN if is_golden else trained[0]).out)
    assert header == ["prediction", "probability_=tree", "probability_fern", "probability_moss"]
    assert [row[0] for row in rows] == [row[-1].replace("=", "'=") for row in NEW[1:]]
    assert np.allclose(np.array([row[1:] for row in rows], float).sum(1), 1, atol=1e-5)


def test_a_stored_run_gives_the_predictions_that_it_gave(predict):
    now = rows_of(predict((GOLDEN / "new.csv").read_bytes(), folder=GOLDEN).out)
    then = rows_of((GOLDEN / "predicted.csv").read_text())
    assert [row[0] for row in now] == [row[0] for row in then]
    chances = (np.array([row[1:] for row in rows[1:]], float) for rows in (now, then))
    assert np.allclose(*chances, atol=1e-5)


def test_a_stored_run_can_be_continued(tmp_path, capsys):
    shutil.copytree(GOLDEN, tmp_path / "run")
    assert "\n2 steps" in succeed(capsys, *command(tmp_path, "--epochs", "13")).out


def test_columns_are_matched_by_name_however_the_file_is_saved(predict):
    other = changed(changed(NEW, "Size (cm)", lambda x: x.replace(".", ",")), "town", str.upper)
    other = changed(changed(other, "zip", int), "day", lambda x: x.replace("-", "."))
    other[0][1] = "size_cm"
    content = "Plants\n" + text_of([[*row[5:0:-1], "more"] for row in other], delimiter=";")
    assert predict(content, "--date-format", "%Y.%m.%d").out == predict(NEW).out


def test_each_row_gives_one_row_even_an_empty_one(predict, monkeypatch):
    lines, answers = text_of(NEW).splitlines(), predict(NEW).out.splitlines()
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 17)
    output = predict("\n".join([lines[0], "", *lines[1:4], "", " ", ",,,,,,,", *lines[4:], "", ""]))
    assert output.out.splitlines() == [answers[0], "", *answers[1:4], "", "", ",,,", *answers[4:]]
    assert "Left 4 rows empty" in output.err


def test_an_unseen_category_and_an_extreme_number_are_handled(predict):
    output = predict(changed(changed(NEW, "town", "Lima", [3, 4]), "weight", "1e99", [5]))
    assert "2 rows without 'town'" in output.err
    assert "'Lima' in row 3" in output.err
    assert np.isfinite(np.array([row[1:] for row in rows_of(output.out)[1:]], float)).all()


def test_the_advice_about_a_stray_word_can_be_followed(predict):
    new = changed(NEW, "weight", "unweighed", [2])
    assert (
        predict(new, "--missing", "Unweighed").out == predict(changed(NEW, "weight", "", [2])).out
    )


def test_kept_columns_and_their_names_stay_text(predict):
    cells = [
        "=1+1",
        "+SUM(A1)",
        "-2+3",
        "@x",
        "\t=1",
        "-1.5",
        "+",
        "007",
        'a,"b"\nc',
        "a\r=b",
        " x ",
    ]
    table = [[*row, cell] for row, cell in zip(NEW, ["=name", *cells], strict=False)]
    output = predict(text_of(table, lineterminator="\r\n"), "--keep", "=name")
    expected = [f"'{cell}" for cell in ["=name", *cells[:5]]] + cells[5:]
    assert [row[0] for row in rows_of(output.out)] == expected


def test_a_file_of_predictions_is_whole_or_untouched(predict, trained, tmp_path, capsys):
    out, data = tmp_path / "out.csv", tmp_path / "new.csv"
    assert predict(NEW, "--out", out).out == ""
    assert out.read_text() == predict(NEW).out
    write(data, changed(NEW, "weight", "heavy", [13]))
    before = contents_of(tmp_path)
    assert "row 13, column 'weight'" in refusal(capsys, "predict", trained[0], data, "--out", out)
    assert "is an input" in refusal(capsys, "predict", trained[0], data, "--out", data)
    assert contents_of(tmp_path) == before


def test_predictions_to_a_descriptor_follow_what_it_holds(predict, tmp_path):
    with write(tmp_path / "log", "earlier\n").open("a") as log:
        predict(NEW, "--out", f"/dev/fd/{log.fileno()}")
    assert (tmp_path / "log").read_text() == "earlier\n" + predict(NEW).out


def test_predict_says_in_one_line_what_is_missing(trained, tmp_path, capsys):
    data = write(tmp_path / "new.csv", text_of(NEW).replace("weight", "wieght"))
    assert "did you mean 'wieght'?" in refusal(capsys, "predict", trained[0], data)
    assert "did you mean" in refusal(capsys, "predict", trained[0], tmp_path / "nwe.csv")
    assert "no rows" in refusal(capsys, "predict", trained[0], write(data, [HEADER]))
    assert "is not a run" in refusal(capsys, "predict", tmp_path, data)
    assert "folder first" in refusal(capsys, "predict", data, trained[0])
    assert "is not a run" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "x.onnx")
    for preprocessing, cause in (None, "nf.load"), ({"version": 3}, "upgrade"):
        with nf.Graph() as graph:
            x = nf.placeholder("float32", [None])
        with nf.Session(graph) as session:
            nf.save(tmp_path / "model", session, {"x": x}, {"y": x}, preprocessing=preprocessing)
        assert cause in refusal(capsys, "predict", tmp_path, data)


def test_a_run_in_parts_ends_as_an_unbroken_one(predict, trained, tmp_path, capsys):
    succeed(capsys, *command(tmp_path, "--epochs", "1"))
    succeed(capsys, *command(tmp_path, "--hook", "stop_at_step:last_step=7"))
    output = succeed(capsys, *command(tmp_path, "--epochs", "12")).out
    assert "Resuming at epoch 3.5" in output
    assert "\n17 steps" in output
    assert predict(NEW, folder=tmp_path / "run").out == predict(NEW).out
    assert (tmp_path / "run" / "curves.png").read_bytes() == (
        trained[0] / "curves.png"
    ).read_bytes()
    checkpoints = contents_of(tmp_path / "run" / "checkpoints")
    assert "\n0 steps" in succeed(capsys, *command(tmp_path, "--epochs", "12")).out
    assert contents_of(tmp_path / "run" / "checkpoints") == checkpoints
    assert predict(NEW, folder=tmp_path / "run").out == predict(NEW).out


def test_early_stopping_saves_the_best_weights(predict, tmp_path, capsys, rng):
    noise = changed(TABLE, "kind", lambda _: rng.choice(["a", "b", "c"]))
    output = succeed(capsys, *command(tmp_path, "--patience", "4", table=noise)).out
    best = int(re.search(r"weights of epoch (\d+)", output)[1])
    assert "Stopped early" in output
    assert f"\n{(best + 4) * 2} steps" in output
    succeed(capsys, *command(tmp_path, "--epochs", best, out="short", table=noise))
    assert predict(NEW, folder=tmp_path / "run").out == predict(NEW, folder=tmp_path / "short").out


@pytest.mark.parametrize("patience", [0, 2])
def test_with_a_hook_that_stops_early_the_score_is_the_saved_models(tmp_path, capsys, patience):
    hook = "--hook", "early_stopping:monitor=val_loss,mode=max,patience=99", "--patience", patience
    output = succeed(capsys, *command(tmp_path, *hook)).out
    examples = read(tmp_path / "plants.csv")
    held_out, columns = examples.held_out, examples.preprocessing.numbers
    numbers = held_out["numbers"] * [x.scale[0] for x in columns] + [x.mean[0] for x in columns]
    with nf.load(tmp_path / "run" / "model") as model:
        chances = model(numbers=numbers, categories=held_out["categories"])["probabilities"]
    assert f"({(chances.argmax(1) == held_out['target']).sum()} of " in output


@pytest.mark.parametrize("shape", [(3, 8, 8), (8, 8, 3)])
def test_images_may_have_their_channels_first_or_last(tmp_path, rng, shape):
    np.savez(tmp_path / "a.npz", x=rng.random((10, *shape)), kind=np.arange(10) % 2)
    recipe = network.Recipe("cnn", [], 0, "adam", 0.02, 8, 1, 0)
    first, *_ = network.build(recipe, read(tmp_path / "a.npz")).weights.values()
    assert first.shape == (3, 3, 3, 16)


def test_another_run_or_other_files_are_refused(trained, tmp_path, capsys):
    before = contents_of(shutil.copytree(trained[0], tmp_path / "run"))
    for flags, table, cause in [
        (["--hidden", "8"], TABLE, "hidden is [16] and not [8]"),
        (["--ignore", "zip"], TABLE, "other data"),
        ([], changed(TABLE, "weight", "5", [2]), "other data"),
    ]:
        assert cause in refusal(capsys, *command(tmp_path, *flags, table=table))
    assert "target is 'kind' and not 'town'" in refusal(capsys, *command(tmp_path, target="town"))
    assert contents_of(tmp_path / "run") == before
    assert "not a run" in refusal(capsys, *command(tmp_path, out="."))
    assert "Not a directory" in refusal(capsys, *command(tmp_path, out="plants.csv"))
    with run_folder.claim(tmp_path / "busy", {}, "", {}):
        assert "Another process" in refusal(capsys, *command(tmp_path, out="busy"))
    (tmp_path / "run" / "run.json").write_text(json.dumps({"numflow_run": 3}))
    assert "upgrade" in refusal(capsys, *command(tmp_path))


def test_a_run_goes_on_at_another_rate_if_it_has_epochs_left(tmp_path, capsys):
    def weights(out, *flags):
        text = succeed(capsys, *command(tmp_path, "--patience", "0", *flags, out=out)).out
        return text, (tmp_path / out / "model").read_bytes()

    weights("run", "--epochs", "2")
    before = contents_of(shutil.copytree(tmp_path / "run", tmp_path / "same"))
    slower = "--learning-rate", "0.005"
    finished = command(tmp_path, "--patience", "0", "--epochs", "2", *slower, out="same")
    assert "more --epochs" in refusal(capsys, *finished)
    assert contents_of(tmp_path / "same") == before
    faster = "--patience", "0", "--epochs", "4", "--learning-rate", "300"
    assert "lower --learning-rate than 300." in refusal(capsys, *command(tmp_path, *faster))
    text, model = weights("run", "--epochs", "4", *slower)
    assert "from 0.02 to 0.005" in text
    assert "Resuming at epoch 2" in text
    assert model != weights("same", "--epochs", "4")[1]
    assert "already finished" in weights("run", "--epochs", "4", *slower)[0]


def test_after_a_run_diverges_the_advice_can_be_followed(tmp_path, capsys):
    for rate in "1e30", "300":
        line = refusal(capsys, *command(tmp_path, "--learning-rate", rate))
        assert "try a lower --learning-rate" in line
    assert "no model yet" in refusal(capsys, "predict", tmp_path / "run", tmp_path / "plants.csv")
    assert "Resuming" not in succeed(capsys, *command(tmp_path, "--epochs", "1")).out


def test_a_regression_predicts_in_the_targets_units(predict, tmp_path, capsys):
    table = changed(TABLE, "Size (cm)", lambda x: float(x) + 1e9)
    output = succeed(capsys, *command(tmp_path, target="size (CM)", table=table)).out
    error, baseline = map(float, re.findall(r"RMSE: (\S+)", output))
    assert "Regression of 'Size (cm)'" in output
    assert error < 9 < 25 < baseline
    header, *rows = rows_of(predict(NEW, folder=tmp_path / "run").out)
    assert header == ["prediction"]
    assert np.allclose([float(x) - 1e9 for [x] in rows], [float(r[1]) for r in NEW[1:]], atol=20)


def test_the_default_rate_suits_the_model_and_the_optimizer(tmp_path):
    examples = read(write(tmp_path / "t.csv", TABLE))
    for flag, rate in {"--seed=0": 1e-3, "--model=linear": 1e-2, "--optimizer=sgd": 1e-2}.items():
        settings = arguments.settings(TrainingSettings, arguments.parse(["train", "digits", flag]))
        assert training_run.recipe_for(examples, settings).learning_rate == rate


def test_hooks_are_made_from_their_names(tmp_path, capsys, caplog):
    hooks = "--hook", "loss:every=2", "--hook", "stop_at_step:last_step=5"
    assert "\n5 steps" in succeed(capsys, *command(tmp_path, *hooks)).out
    assert re.findall(r"step (\d+).*loss = ", caplog.text) == ["2", "4", "5"]
    assert "No hook is named" in refusal(capsys, *command(tmp_path, "--hook", "cats"))
    assert "every" in refusal(capsys, *command(tmp_path, "--hook", "loss:often=1"))
    options = arguments.parse(["train", "digits", "--hook", "a:b=x,y/z,c=0.5,d=false"])
    assert options.hook == [("a", {"b": "x,y/z", "c": 0.5, "d": False})]


def test_no_hook_is_taken_and_then_ignored(tmp_path, capsys, monkeypatch):
    assert "not their average" in refusal(capsys, *command(tmp_path, "--hook", "average_weights"))
    flags = "--learning-rate", 1e30, "--hook", "nan_guard:skip=true,max_skips=1"
    skips, count = [], nf.hooks.NanGuard._count
    monkeypatch.setattr(nf.hooks.NanGuard, "_count", lambda *x: skips.append(x) or count(*x))
    assert "diverged" in refusal(capsys, *command(tmp_path, *flags))
    assert len(skips) == 2


def test_a_workers_graph_can_be_built_elsewhere(tmp_path):
    recipe = network.Recipe("mlp", [16], 0.2, "adam", 0.02, 8, 2, 0)
    job = network.build, recipe, read(write(tmp_path / "t.csv", TABLE))
    build, *given = pickle.loads(pickle.dumps(job))
    model = build(*given, 1, 2)
    assert nf.optimizers.Accumulate in map(type, model.graph.optimizers)
    assert model.steps_per_epoch == 2


def test_help_imports_no_heavy_library():
    run_python("""
        import contextlib, sys
        from numflow.cli.main import main
        for command in [], ["train"], ["predict"], ["export"]:
            with contextlib.suppress(SystemExit):
                main([*command, "--help"])
        assert not {"numba", "pyarrow", "matplotlib", "rich"} & set(sys.modules)
    """)


def test_the_manual_has_every_flag_and_its_commands_parse(capsys):
    manual = (ROOT / "docs" / "cli.md").read_text()
    for name in "train", "predict", "export":
        with pytest.raises(SystemExit):
            main([name, "--help"])
        flags = set(re.findall(r"--[a-z-]+[a-z]\b(?!-)", capsys.readouterr().out))
        assert {flag for flag in flags if flag not in manual} <= {"--help"}
    pages = manual + (ROOT / "docs" / "tutorial.md").read_text()
    lines = re.findall(r"^numflow ([^|>\n]*)", pages.replace("\\\n", ""), re.MULTILINE)
    assert {arguments.parse(shlex.split(line)).command for line in lines} >= {"train", "predict"}


def test_a_stored_run_keeps_the_reading_that_it_began_with(predict, tmp_path, capsys):
    run = shutil.copytree(GOLDEN.with_name("run_v1_clinic"), tmp_path / "run")
    waits = (np.arange(81) % 7 * 1000).astype("m8[ms]")
    table = parquet(wait=waits, **{x[0]: [*map(str, x[1:])] for x in zip(*clinic(), strict=True)})
    now, then = rows_of(predict(table, folder=run).out), (run / "predicted.csv").read_text()
    assert [row[0] for row in now] == [row[0] for row in rows_of(then)]
    assert np.allclose(np.array(now[1:], float), np.array(rows_of(then)[1:], float), atol=1e-5)
    words = command(tmp_path, "--missing", "x", table=table, target="visits")
    for epochs in 2, 3:
        output = succeed(capsys, *words, "--epochs", epochs).out
        assert f"Resuming at epoch {epochs - 1}" in output
        assert "earlier numflow" in output


def test_a_new_run_has_version_2(trained):
    assert json.loads((trained[0] / "run.json").read_text())["numflow_run"] == 2


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("weight", lambda x: x if x == "NA" else int(x) * 100),
        ("Size (cm)", lambda x: float(x) / 100),
        ("weight", ""),
        ("town", ""),
        ("town", lambda x: x[:2]),
    ],
)
def test_a_file_that_is_mostly_unlike_training_is_refused(
    predict, trained, tmp_path, capsys, name, change
):
    table = changed(plants(40), name, change)
    assert main(["predict", str(trained[0]), str(write(tmp_path / "odd.csv", table))]) == 1
    output = capsys.readouterr()
    assert not output.out
    assert repr(name) in output.err
    output = predict(table, *re.findall(r"--allow[\w-]+", output.err))
    assert len(rows_of(output.out)) == 41
    assert repr(name) in output.err


def test_a_few_odd_rows_are_counted_and_later_dates_are_ordinary(predict):
    assert predict(plants(40, seed=2)).err == ""
    table = changed(changed(plants(40), "Size (cm)", "9000", [3, 4]), "Size (cm)", "", [9])
    notes = predict(changed(table, "day", lambda x: x.replace("2024", "2025"))).err
    assert "2 rows whose 'Size (cm)' is far" in notes
    assert "1 row without 'Size (cm)'" in notes
    assert "40 rows whose 'day' is far" in notes


def test_predictions_have_the_format_that_the_name_says(predict, trained, tmp_path, capsys):
    table = changed(NEW, "id", lambda x: f"4321000000000000{x}")
    header, *rows = rows_of(text := predict(table, "--keep", "id").out)
    for name in "o.parquet", "o.TSV", "o.csv.gz":
        predict(table, "--keep", "id", "--out", tmp_path / name)
    stored = pq.read_table(tmp_path / "o.parquet").to_pydict()
    assert list(stored) == header
    assert stored["id"] == [row[0] for row in rows] == [row[0] for row in table[1:]]
    assert stored["prediction"] == [row[-1] for row in NEW[1:]]
    assert np.allclose(stored[header[2]], [float(row[2]) for row in rows], atol=1e-5)
    assert (tmp_path / "o.TSV").read_text() == text.replace(",", "\t")
    assert gzip.decompress((tmp_path / "o.csv.gz").read_bytes()).decode() == text
    words = "predict", trained[0], tmp_path / "new.csv", "--out", tmp_path / "o.xlsx"
    assert ".parquet" in refusal(capsys, *words)
    assert ".onnx" in refusal(capsys, "export", trained[0], "--out", tmp_path / "m.tflite")


def test_no_output_replaces_a_file_of_a_run(trained, tmp_path, capsys):
    run, data = shutil.copytree(trained[0], tmp_path / "run"), write(tmp_path / "new.csv", NEW)
    (tmp_path / "link").symlink_to(run / "run.json")
    before = contents_of(run)
    for out in *before, tmp_path / "link":
        for words in ["predict", run, data], ["predict", run / "model", data], ["export", run]:
            assert "Will not replace" in refusal(capsys, *words, "--out", out)
    assert contents_of(run) == before
    write(run / "p.csv", "").chmod(0o600)
    succeed(capsys, "predict", run, data, "--out", run / "p.csv")
    assert (run / "p.csv").stat().st_mode & 0o777 == 0o600


def test_a_model_of_x_train_predicts_x_test(predict, tmp_path, capsys):
    def part(table, name):
        return {f"{x[0]}_{name}": np.array(x[1:]) for x in zip(*table, strict=True)}

    np.savez(both := tmp_path / "both.npz", **part(TABLE, "train"), **part(NEW, "test"))
    np.savez(test := tmp_path / "test.npz", **part(NEW, "test"))
    run = tmp_path / "run"
    words = "--ignore", "id", "--epochs", 12, *SMALL
    succeed(capsys, "train", both, "--target", "kind_train", "--out", run, *words)
    rows = rows_of(succeed(capsys, "predict", run, both, "--keep", "kind_test").out)[1:]
    assert [row[0] for row in rows] == [row[1] for row in rows]
    for data, flags, length in (both, [], 12), (test, [], 12), (both, ["--part", "train"], 80):
        assert len(rows_of(succeed(capsys, "predict", run, data, *flags).out)) == 1 + length


def test_a_hooks_setting_is_text_if_its_factory_takes_text(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeed(capsys, *command(tmp_path, "--epochs", 1, "--hook", "checkpoint:directory=1_0,every=2"))
    assert any((tmp_path / "1_0").glob("checkpoint*"))

    def factory(a: "str | None", b: int, c="", d=0.5, e: "list[str]" = (), f: "str | None" = ""):
        return a, b, c, d, e, f

    monkeypatch.setitem(nf.hooks.named.BUILT_IN, "x", factory)
    options = arguments.parse(
        ["train", "digits", "--hook", "x:a=1e3,b=2,c=true,d=1,e=['a'],f=none"]
    )
    assert hook_flag.create(*options.hook[0]) == ("1e3", 2, "true", 1, ["a"], None)


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        (["--hidden", ",".join(["16384"] * 32)], 80),
        (["--hidden", "4096", "--batch-size", "9000"], 9000),
    ],
)
def test_a_model_that_cannot_fit_is_refused_before_it_is_built(
    tmp_path, capsys, monkeypatch, flags, rows
):
    monkeypatch.setattr(_memory, "available", lambda: 2**27)
    monkeypatch.setattr(network, "build", None)
    table = [["x", "kind"], *([i / 2, "ab"[i % 2]] for i in range(rows))]
    line = refusal(capsys, *command(tmp_path, *flags, table=table))
    assert re.search(rf"needs [\d,.]+ GiB.*{flags[-2]}", line)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_cannot_be_locked_is_used(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with run_folder.claim(tmp_path, {}, "", {}):
        assert (tmp_path / "run.json").exists()


def test_the_checkpoints_of_a_diverged_run_are_set_aside(tmp_path):
    with contextlib.suppress(nf.errors.NonFiniteError), run_folder.claim(tmp_path, {}, "a", {}):
        (tmp_path / "checkpoints").mkdir()
        write(tmp_path / "checkpoints" / "good", "weights")
        raise nf.errors.NonFiniteError
    with run_folder.claim(tmp_path, {}, "b", {}):
        assert [x.parent.name for x in tmp_path.glob("*/good")] == ["checkpoints.1.abandoned"]

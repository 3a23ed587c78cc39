"""`numflow train` on a file, and `numflow predict`."""

import contextlib
import io
import json
import pickle
import re
import shlex
import shutil

import numpy as np
import pytest
from support import ROOT, accuracy_in, run_python
from tables import HEADER, changed, plants, read, refusal, rows_of, succeed, text_of, write

import numflow as nf
from numflow.cli import arguments, network, run_folder
from numflow.cli.main import main
from numflow.cli.tables import delimited

TABLE, NEW = plants(), plants(12, seed=1)
SMALL = "--hidden", "16", "--learning-rate", "0.02", "--threads", "1"
GOLDEN = ROOT / "tests" / "goldens" / "run_v1"


def command(folder, *flags, out="run", table=TABLE):
    data = write(folder / "plants.csv", table)
    return "train", data, "--target", "kind", "--out", folder / out, *SMALL, *flags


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


def test_kept_columns_and_their_names_stay_text(predict):
    cells = ["=1+1", "+SUM(A1)", "-2+3", "@x", "\t=1", "-1.5", "+", "007", 'a,"b"\nc', "a\r=b"]
    table = [[*row, cell] for row, cell in zip(NEW, ["=name", *cells], strict=False)]
    output = predict(text_of(table, lineterminator="\r\n"), "--keep", "=name")
    expected = [f"'{cell}" for cell in ["=name", *cells[:5]]] + [*cells[5:9], "a\n=b"]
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


def test_predict_says_in_one_line_what_is_missing(trained, tmp_path, capsys):
    data = write(tmp_path / "new.csv", text_of(NEW).replace("weight", "wieght"))
    assert "did you mean 'wieght'?" in refusal(capsys, "predict", trained[0], data)
    assert "did you mean" in refusal(capsys, "predict", trained[0], tmp_path / "nwe.csv")
    assert "no rows" in refusal(capsys, "predict", trained[0], write(data, [HEADER]))
    assert "is not a run" in refusal(capsys, "predict", tmp_path, data)
    assert "is not a run" in refusal(capsys, "export", tmp_path, "--out", tmp_path / "x.onnx")
    for preprocessing, cause in (None, "nf.load"), ({"version": 2}, "upgrade"):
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


def test_another_run_or_other_files_are_refused(trained, tmp_path, capsys):
    before = contents_of(shutil.copytree(trained[0], tmp_path / "run"))
    for flags, table, cause in [
        (["--hidden", "8"], TABLE, "hidden is [16] and not [8]"),
        (["--target", "town"], TABLE, "target is 'kind' and not 'town'"),
        (["--ignore", "zip"], TABLE, "other data"),
        ([], changed(TABLE, "weight", "5", [2]), "other data"),
    ]:
        assert cause in refusal(capsys, *command(tmp_path, *flags, table=table))
    assert contents_of(tmp_path / "run") == before
    assert "not a run" in refusal(capsys, *command(tmp_path, out="."))
    assert "Not a directory" in refusal(capsys, *command(tmp_path, out="plants.csv"))
    with run_folder.claim(tmp_path / "busy", {}, "kind", ""):
        assert "Another process" in refusal(capsys, *command(tmp_path, out="busy"))
    (tmp_path / "run" / "run.json").write_text(json.dumps({"numflow_run": 2}))
    assert "upgrade" in refusal(capsys, *command(tmp_path))


def test_after_a_run_diverges_the_advice_can_be_followed(tmp_path, capsys):
    for rate in "1e30", "300":
        line = refusal(capsys, *command(tmp_path, "--learning-rate", rate))
        assert "try a lower --learning-rate" in line
    assert "no model yet" in refusal(capsys, "predict", tmp_path / "run", tmp_path / "plants.csv")
    assert "Resuming" not in succeed(capsys, *command(tmp_path, "--epochs", "1")).out


def test_a_regression_predicts_in_the_targets_units(predict, tmp_path, capsys):
    table = changed(TABLE, "Size (cm)", lambda x: float(x) + 1e9)
    output = succeed(capsys, *command(tmp_path, "--target", "size (CM)", table=table)).out
    error, baseline = map(float, re.findall(r"RMSE: (\S+)", output))
    assert "Regression of 'Size (cm)'" in output
    assert error < 9 < 25 < baseline
    header, *rows = rows_of(predict(NEW, folder=tmp_path / "run").out)
    assert header == ["prediction"]
    assert np.allclose([float(x) - 1e9 for [x] in rows], [float(r[1]) for r in NEW[1:]], atol=20)


def test_hooks_are_made_from_their_names(tmp_path, capsys, caplog):
    hooks = "--hook", "loss:every=2", "--hook", "stop_at_step:last_step=5"
    assert "\n5 steps" in succeed(capsys, *command(tmp_path, *hooks)).out
    assert re.findall(r"step (\d+).*loss = ", caplog.text) == ["2", "4", "5"]
    assert "No hook is named" in refusal(capsys, *command(tmp_path, "--hook", "cats"))
    assert "every" in refusal(capsys, *command(tmp_path, "--hook", "loss:often=1"))
    options = arguments.parse(["train", "digits", "--hook", "a:b=x,y/z,c=0.5,d=false"])
    assert options.hook == [("a", {"b": "x,y/z", "c": 0.5, "d": False})]


def test_a_workers_graph_can_be_built_elsewhere(tmp_path):
    recipe = network.Recipe("mlp", [16], 0.2, "adam", 0.02, 8, 2, 0)
    job = network.build, recipe, read(write(tmp_path / "t.csv", TABLE))
    build, *given = pickle.loads(pickle.dumps(job))
    wrapped = []
    training = build(*given, 1, 2, lambda optimizer: wrapped.append(optimizer) or optimizer)
    assert [type(optimizer) for optimizer in wrapped] == [nf.optimizers.Accumulate]
    assert training.steps_per_epoch == 2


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

"""`numflow.tabular` used without the command line."""

import json

import numpy as np
import pytest
from support import run_python
from tables import plants, write

from numflow.tabular import prediction, training_run
from numflow.tabular.columns.preprocessing import Preprocessing
from numflow.tabular.examples import read_examples
from numflow.tabular.settings import PredictionSettings, ReadingSettings, TrainingSettings


@pytest.fixture
def examples(tmp_path):
    return read_examples(write(tmp_path / "plants.csv", plants()), ReadingSettings(target="kind"))


def test_it_trains_and_predicts_from_settings_and_prints_nothing(examples, tmp_path, capsys):
    settings = TrainingSettings(hidden=(16,), learning_rate=0.02, epochs=12, out=tmp_path / "run")
    seen = []
    with training_run.begin(examples, settings) as trainer:
        result = trainer.fit(trainer.build(), on_point=lambda points: seen.append(points[-1]))
        trainer.save(result)
    assert (result.steps, result.kept_by, result.stopped_early) == (24, "val_loss", False)
    assert seen == result.points
    assert result.kept["val_loss"] < trainer.baseline["val_loss"]

    new = write(tmp_path / "new.csv", plants(12, seed=1))
    keeping = PredictionSettings(keep=["kind"])
    with prediction.predict(tmp_path / "run" / "model", new, keeping) as predictions:
        [rows] = predictions
    labels = np.take(predictions.target.classes, rows.outputs["probabilities"].argmax(1))
    assert labels.tolist() == rows.kept[0].to_pylist()
    assert capsys.readouterr().out == ""


def test_a_run_stores_its_preprocessing_before_it_trains(examples, tmp_path):
    with training_run.begin(examples, TrainingSettings(out=tmp_path / "run")):
        stored = json.loads((tmp_path / "run" / "run.json").read_text())["preprocessing"]
    assert Preprocessing.from_json(stored, "run.json") == examples.preprocessing


def test_the_estimators_need_none_of_the_command_lines_packages():
    run_python("""
        import sys
        sys.modules.update(dict.fromkeys(["pyarrow", "rich", "matplotlib"]))
        from numflow.estimators import MLPRegressor
        assert MLPRegressor(2, tol=9, n_iter_no_change=1).fit([[0], [1]], [0, 1]).n_iter_ == 3
    """)

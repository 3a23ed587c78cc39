import gzip
from pathlib import Path

import numpy as np
from support import accuracy_in
from tables import rows_of, succeed

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def test_the_idx_files_reach_88_percent_held_out_and_on_the_test_set(tmp_path, capsys):
    trained = succeed(capsys, "train", FOLDER / "train-images-idx3-ubyte.gz", "--out", tmp_path)
    predicted = succeed(capsys, "predict", tmp_path, FOLDER / "t10k-images-idx3-ubyte.gz")
    labels = gzip.decompress((FOLDER / "t10k-labels-idx1-ubyte.gz").read_bytes())[8:]
    right = np.array([row[0] for row in rows_of(predicted.out)[1:]], int) == list(labels)
    print(f"{trained.out}Test accuracy: {right.mean():.2%}")
    assert accuracy_in(trained.out) >= 88
    assert right.mean() >= 0.88

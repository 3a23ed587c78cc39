"""scikit-learn's handwritten digits as examples, for `numflow train digits`."""

from __future__ import annotations

from numflow.errors import InvalidArgumentError
from numflow.tabular.columns.cells import Spelling
from numflow.tabular.columns.preprocessing import Numbers, Preprocessing, Target, Usual
from numflow.tabular.examples import Examples


def read(validation: float, version: int) -> Examples:
    """Loads the digits, and holds out the fraction `validation`. The split takes no seed."""
    from sklearn.datasets import load_digits  # It is slow to import, and files do not need it.
    from sklearn.model_selection import train_test_split

    images, labels = load_digits(return_X_y=True)
    try:
        parts = train_test_split(
            (images / 16).astype("float32"),
            labels,
            test_size=validation,
            stratify=labels,
            random_state=0,
        )
    except ValueError as error:
        raise InvalidArgumentError(f"Change --validation: {error}") from None
    training, held_out = ({"numbers": parts[i], "target": parts[i + 2]} for i in (0, 1))
    pixels = Numbers("images", False, [8, 8], [0.0], [16.0], [])
    usual = {"images": Usual(1.0, [5.0], [9.0])} if version > 1 else {}
    target = Target("digit", list("0123456789"))
    preprocessing = Preprocessing(Spelling(), [pixels], [], target, usual, version)
    return Examples(preprocessing, training, held_out, ["Read scikit-learn's handwritten digits."])

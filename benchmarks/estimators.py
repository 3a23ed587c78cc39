"""The time of one `fit` on digits, against scikit-learn's MLPClassifier at the same settings.

Each round fits both, from the same initial weights, for the same number of epochs, on float32.
scikit-learn gets the faster of one BLAS thread and all. It takes about a minute.
"""

import statistics
import sys
import time
import warnings

import numpy as np
from rich.console import Console
from rich.table import Table
from sklearn import neural_network
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from numflow import estimators

TARGET, ROUNDS = 10, 5
CASES = (200, 200), (32, 100)  # The batch size and the epochs. The first are the defaults.

images, labels = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(
    np.float32(images / 16), labels, test_size=0.2, stratify=labels, random_state=0
)


def measure(library, blas_threads, **settings):
    """The seconds of a fit, and its held-out accuracy."""
    model = library.MLPClassifier(n_iter_no_change=np.inf, **settings)
    with threadpool_limits(blas_threads):
        start = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start
    with threadpool_limits(1):  # Idle BLAS threads spin, which would slow whoever is next.
        accuracy = model.score(X_test, y_test)
    time.sleep(0.2)
    return seconds, accuracy


def main():
    warnings.simplefilter("ignore", ConvergenceWarning)
    contestants = (estimators, None), (neural_network, 1), (neural_network, None)
    headings = "numflow", "scikit-learn", "Speed-up (range)", "Accuracies"
    table, is_met = Table("Batch", "Epochs", *headings), True
    for batch, epochs in CASES:
        for contestant in contestants:
            measure(*contestant, batch_size=batch, max_iter=1)  # Warms the kernel cache.
        rounds = [
            [measure(*c, batch_size=batch, max_iter=epochs, random_state=seed) for c in contestants]
            for seed in range(ROUNDS)
        ]
        ours, *peers = np.transpose(rounds, (1, 2, 0))
        theirs = min(peers, key=lambda peer: np.median(peer[0]))
        ratios = theirs[0] / ours[0]
        is_met &= statistics.median(ratios) >= TARGET and ours[1].mean() > theirs[1].mean() - 0.005
        table.add_row(
            str(batch),
            str(epochs),
            *(f"{np.median(side[0]) * 1e3:,.0f} ms" for side in (ours, theirs)),
            f"{statistics.median(ratios):.1f}x ({ratios.min():.1f} to {ratios.max():.1f})",
            f"{ours[1].mean():.2%} and {theirs[1].mean():.2%}",
        )
    Console(width=110).print(table)
    print(f"The target of {TARGET}x at equal accuracy is {'met' if is_met else 'missed'}.")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())

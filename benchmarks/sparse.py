"""`sparse_matmul` against the CSR products of SciPy and PyTorch, with equal results.

    python benchmarks/sparse.py

Each time is the best of several calls from Python. numflow's dense factor is a variable, and the
copy of its result is included. SciPy has one thread; the others are shown with one and with all.
"""

import warnings

import numpy as np
import scipy.sparse
import torch
from sorting import best_times

import numflow as nf

# Rows and columns, entries a row, and the dense factor's columns.
CASES = (3000, 5, 16), (20_000, 10, 64), (100_000, 10, 1), (100_000, 10, 16), (10_000, 50, 256)


def measure(size, degree, width, threads):
    rng = np.random.default_rng(0)
    values, places = rng.random(size * degree, "f"), rng.integers(size, size=(2, size * degree))
    matrix = scipy.sparse.csr_array((values, places.astype("int32")), (size, size))
    array = rng.standard_normal((size, width) if width > 1 else size, "float32")
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)
    dense = torch.from_numpy(array)
    torch.set_num_threads(threads)
    with nf.Graph() as graph:
        y = nf.sparse_matmul(matrix, nf.Variable(array))
    with nf.Session(graph, threads=threads) as session:
        functions = [lambda: matrix @ array, lambda: theirs @ dense, lambda: session.run(y)]
        for function in functions[1:]:
            np.testing.assert_allclose(function(), matrix @ array, atol=1e-4)
        # One at a time, because each library's threads spin for a while after a call.
        return [best_times([function], 10)[0] for function in functions]


if __name__ == "__main__":
    print(f"{'rows, entries a row, columns':30}threads     SciPy   PyTorch   numflow  (ms)")
    for threads in 1, torch.get_num_threads():
        for case in CASES:
            times = measure(*case, threads)
            ratio = times[-1] / min(times[:-1])
            print(f"{case!s:30}{threads:7}{''.join(f'{ms:10.3f}' for ms in times)}  {ratio:.2f}x")

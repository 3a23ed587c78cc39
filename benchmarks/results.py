"""Saved results: a folder for each kind of processor, and in it a JSON file for each benchmark."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
from pathlib import Path

FOLDER = Path(__file__).with_name("results")
VERSION = 1


def _circumstances():
    import numflow.backends.cpu.llvm.processor as host

    versions = {"python": platform.python_version()}
    for package in "numflow-engine", "numba", "numpy", "torch", "jax":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    machine = {
        "processor": next(names, platform.machine()),
        "target": host.target()[0],
        "vector_bits": 8 * host.vector_bytes(),
        "cores": len(os.sched_getaffinity(0)),
    }
    return {"date": str(datetime.date.today()), "machine": machine, "versions": versions}


def load(folder, benchmark):
    return json.loads((folder / f"{benchmark}.json").read_text())["workloads"]


def save(folder, benchmark, workload, result):
    """Replaces one workload's entry. Does nothing without a folder."""
    if folder is None:
        return
    circumstances = _circumstances()
    folder /= circumstances["machine"]["target"]
    folder.mkdir(parents=True, exist_ok=True)
    path, draft = folder / f"{benchmark}.json", folder / f"{benchmark}.part"
    entries = load(folder, benchmark) if path.exists() else {}
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.6g}"))
    entries[workload] = rounded | circumstances
    draft.write_text(json.dumps({"version": VERSION, "workloads": entries}, indent=1) + "\n")
    draft.replace(path)

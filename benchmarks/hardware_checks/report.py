"""The files of the hardware report, which are brought up to date at every result."""

import collections
import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import subprocess
import time
from pathlib import Path

VERSION = 1
_SOUND = "passed", "skipped"
_PACKAGES = "numba", "numba-cuda", "cuda-bindings", "numpy", "torch", "jax"


def describe_machine(cores, is_rehearsal):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    gpu = "none; a stand-in, whose times mean nothing" if is_rehearsal else "none"
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu = "; ".join(subprocess.check_output(query, text=True, timeout=10).splitlines())
    machine = {"date": str(datetime.date.today()), "processor": next(names, platform.machine())}
    machine |= {"cores": cores, "load at the start": round(os.getloadavg()[0], 1), "gpu": gpu}
    machine["python"] = platform.python_version()
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


class Report:
    """Results by part, in `folder`. An earlier report there is kept under a numbered name."""

    def __init__(self, folder, machine):
        folder.mkdir(parents=True, exist_ok=True)
        number, suffix = 1, ""
        while (folder / f"results{suffix}.jsonl").exists():
            number += 1
            suffix = f"-{number}"
        self._page = folder / f"report{suffix}.md"
        self._results, self._log = folder / f"results{suffix}.jsonl", folder / f"log{suffix}.txt"
        self._machine, self._start, self._has_ended = machine, time.monotonic(), False
        self._parts, self._part = {}, None
        self._append(self._results, json.dumps({"version": VERSION, "machine": machine}))
        self._write_page()

    @property
    def is_clean(self):
        return all(row["status"] in _SOUND for _, rows in self._parts.values() for row in rows)

    def begin(self, part, title):
        """Later results belong to `part`."""
        self._part, self._parts[part] = part, (title, [])
        print(f"[{self._elapsed():3.0f} s] {title}", flush=True)
        self._write_page()

    def add(self, name, status, note="", *, seconds=0.0, table=(), output=""):
        """Records a check. `table` holds its figures, as rows that map a heading to a value."""
        row = {"part": self._part, "name": name, "status": status, "seconds": round(seconds, 1)}
        row |= {"note": note, "table": table}
        if status not in _SOUND and output:
            self._append(self._log, f"===== {name}: {status} =====\n{output}")
        if status not in (*_SOUND, "not run"):
            print(f"        {status}: {name}", flush=True)
        self._parts[self._part][1].append(row)
        self._append(self._results, json.dumps(row))
        self._write_page()

    def finish(self):
        """Marks the report as complete, and returns its text."""
        self._has_ended = True
        return self._write_page()

    def _elapsed(self):
        return time.monotonic() - self._start

    def _append(self, path, line):
        with path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def _write_page(self):
        state = "Ended after" if self._has_ended else "Unfinished; last written after"
        lines = ["# Hardware report", "", f"{state} {self._elapsed():.0f} s.", ""]
        lines += [f"- {key}: {value}" for key, value in self._machine.items()]
        for title, rows in self._parts.values():
            counts = collections.Counter(row["status"] for row in rows)
            lines += ["", f"## {title}", "", ", ".join(f"{n} {s}" for s, n in counts.items())]
            for row in rows:
                if row["note"] or row["table"] or row["status"] not in (*_SOUND, "not run"):
                    lines += ["", f"**{row['name']}**: {row['status']}. {row['note']}".strip()]
                    lines += _markdown(row["table"])
        text = "\n".join(lines) + "\n"
        draft = self._page.with_suffix(".part")
        draft.write_text(text, "utf-8")
        draft.replace(self._page)
        return text


def _markdown(table):
    if not table:
        return []
    headings = list(dict.fromkeys(heading for row in table for heading in row))
    rows = [headings, ["---"] * len(headings)]
    rows += [[row.get(heading, "") for heading in headings] for row in table]
    return ["", *(f"| {' | '.join(map(str, cells))} |" for cells in rows)]

"""Fails if numflow/proto's generated files are out of date; with --write, writes them again.

Run it through `tox -e proto`, which pins the generator.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = Path("numflow", "proto")


def generated_under(root):
    return {path.name: path.read_bytes() for path in (root / FOLDER).glob("*_pb2.py*")}


def generate():
    stubs = Path(sys.executable).with_name("protoc-gen-mypy")
    sources = sorted(FOLDER / path.name for path in (ROOT / FOLDER).glob("*.proto"))
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--python_out={out}", f"--plugin={stubs}", f"--mypy_out=quiet:{out}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "--proto_path=."]
        subprocess.run([*protoc, *outputs, *sources], cwd=ROOT, check=True)
        return generated_under(Path(out))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    should_write = parser.parse_args().write
    old, new = generated_under(ROOT), generate()
    stale = sorted(name for name in old | new if old.get(name) != new.get(name))
    if stale and not should_write:
        sys.exit(f"Out of date in {FOLDER}: {', '.join(stale)}. Run: tox -e proto -- --write")
    for name in stale:
        if name in new:
            (ROOT / FOLDER / name).write_bytes(new[name])
        else:
            (ROOT / FOLDER / name).unlink()


if __name__ == "__main__":
    main()

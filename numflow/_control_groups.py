"""Linux's control groups, through which containers, systemd and Slurm limit a process."""

import os
from collections.abc import Iterator
from pathlib import Path


def folders(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and the folder of each group that may limit this process's use of `controller`.

    Those are its own groups and all above them. Some of the folders may not exist: a container can
    have its own group mounted as the top one.
    """
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, group = line.partition(":")[2].partition(":/")
        if not controllers or controller in controllers.split(","):
            for level in Path(group), *Path(group).parents:
                yield 1 if controllers else 2, root / "sys/fs/cgroup" / controllers / level

"""Only `numflow/_system.py` uses what differs by operating system."""

import re
import subprocess
import sys
from pathlib import Path

import psutil

from numflow import _system

_SYSTEM_SPECIFIC = re.compile(
    r"import (fcntl|resource)\b|sys\.platform|os\.name\b|platform\.system|hasattr\((os|signal)\b"
    r"|os\.(register_at_fork|fork|nice|fsync|fch\w+|gete?uid|getppid|sched_\w+|\w+xattr)\b"
    r"|signal\.(pthread_\w+|SIG(?!INT\b|_))|time\.(CLOCK_|clock_gettime|monotonic_ns)"
    r"|[\"'](/proc|/sys|/dev/)|call_c\(\""
)


def test_no_other_module_depends_on_the_operating_system():
    own = Path(_system.__file__)
    found = {
        path: _SYSTEM_SPECIFIC.findall(path.read_text("utf-8")) for path in own.parent.rglob("*.py")
    }
    assert [path for path, uses in found.items() if uses] == [own]


def test_a_childs_priority_is_lowered():
    with subprocess.Popen([sys.executable, "-Sc", "input()"], stdin=subprocess.PIPE) as child:
        _system.lower_priority(child.pid)
        niceness = psutil.Process(child.pid).nice()
        child.communicate(b"\n")
    assert niceness >= min(psutil.Process().nice() + 10, 19)

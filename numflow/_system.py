"""Everything that numflow does differently on different operating systems.

No other module tests the platform or calls a function that only some systems have, so a port
changes this file alone. It supports Linux and macOS.

The functions named `emit_*` write calls of the C library into a CPU kernel. They are part of the
kernel cache's fingerprint, as are this module's constants.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import math
import os
import resource
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

# Clocks and threads, in Python and in native code.

_WALL_CLOCK, _THREAD_CLOCK = int(time.CLOCK_MONOTONIC), int(time.CLOCK_THREAD_CPUTIME_ID)


def clock_ns() -> int:
    """The time on the monotonic clock that kernels read, in nanoseconds. Traces use this clock."""
    return time.clock_gettime_ns(_WALL_CLOCK)


class Emitter(Protocol):
    """The part of the CPU back end's kernel builder that the `emit_*` functions use."""

    def reserve(self, size: int) -> Any: ...
    def load(self, address: Any) -> Any: ...
    def call_c(self, name: str, signature: str, *arguments: Any) -> Any: ...


def emit_clock(code: Emitter, of_thread: bool = False) -> Any:
    """Emits a read of `clock_ns`, or of the nanoseconds for which the thread has had a core."""
    timespec = code.reserve(16)
    code.call_c(
        "clock_gettime", "int(int,*)", _THREAD_CLOCK if of_thread else _WALL_CLOCK, timespec
    )
    return code.load(timespec) * 10**9 + code.load(timespec + 8)


def emit_yield(code: Emitter) -> None:
    """Emits a call that offers the core to another thread."""
    code.call_c("sched_yield", "int()")


def emit_sleep(code: Emitter, microseconds: Any) -> None:
    code.call_c("usleep", "int(int)", microseconds)


def emit_copy(code: Emitter, target: Any, source: Any, size: Any) -> None:
    """Emits a copy of `size` bytes."""
    code.call_c("memmove", "word(*,*,word)", target, source, size)


def emit_wake(code: Emitter, pipe: Any, address: Any) -> None:
    """Emits a write of the byte at `address` to the writing end of an `os.pipe`."""
    code.call_c("write", "word(int,*,word)", pipe, address, 1)


def emit_thread_id(code: Emitter) -> Any:
    """Emits a call that returns the bits of `threading.get_ident()`."""
    return code.call_c("pthread_self", "word()")


# Processes and signals.

STOP_SIGNAL = signal.SIGTERM  # What a scheduler sends to ask a process to end.


def is_main_thread() -> bool:
    """Whether this is the one thread that may set signal handlers, and that runs them."""
    return threading.current_thread() is threading.main_thread()


def signal_main_thread(number: int) -> None:
    """Sends a signal to the main thread, which interrupts a system call that it waits in."""
    signal.pthread_kill(threading.main_thread().ident or 0, number)


def on_fork(**handlers: Callable[[], object]) -> None:
    """Registers `before`, `after_in_parent` and `after_in_child` handlers for `os.fork`."""
    os.register_at_fork(**handlers)


def lower_priority(process: int) -> None:
    """Makes a process that has just started take little besides cores that would be idle."""
    os.setpriority(os.PRIO_PROCESS, process, os.getpriority(os.PRIO_PROCESS, 0) + 10)


def is_orphan(parent: int) -> bool:
    """Whether the process `parent`, which started this one, has ended."""
    return os.getppid() != parent


# Files.

_ACL = "system.posix_acl_access"


def user_id() -> int:
    return os.geteuid()


def is_private(status: os.stat_result) -> bool:
    """Whether a file or folder belongs to this user, and nobody else may write to it."""
    return status.st_uid == user_id() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def names_open_file(path: Path) -> bool:
    """Whether `path` stands for a descriptor of this process, such as its standard output."""
    return str(path).startswith(("/dev/std", "/dev/fd/"))


def copy_permissions(source: str | os.PathLike[str], descriptor: int) -> None:
    """Copies the owner, group, ACL and mode, as far as this user and file system allow."""
    with contextlib.suppress(OSError):  # On failure the file stays private.
        status = os.stat(source)
        mode = stat.S_IMODE(status.st_mode) & 0o777
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, owner, group)
        if os.fstat(descriptor).st_gid != status.st_gid:
            # The file has a different group, which gets no more rights than everyone else has.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
        elif hasattr(os, "getxattr"):
            with contextlib.suppress(OSError):  # Most files have no ACL.
                os.removexattr(descriptor, _ACL)  # Drop the ACL inherited from the folder.
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _ACL, os.getxattr(source, _ACL))
        os.fchmod(descriptor, mode)


def sync_file(descriptor: int) -> None:
    """Writes a file's content to the drive. On macOS it may then still be in the drive's cache."""
    os.fsync(descriptor)


def sync_folder(folder: Path) -> None:
    """Makes a rename durable, except on shared and write-only folders that cannot be synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def try_lock(path: str | os.PathLike[str]) -> Iterator[bool]:
    """Locks a file or folder for the block, and yields False if someone else holds the lock.

    On a file system that has no locks it yields True.
    """
    descriptor, process, is_free = os.open(path, os.O_RDONLY), os.getpid(), True
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)
        yield is_free
    finally:
        if os.getpid() == process:  # Closing is not enough while a forked child has it open.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


# Limits on cores and memory. Containers, systemd and Slurm set them through Linux's control groups.

_ROOT = Path("/")
# By the version of a control group: the files with its CPU quota and period, the files with its
# memory limit and usage, and the entries of `memory.stat` that the kernel can reclaim.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes"),
    2: ("memory.max", "memory.current"),
}
_RECLAIMABLE = {
    1: ("total_active_file", "total_inactive_file"),
    2: ("active_file", "inactive_file", "slab_reclaimable"),
}


def cores() -> int:
    """How many cores this process may keep busy, by its affinity and its control groups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, _cpu_quota(_ROOT)))


def memory_left_by_limits() -> Iterator[int]:
    """The bytes left under each control group or ulimit that limits this process's memory."""
    yield from _free_in_groups()
    for kind, field in (resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            import psutil  # Slow to import.

            yield limit - getattr(psutil.Process().memory_info(), field, 0)


@functools.cache
def _cpu_quota(root: Path) -> float:
    """The smallest CPU quota, in cores, of the control groups that limit this process."""
    least = math.inf
    for version, folder in _control_groups("cpu", root):
        with contextlib.suppress(OSError, ValueError):  # No such file, or it says "max".
            words = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split()
            quota, period = map(int, words)
            least = min(least, quota / period) if quota > 0 else least
    return least


def _free_in_groups() -> Iterator[int]:
    """The bytes that are still free in each control group that has a memory limit."""
    for version, folder in _control_groups("memory", _ROOT):
        try:
            limit, used = (int((folder / name).read_text()) for name in _MEMORY_FILES[version])
        except (OSError, ValueError):  # No such file, or it says "max".
            continue
        with contextlib.suppress(OSError, ValueError):
            entries = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used -= sum(int(entries.get(entry, 0)) for entry in _RECLAIMABLE[version])
        yield limit - max(used, 0)


def _control_groups(controller: str, root: Path) -> Iterator[tuple[int, Path]]:
    """The version and the folder of each group that may limit this process's use of `controller`.

    Those are the process's own groups and all above them. Some of the folders may not exist: a
    container can have its own group mounted as the top one.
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

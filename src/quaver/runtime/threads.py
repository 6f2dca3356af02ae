"""How many threads to use, and the life of a thread team."""

import contextlib
import functools
import math
import os
import sys
import weakref
from collections.abc import Iterator
from ctypes import c_int64, c_void_p
from pathlib import Path

from quaver.codegen.cpu import team
from quaver.codegen.cpu.compiler import object_code
from quaver.codegen.cpu.targets import host_target
from quaver.errors import QuaverError
from quaver.runtime.loader import Library


def available_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    folders = [cgroups, cgroups / "cpu"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            folders += [base / part for base in folders[:2] for part in (own, *own.parents)]
    return min([cores or 1, *(quota for folder in folders for quota in _quotas(folder))])


def _quotas(cgroup: Path) -> Iterator[int]:
    """In cores, by the files of either version. No limit is spelled "max" in 2, and -1 in 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            text = " ".join((cgroup / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                yield math.ceil(quota / period)


@functools.cache
def team_library() -> Library:
    target = host_target("cpu:portable")
    return Library(object_code([team.source(target)], target, team.EXPORTED), team.EXPORTED)


class Team:
    """Native threads, started on first use and again in a forked child."""

    def __init__(self, size: int) -> None:
        if sys.platform == "win32":  # the team is built on pthreads
            raise QuaverError("the engine does not run on Windows itself; run Quaver under WSL 2")
        self.size = size
        self._handle = 0
        self._process = -1

    @property
    def handle(self) -> int:
        if self._process != os.getpid():
            library = team_library()
            self._handle = library.function("quaver_team_start", c_void_p, c_int64)(self.size)
            if not self._handle:
                raise QuaverError("there is not enough memory to start the engine's threads")
            self._process = os.getpid()
            # Not at exit, when another thread may still be running the engine.
            weakref.finalize(self, _stop, library, self._handle, self._process).atexit = False
        return self._handle


def _stop(library: Library, handle: int, process: int) -> None:
    if process == os.getpid():  # a forked child has none of these threads
        library.function("quaver_team_stop", None, c_void_p)(handle)

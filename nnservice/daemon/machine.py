"""What this process may use of the machine it runs on, by its affinity mask and its cgroups."""

import contextlib
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

_PROC = Path("/proc/self/cgroup")
_ROOT = Path("/sys/fs/cgroup")


def cores(membership: Path = _PROC, root: Path = _ROOT) -> int:
    """A fractional quota rounds down: a thread too many gets the whole group throttled."""
    quotas = [
        *_read(membership, root, "", "cpu.max"),
        *_read(membership, root, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits = [math.floor(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return max(1, min([len(os.sched_getaffinity(0)), *limits]))


def memory(membership: Path = _PROC, root: Path = _ROOT) -> int:
    limits = [*_read(membership, root, "", "memory.max"), *_read(membership, root, "memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *(int(limit) for [limit] in limits if limit.isdigit())])


def _read(membership: Path, root: Path, controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files in our cgroup and in each above it. Version 2 has the controller ""."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                with contextlib.suppress(OSError):
                    yield " ".join((root / controller / level / name).read_text() for name in names).split()

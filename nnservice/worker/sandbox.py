"""Confining a worker before it reads a model: Landlock for files and other processes, seccomp for everything else.

docs/security.md says what is promised. A forbidden call fails with EACCES or EPERM, and does not end the worker.
"""

import contextlib
import ctypes
import errno
import glob
import os
import platform
import site
import sys
import sysconfig
import tempfile
import termios
from pathlib import Path
from typing import Any

import nnservice

_SYSTEM = """
    /lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /etc/ld.so.cache /dev/urandom
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/sys/vm
    /sys/devices/system/cpu /sys/devices/system/node /sys/fs/cgroup /sys/kernel/mm
"""
_DRIVERS = "/sys /proc/driver /proc/devices /etc/OpenCL /opt/intel /opt/rocm* /usr/local/cuda*"
_DEVICES = "/dev/dri /dev/accel /dev/nvidia* /dev/kfd"

# A name that this machine's architecture lacks is ignored by libseccomp.
_ALLOWED = """
    read readv pread64 preadv write writev pwrite64 pwritev lseek close dup dup2 dup3 pipe pipe2 sendfile
    open openat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getdents64 getcwd mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat
    memfd_create ftruncate fallocate fsync fdatasync fadvise64
    brk mmap munmap mremap mprotect madvise msync mincore mbind get_mempolicy set_mempolicy membarrier
    sendmsg sendto recvmsg recvfrom shutdown getsockname getpeername getsockopt setsockopt
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 timerfd_create timerfd_settime
    futex set_robust_list set_tid_address rseq arch_prctl exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn sigreturn sigaltstack
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times
    sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_max sched_get_priority_min
    getpid getppid gettid getuid geteuid getgid getegid getcpu getpriority getrandom getrusage getrlimit sysinfo uname
"""
_CLONE_THREAD = 0x10000
_PRCTLS = (15, 16, 0x53564D41)  # PR_SET_NAME, PR_GET_NAME, PR_SET_VMA
# F_DUPFD to F_SETFL, F_DUPFD_CLOEXEC and the seals. Not F_SETOWN, which has the kernel signal another process.
_FCNTLS = (0, 1, 2, 3, 4, 1030, 1033, 1034)
_IOCTLS = (termios.TCGETS, termios.FIONBIO, termios.FIOCLEX)
_DRIVER_IOCTLS = b"\0dFKb>"  # the families of NVIDIA's unified memory, DRM, NVIDIA, AMD's KFD, dma-buf and sync files
_TRUNCATION_ABI = 3


class _FileRights:
    """Landlock's rights, and the rules that all workers share. Working them out takes longer than applying them."""

    def __init__(self) -> None:
        from landlock import FSAccess, landlock_abi_version

        ctypes.set_errno(0)  # the library takes any errno for a failure, even one left by an earlier call
        self.stops_truncation = landlock_abi_version() >= _TRUNCATION_ABI
        self.everything = FSAccess.all()
        self._read, self._use, self._list = (
            FSAccess.READ_FILE,
            FSAccess.all_file() & ~FSAccess.EXECUTE,
            FSAccess.READ_DIR,
        )
        self.read_folder = self._read | self._list
        making = FSAccess.MAKE_DIR | FSAccess.MAKE_REG | FSAccess.MAKE_SYM
        self.scratch = self._use | self._list | making | FSAccess.REMOVE_DIR | FSAccess.REMOVE_FILE
        self.common = self.rules(_SYSTEM.split() + _python_installation(), ["/dev/null"])

    def rules(self, readable: list[str], devices: list[str]) -> list[tuple[str, int]]:
        return [
            (path, int(rights | self._list if os.path.isdir(path) else rights))
            for patterns, rights in ((readable, self._read), (devices, self._use))
            for path in _existing(patterns)
        ]


class Sandbox:
    """The fork server makes one, to find out once what the system offers. Each worker then enters it."""

    def __init__(self) -> None:
        self.gaps: list[str] = []
        """What is not enforced here, and why."""
        self._landlock = self._seccomp = False
        try:
            self._files, self._landlock = _FileRights(), True
            if not self._files.stops_truncation:
                self.gaps.append("workers can truncate the files that they can read: Landlock is older than Linux 6.2")
        except (ImportError, OSError, ValueError) as error:
            self.gaps.append(f"workers can open the daemon's files and memory: no Landlock ({_first_line(error)})")
        try:
            self._filter = _system_call_filter()
            _try_in_child(self._filter)
            self._seccomp = True
        except (ImportError, OSError, RuntimeError) as error:
            self.gaps.append(
                "workers can open sockets, start programs and signal other processes: "
                f"no seccomp ({_first_line(error)})"
            )

    def enter(self, scratch: str | None, device: str) -> None:
        """Call it while the process has one thread. A mechanism that was available and now fails is an error."""
        accelerated = device.lower() not in ("", "cpu")
        if scratch:
            os.environ["TMPDIR"] = os.environ["HOME"] = tempfile.tempdir = scratch
        if self._landlock:
            self._restrict_files(scratch, accelerated)
        if self._seccomp:
            self._restrict_calls(accelerated)

    def _restrict_files(self, scratch: str | None, accelerated: bool) -> None:
        from landlock import Ruleset

        files = self._files
        own = [("/proc/self", files.read_folder), *([(scratch, files.scratch)] if scratch else [])]
        rules = [*files.common, *own, *(files.rules(_DRIVERS.split(), _DEVICES.split()) if accelerated else ())]
        ctypes.set_errno(0)
        ruleset = Ruleset(files.everything)
        for path, rights in rules:
            ruleset.allow(path, rules=rights)
        ruleset.apply()

    def _restrict_calls(self, accelerated: bool) -> None:
        from pyseccomp import ALLOW, EQ, MASKED_EQ, Arg

        for name in ("kill", "tgkill"):  # abort() signals its own process
            self._filter.add_rule(ALLOW, name, Arg(0, EQ, os.getpid()))
        for family in _DRIVER_IOCTLS if accelerated else ():
            self._filter.add_rule(ALLOW, "ioctl", Arg(1, MASKED_EQ, 0xFF00, family << 8))
        self._filter.load()


def _system_call_filter() -> Any:
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter

    calls = SyscallFilter(ERRNO(errno.EPERM))
    for name in _ALLOWED.split():
        calls.add_rule(ALLOW, name)
    # Threads, but no processes. A filter cannot see clone3's flags, and ENOSYS makes the C library use clone.
    flags = 1 if platform.machine() == "s390x" else 0
    calls.add_rule(ALLOW, "clone", Arg(flags, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    calls.add_rule(ERRNO(errno.ENOSYS), "clone3")
    # These take a process id, and 0 is the caller.
    calls.add_rule(ALLOW, "sched_setaffinity", Arg(0, EQ, 0))
    calls.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0), Arg(2, EQ, 0))  # reading a limit, not raising it
    calls.add_rule(ALLOW, "setpriority", Arg(0, EQ, os.PRIO_PROCESS), Arg(1, EQ, 0))
    for name, position, values in ("prctl", 0, _PRCTLS), ("fcntl", 1, _FCNTLS), ("ioctl", 1, _IOCTLS):
        for value in values:
            calls.add_rule(ALLOW, name, Arg(position, EQ, value))
    return calls


def _try_in_child(calls: Any) -> None:
    """Only loading a filter shows whether the kernel, and any filter that we already run under, will accept it."""
    if (pid := os.fork()) == 0:
        with contextlib.suppress(OSError):
            calls.load()
            os._exit(0)
        os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise OSError("the kernel refused the filter")


def _python_installation() -> list[str]:
    """Not all of `sys.path`: a checkout or a working directory on it may hold credentials and models too."""
    libraries = [entry for entry in sys.path if entry and glob.glob("*.dist-info", root_dir=entry)]
    return [
        *(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix)),
        *map(sysconfig.get_path, ("stdlib", "platstdlib")),
        *site.getsitepackages(),
        *libraries,
        *filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")),
        str(Path(nnservice.__file__).parent),
    ]


def _existing(patterns: list[str]) -> list[str]:
    paths = (path for pattern in patterns for path in (glob.glob(pattern) if pattern.endswith("*") else [pattern]))
    return sorted({os.path.realpath(path) for path in paths if os.path.exists(path)})


def _first_line(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error).partition("\n")[0]

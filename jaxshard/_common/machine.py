"""The cores and memory that this process may use, within the limits of Linux's control groups, v1 or v2.

A process is in one group for each controller, and the limits of all the groups above it bind too. Slurm, for one, puts
a job's limit several levels above its tasks. A limit that is absent or cannot be read counts as infinity.

The processes of one job on a node share its memory. Their launcher, or JAX, tells how many they are.
"""

import functools
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_V2 = ""  # Its one hierarchy has no controller's name.
# The variables in which launchers give the count of a job's processes on this node: torchrun and its like, Open MPI,
# MPICH and Intel MPI, MVAPICH, and Cray's two.
_LOCAL_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
)


def cores() -> int:
    """Returns the cores that this process may use, by its affinity and its container's or job's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(count, _cpu_limit()))


def ram() -> int:
    """Returns the bytes that this process may use, by the machine's size and its container's or job's limit."""
    return int(min(_memory_limits()))


def default_threads() -> int:
    return min(cores(), 32)


def default_memory() -> int:
    """Returns this process's share of a quarter of the memory."""
    node, task = _memory_limits()
    in_task = _count("LOCAL_WORLD_SIZE")  # Slurm may start one task, and that task the processes.
    return int(min(node / local_processes(), task / in_task)) // 4


def most_default_memory() -> int:
    """Returns what `default_memory` would be if this process had the node to itself."""
    return ram() // 4


def local_processes() -> int:
    """Returns how many processes of this job run on this node."""
    return max(_slurm_tasks() * _count("LOCAL_WORLD_SIZE"), _jax_processes(), *map(_count, _LOCAL_COUNTS))


def _count(variable: str) -> int:
    text = os.environ.get(variable, "")
    return max(int(text), 1) if text.isdecimal() else 1


def _slurm_tasks() -> int:
    """Returns the tasks that srun has started on this node. "8(x2),4" is 8 on each of two nodes, and 4 on a third."""
    node = os.environ.get("SLURM_NODEID", "")
    nodes_before = int(node) if node.isdecimal() else 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        nodes_before -= int(nodes or 1)
        if nodes_before < 0:
            return max(int(tasks), 1)
    return 1


def _jax_processes() -> int:
    """Returns the local processes that `jax.distributed.initialize` points to, without starting JAX's backends.

    With a coordinator on loopback they are all here. Otherwise, processes that each see some of the node's GPUs are
    taken to use all of them between them.
    """
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    count = getattr(state, "num_processes", None) or 1
    if count == 1 or re.match(r"(localhost|127\.[\d.]+|\[::1\]):", getattr(state, "coordinator_address", None) or ""):
        return count
    visible = sys.modules["jax"].config.values.get("jax_cuda_visible_devices", "all")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if visible == "all" else visible
    gpus = len(list(_ROOT.glob("proc/driver/nvidia/gpus/*")))
    return min(max(gpus // len(visible.split(",")), 1), count) if visible else 1


@functools.cache
def _memory_limits() -> tuple[float, float]:
    """Returns the bytes that this process shares with the node's others, and those that its Slurm task has alone.

    Above `memory.high` a process is not killed, but is slowed to a crawl.
    """
    files = [group / "memory.limit_in_bytes" for group in _groups("memory")]
    files += [group / name for group in _groups(_V2) for name in ("memory.max", "memory.high")]
    limits = {False: float(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")), True: math.inf}
    for file in files:
        is_task = bool(re.fullmatch(r"task_\d+", file.parent.name))
        limits[is_task] = min(limits[is_task], _number(_read(file)))
    return limits[False], limits[True]


def _cpu_limit() -> float:
    """Returns the quota in cores, perhaps a fraction. A group's set of cores shows in the affinity, so is left out."""
    pairs = [(_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")) for group in _groups("cpu")]
    for group in _groups(_V2):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        pairs.append((quota, period))
    limits = [_number(quota) / int(period) for quota, period in pairs if _number(period) < math.inf]
    return min(limits, default=math.inf)


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def _number(text: str) -> float:
    """Parses a limit. No limit is written as "max" or as -1."""
    return int(text) if text.isdecimal() and int(text) else math.inf


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's group and of those above it, as far as they can be seen."""
    own = _own_group(controller)
    if own is None:
        return
    for top, folder in _mounts(controller):
        if own.is_relative_to(top) and ".." not in own.parts:
            below = own.relative_to(top)
            yield from (folder / level for level in (below, *below.parents))


def _own_group(controller: str) -> PurePosixPath | None:
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():  # Such as "3:cpu,cpuacct:/slurm/job_7".
        match = re.fullmatch(r"\d+:([^:]*):(.*)", line)
        if match and controller in match[1].split(","):
            return PurePosixPath(match[2])
    return None


def _mounts(controller: str) -> Iterator[tuple[str, Path]]:
    """Yields the top group and the folder of each mount of the hierarchy. A container often gets only a subtree."""
    lines = _read(_ROOT / "proc/self/mountinfo").splitlines()
    if not lines:
        yield "/", _ROOT / "sys/fs/cgroup" / controller
    for line in lines:  # Such as "40 36 0:36 /docker/1f /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory".
        match = re.fullmatch(r"\S+ \S+ \S+ (\S+) /(\S*) .* - (cgroup2?) \S* (\S+)", line)
        if not match:
            continue
        top, folder, kind, options = match.groups()
        controllers = [_V2] if kind == "cgroup2" else options.split(",")
        if controller in controllers:
            yield _unescaped(top), _ROOT / _unescaped(folder)


def _unescaped(path: str) -> str:
    """Restores the spaces and backslashes that the list of mounts has as octal codes."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def unnamed_file(label: str) -> int:
    """Returns the descriptor of a new file that has no name, so that no kill can leave it behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    with tempfile.TemporaryFile() as file:  # macOS.
        return os.dup(file.fileno())

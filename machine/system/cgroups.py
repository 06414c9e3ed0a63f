"""The limits that control groups, v1 and v2, put on this process.

The files are those of Linux's admin-guide/cgroup-v2, admin-guide/cgroup-v1/memory and
scheduler/sched-bwc. `root` is where /proc and /sys are found.
"""

import os
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NamedTuple

from rowband.machine.system.kernel_files import count, entry, read

_USUAL_PLACE = "/sys/fs/cgroup"


class _Counter(NamedTuple):
    """Files of a group's folder, and keys of its memory.stat."""

    usage_file: str
    limit_files: tuple[str, ...]
    # The least limit of the group and its ancestors, those hidden from a container included.
    limit_keys: tuple[str, ...]
    # What counts as used, but is dropped when memory runs short. v1 has no such key for slab.
    reclaimable_keys: tuple[str, ...]


_COUNTERS = (
    # Past memory.high nothing is killed, but the process is throttled almost to a halt.
    _Counter(
        "memory.current",
        ("memory.max", "memory.high"),
        (),
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
    # v1 limits memory, and also memory and swap together.
    *(
        _Counter(
            f"{prefix}.usage_in_bytes",
            (f"{prefix}.limit_in_bytes",),
            (f"hierarchical_{name}_limit",),
            ("total_active_file", "total_inactive_file"),
        )
        for prefix, name in (("memory", "memory"), ("memory.memsw", "memsw"))
    ),
)


class _Mount(NamedTuple):
    controllers: set[str]  # v2's one hierarchy has the empty name, as in /proc/self/cgroup
    top: str  # the group that the mount shows, which in a container is seldom "/"
    folder: str


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def _mounts(root: str) -> Iterator[_Mount]:
    for line in read(root, "proc/self/mountinfo").split("\n"):
        mount, _, file_system = (part.split(" ") for part in line.partition(" - "))
        if file_system[0] in ("cgroup", "cgroup2") and len(mount) > 4:
            controllers = file_system[-1] if file_system[0] == "cgroup" else ""
            yield _Mount(set(controllers.split(",")), *map(_unescaped, mount[3:5]))


def _folders(root: str, controller: str) -> Iterator[str]:
    """Of the process's groups, and of those visible ancestors whose limits bind them."""
    groups = {"": "/", controller: "/"}
    places = {"": "", controller: controller}
    for line in read(root, "proc/self/cgroup").split("\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        for name in groups.keys() & controllers.split(",") if path else ():
            groups[name], places[name] = path, controllers
    mounts = list(_mounts(root)) or [
        _Mount({name}, "/", f"{_USUAL_PLACE}/{place}")
        for name in groups
        for place in {name, places[name]}
    ]
    for mount in mounts:
        for name in groups.keys() & mount.controllers:
            folder = os.path.join(root, mount.folder.lstrip("/"))
            yield from _ancestry(folder, mount.top, PurePosixPath(groups[name]), controller)


def _ancestry(folder: str, top: str, group: PurePosixPath, controller: str) -> Iterator[str]:
    """From the group upwards. A mount of some other part of the hierarchy shows none of them."""
    if not group.is_relative_to(top) or ".." in (names := group.relative_to(top).parts):
        return
    yield os.path.join(folder, *names)
    for depth in reversed(range(len(names))):
        ancestor = os.path.join(folder, *names[:depth])
        if read(ancestor, f"{controller}.use_hierarchy") == "0":
            return  # this v1 group is not charged for its children
        yield ancestor


def core_limits(root: str) -> Iterator[int]:
    """Each quota of processor time, rounded up to whole cores."""
    for folder in _folders(root, "cpu"):
        version_1 = read(folder, "cpu.cfs_quota_us"), read(folder, "cpu.cfs_period_us")
        for pair in (read(folder, "cpu.max").partition(" ")[::2], version_1):
            quota, period = map(count, pair)
            if quota and period:
                yield -(-quota // period)


def memory_headrooms(root: str) -> Iterator[int]:
    """The bytes that are left under each limit."""
    for folder in _folders(root, "memory"):
        stat = read(folder, "memory.stat")
        for counter in _COUNTERS:
            used = count(read(folder, counter.usage_file)) or 0
            used -= min(sum(entry(stat, key) or 0 for key in counter.reclaimable_keys), used)
            limits = [count(read(folder, name)) for name in counter.limit_files]
            limits += (entry(stat, key) for key in counter.limit_keys)
            yield from (limit - used for limit in limits if limit is not None)

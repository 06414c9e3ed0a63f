import os

import pytest

import rowband as rb
from rowband.machine.system import threads_from_environment
from rowband.machine.system.linux import Linux

GIB = 1 << 30


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Writes a /proc and /sys for a machine with 32 visible cores."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)

    def write(files):
        for name, text in files.items():
            path = tmp_path / name.replace("CG", "sys/fs/cgroup")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return str(tmp_path)

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 32),
        ({"CG/cpu.max": "200000 100000"}, 2),
        ({"CG/cpu.max": "50000 100000"}, 1),
        ({"CG/cpu.max": "max 100000"}, 32),
        ({"CG/cpu.max": "nonsense"}, 32),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "CG/a/cpu.max": "250000 100000",
                "CG/a/b/cpu.max": "max 1",
            },
            3,
        ),
        ({"CG/cpu/cpu.cfs_quota_us": 200000, "CG/cpu/cpu.cfs_period_us": 100000}, 2),
        ({"CG/cpu/cpu.cfs_quota_us": -1, "CG/cpu/cpu.cfs_period_us": 100000}, 32),
        (
            {
                "proc/self/cgroup": "4:memory:/other\n3:cpu,cpuacct:/job",
                "CG/cpu,cpuacct/job/cpu.cfs_quota_us": 400000,
                "CG/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
            },
            4,
        ),
    ],
)
def test_cores_follow_the_quota(root, files, cores):
    assert Linux(root(files)).usable_cores() == cores


def test_cores_follow_the_affinity_mask(root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9})
    assert Linux(root({"CG/cpu.max": "800000 100000"})).usable_cores() == 2


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 8 * GIB),
        ({"CG/memory.max": "max"}, 8 * GIB),
        ({"CG/memory.max": 3 * GIB, "CG/memory.current": GIB}, 2 * GIB),
        (
            {
                "CG/memory.max": 3 * GIB,
                "CG/memory.current": 2 * GIB,
                "CG/memory.stat": f"inactive_file {GIB}",
            },
            2 * GIB,
        ),
        ({"CG/memory/memory.limit_in_bytes": 2 * GIB, "CG/memory/memory.usage_in_bytes": GIB}, GIB),
        ({"CG/memory/memory.limit_in_bytes": 9223372036854771712}, 8 * GIB),
    ],
)
def test_memory_follows_the_cgroup_limit(root, files, available):
    meminfo = {"proc/meminfo": f"MemTotal: 99999999 kB\nMemAvailable: {8 << 20} kB"}
    assert Linux(root(meminfo | files)).available_memory() == available


def mounted(top, folder, kind="cgroup", options="rw"):
    return f"40 36 0:36 {top} {folder} rw,relatime shared:9 - {kind} none {options}\n"


def limited(folder, limit, used=0):
    return {f"{folder}/memory.limit_in_bytes": limit, f"{folder}/memory.usage_in_bytes": used}


UNLIMITED = 9223372036854771712
CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/abc/job\n0::/",
    "proc/self/mountinfo": mounted("/docker/abc", "/sys/fs/cgroup/memory", options="rw,memory"),
}
HEADROOMS = {
    "high": ({"CG/memory.max": "max", "CG/memory.high": 3 * GIB, "CG/memory.current": GIB}, 2),
    "max below high": ({"CG/memory.max": GIB, "CG/memory.high": 3 * GIB}, 1),
    "an ancestor's high": (
        {"proc/self/cgroup": "0::/a/b", "CG/a/memory.high": 3 * GIB, "CG/a/b/memory.max": 5 * GIB},
        3,
    ),
    "slab": (
        {
            "CG/memory.max": 4 * GIB,
            "CG/memory.current": 4 * GIB,
            "CG/memory.stat": f"slab_unreclaimable {GIB}\nslab_reclaimable {2 * GIB}\n"
            f"slab {3 * GIB}\nshmem {GIB}\nfile {GIB}",
        },
        2,
    ),
    "a hidden ancestor": (
        limited("CG/memory", UNLIMITED, 2 * GIB)
        | {
            "CG/memory/memory.stat": f"hierarchical_memory_limit {4 * GIB}\ntotal_active_file {GIB}"
        },
        3,
    ),
    "memory and swap": (
        limited("CG/memory", 4 * GIB, GIB)
        | {
            "CG/memory/memory.memsw.limit_in_bytes": 4 * GIB,
            "CG/memory/memory.memsw.usage_in_bytes": 3 * GIB,
        },
        1,
    ),
    "a group below the mount's top": (
        CONTAINER | limited("CG/memory", 5 * GIB) | limited("CG/memory/job", 3 * GIB, GIB),
        2,
    ),
    "the mount's top": (CONTAINER | limited("CG/memory", 5 * GIB, GIB), 4),
    "a child named like the mount's top": (CONTAINER | limited("CG/memory/docker", GIB), 8),
    "a parent that is not charged": (
        CONTAINER
        | limited("CG/memory", GIB)
        | limited("CG/memory/job", 3 * GIB)
        | {"CG/memory/memory.use_hierarchy": 0, "CG/memory/job/memory.use_hierarchy": 0},
        3,
    ),
    "a mount of another group": (
        CONTAINER | limited("CG/memory", GIB) | {"proc/self/cgroup": "4:memory:/docker/abcd"},
        8,
    ),
    "outside the namespace": ({"proc/self/cgroup": "0::/../a", "CG/a/memory.max": GIB}, 8),
    "mounted elsewhere, with odd names": (
        {
            "proc/self/cgroup": "0::/a b/c:d",
            "proc/self/mountinfo": "cut off\n" + mounted(r"/a\040b", r"/my\040groups", "cgroup2"),
            "my groups/c:d/memory.max": 3 * GIB,
        },
        3,
    ),
}


@pytest.mark.parametrize("name", HEADROOMS)
def test_memory_follows_the_limits_that_bind_this_process(root, name):
    files, gibibytes = HEADROOMS[name]
    meminfo = {"proc/meminfo": f"MemAvailable: {8 << 20} kB"}
    assert Linux(root(meminfo | files)).available_memory() == gibibytes * GIB


@pytest.mark.parametrize(("group", "cores"), [("job", 3), ("docker", 32), ("", 3)])
def test_the_quota_is_found_through_the_mounts(root, group, cores):
    files = {
        "proc/self/cgroup": "5:cpuset:/other\n3:cpuacct,cpu:/docker/abc/job",
        "proc/self/mountinfo": mounted("/", "/sets", options="rw,cpuset")
        + mounted("/docker/abc", "/time", options="rw,cpu,cpuacct"),
        f"time/{group}/cpu.cfs_quota_us": 300000,
        f"time/{group}/cpu.cfs_period_us": 100000,
    }
    assert Linux(root(files)).usable_cores() == cores


def test_caches_are_read_by_level(root):
    caches = [
        ("Data", 1, "48K"),
        ("Instruction", 1, "32K"),
        ("Unified", 2, "2048K"),
        ("Unified", 3, ""),
    ]
    files = {
        f"sys/devices/system/cpu/cpu0/cache/index{index}/{name}": value
        for index, cache in enumerate(caches)
        for name, value in zip(("type", "level", "size"), cache, strict=True)
    }
    assert Linux(root(files)).cache_bytes() == (48 << 10, 2 << 20, 2 << 20)


def test_a_system_that_tells_nothing_gets_fallbacks(root):
    assert Linux(root({})).cache_bytes() == (32 << 10, 512 << 10, 8 << 20)
    assert Linux(root({})).available_memory() > 64 << 20


@pytest.mark.parametrize(
    ("own", "openmp", "threads"),
    [("3", "5", 3), ("", "5,2", 5), ("", "many", None), ("", "", None)],
)
def test_threads_from_the_environment(monkeypatch, own, openmp, threads):
    monkeypatch.setenv("ROWBAND_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert threads_from_environment() == threads


def test_a_bad_thread_variable_is_named(monkeypatch):
    monkeypatch.setenv("ROWBAND_NUM_THREADS", "0")
    with pytest.raises(rb.GeometryError, match="ROWBAND_NUM_THREADS='0'"):
        threads_from_environment()

import os

import pytest

import rowband as rb
from rowband.machine import system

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
    assert system.usable_cores(root(files)) == cores


def test_cores_follow_the_affinity_mask(root, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 9})
    assert system.usable_cores(root({"CG/cpu.max": "800000 100000"})) == 2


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
    assert system.available_memory(root(meminfo | files)) == available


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
    assert system.cache_bytes(root(files)) == (48 << 10, 2 << 20, 2 << 20)


def test_a_system_that_tells_nothing_gets_fallbacks(root):
    assert system.cache_bytes(root({})) == (32 << 10, 512 << 10, 8 << 20)
    assert system.available_memory(root({})) > 64 << 20


@pytest.mark.parametrize(
    ("own", "openmp", "threads"),
    [("3", "5", 3), ("", "5,2", 5), ("", "many", None), ("", "", None)],
)
def test_threads_from_the_environment(monkeypatch, own, openmp, threads):
    monkeypatch.setenv("ROWBAND_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert system.threads_from_environment() == threads


def test_a_bad_thread_variable_is_named(monkeypatch):
    monkeypatch.setenv("ROWBAND_NUM_THREADS", "0")
    with pytest.raises(rb.GeometryError, match="ROWBAND_NUM_THREADS='0'"):
        system.threads_from_environment()

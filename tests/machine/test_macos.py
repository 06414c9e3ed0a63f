"""What is made of a Mac's sysctl entries. The entries themselves are only read on a Mac."""

import sys

import pytest

from rowband.machine.system import macos

KIB, MIB = 1 << 10, 1 << 20
# An M1's plain entries describe its efficiency cores.
M1 = {
    "hw.logicalcpu": 8,
    "hw.l1dcachesize": 64 * KIB,
    "hw.l2cachesize": 4 * MIB,
    "hw.perflevel0.logicalcpu": 4,
    "hw.perflevel0.l1dcachesize": 128 * KIB,
    "hw.perflevel0.l2cachesize": 12 * MIB,
    "hw.perflevel0.cpusperl2": 4,
}
INTEL = {
    "hw.logicalcpu": 12,
    "hw.l1dcachesize": 32 * KIB,
    "hw.l2cachesize": 256 * KIB,
    "hw.l3cachesize": 9 * MIB,
}


@pytest.mark.parametrize(
    ("entries", "cores", "caches"),
    [
        (M1, 4, (128 * KIB, 3 * MIB, 12 * MIB)),
        (INTEL, 12, (32 * KIB, 256 * KIB, 9 * MIB)),
        (INTEL | {"hw.perflevel0.cpusperl2": 2}, 12, (32 * KIB, 256 * KIB, 9 * MIB)),
    ],
)
def test_the_performance_cores_are_described(monkeypatch, entries, cores, caches):
    monkeypatch.setattr(macos, "_sysctl", lambda name: entries.get(name, 0))
    assert (macos.MacOS().usable_cores(), macos.MacOS().cache_bytes()) == (cores, caches)


@pytest.mark.skipif(sys.platform != "darwin", reason="needs a Mac")
def test_this_mac_has_the_entries():
    assert all(map(macos._hardware, ("logicalcpu", "l1dcachesize", "l2cachesize")))
    assert not macos._sysctl("hw.no_such_entry")

"""The kernel sets, and which of them this CPU runs."""

import functools
import importlib
import os
from typing import NamedTuple

from rowband.machine.errors import UnsupportedError


class Isa(NamedTuple):
    """What the planner must know of a kernel set. engine/simd.h has the same figures."""

    lanes: int
    registers: int
    features: tuple[str, ...]
    # The time of a product of 16-bit integers, over that of one in float32.
    integer_share: float = 1.0
    multiplies_bytes: bool = False  # exactly, and twice as fast again


# Best first.
_ISAS = {
    ("x86_64", "avx512"): Isa(
        16, 32, ("AVX2", "FMA3", "AVX512F", "AVX512DQ", "AVX512BW", "AVX512VL"), 0.55, True
    ),
    ("x86_64", "avx2"): Isa(8, 16, ("AVX2", "FMA3"), 0.62),
    ("x86_64", "baseline"): Isa(4, 16, ()),
    ("aarch64", "baseline"): Isa(4, 32, ()),
}


# With AVX-512 but no VNNI, 16-bit integers save little but their bytes.
_SHARE_WITHOUT_VNNI = 0.95


@functools.cache
def describe_isa(architecture: str, name: str) -> Isa | None:
    isa, features = _ISAS.get((architecture, name)), _cpu_features()
    if isa and name == "avx512" and features.get("AVX512F") and not features.get("AVX512VNNI"):
        return isa._replace(integer_share=_SHARE_WITHOUT_VNNI, multiplies_bytes=False)
    return isa


def every_isa() -> list[tuple[str, str]]:
    """As (architecture, name)."""
    return list(_ISAS)


def isa_names(architecture: str) -> list[str]:
    return [name for family, name in _ISAS if family == architecture]


def this_architecture() -> str:
    name = os.uname().machine.lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _cpu_features() -> dict[str, bool]:
    # NumPy asks the CPU and the OS itself. /proc/cpuinfo describes the host under an emulator.
    for package in ("numpy._core", "numpy.core"):
        try:
            return dict(importlib.import_module(f"{package}._multiarray_umath").__cpu_features__)
        except (ImportError, AttributeError):
            continue
    return {}


def supported_isas() -> list[str]:
    """The kernel sets that this CPU and OS can run, best first."""
    architecture, features = this_architecture(), _cpu_features()
    return [
        name
        for name in isa_names(architecture)
        if all(features.get(feature) for feature in _ISAS[architecture, name].features)
    ]


def choose_isa() -> str:
    """The best kernel set, or the one that ROWBAND_ISA names."""
    supported = supported_isas()
    wanted = os.environ.get("ROWBAND_ISA", "").strip().lower()
    if not supported:
        raise UnsupportedError(f"rowband runs on x86-64 and AArch64, not {this_architecture()}")
    if wanted and wanted not in supported:
        raise UnsupportedError(
            f"ROWBAND_ISA={wanted!r} cannot run on this CPU; use one of {', '.join(supported)}"
        )
    return wanted or supported[0]

"""The kernel sets, and which of them this CPU runs."""

import functools
import importlib
import os
from typing import NamedTuple

from rowband.machine import _cpuid
from rowband.machine.errors import UnsupportedError
from rowband.machine.system import system


class Isa(NamedTuple):
    """What the planner must know of a kernel set. engine/simd.h has the same figures."""

    lanes: int
    registers: int
    features: tuple[str, ...]
    # The time of a product of 16-bit integers, over that of one in float32.
    integer_share: float = 1.0
    # The feature that sums products of bytes in one instruction, exactly and twice as fast again.
    dot_products: str = ""
    has_dot_products: bool = False


# Best first.
_ISAS = {
    ("x86_64", "avx512"): Isa(
        16,
        32,
        ("AVX2", "FMA3", "AVX512F", "AVX512DQ", "AVX512BW", "AVX512VL"),
        0.55,
        "AVX512VNNI",
        True,
    ),
    ("x86_64", "avx2"): Isa(8, 16, ("AVX2", "FMA3"), 0.62, "AVXVNNI"),
    ("x86_64", "baseline"): Isa(4, 16, ()),
    ("aarch64", "baseline"): Isa(4, 32, (), 1.0, "ASIMDDP"),
}


# With AVX-512 but no VNNI, 16-bit integers save little but their bytes.
_SHARE_WITHOUT_VNNI = 0.95


@functools.cache
def describe_isa(architecture: str, name: str) -> Isa | None:
    """As this CPU has it. One that it cannot run is described as most such CPUs have it."""
    isa, features = _ISAS.get((architecture, name)), _cpu_features()
    if isa is None or architecture != this_architecture() or name not in supported_isas():
        return isa
    isa = isa._replace(has_dot_products=features.get(isa.dot_products, False))
    is_slow = name == "avx512" and not isa.has_dot_products
    return isa._replace(integer_share=_SHARE_WITHOUT_VNNI) if is_slow else isa


def every_isa() -> list[tuple[str, str]]:
    """As (architecture, name)."""
    return list(_ISAS)


def isa_names(architecture: str) -> list[str]:
    return [name for family, name in _ISAS if family == architecture]


def this_architecture() -> str:
    name = system.architecture().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def _cpu_features() -> dict[str, bool]:
    # NumPy asks the CPU and the OS itself. /proc/cpuinfo describes the host under an emulator.
    for package in ("numpy._core", "numpy.core"):
        try:
            module = importlib.import_module(f"{package}._multiarray_umath")
            return {**module.__cpu_features__, "AVXVNNI": _cpuid.has_avx_vnni}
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

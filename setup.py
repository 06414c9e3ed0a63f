"""Build the Cython modules: the runtime once, the kernels once per instruction set, and each
module of the planner that has a .pxd file beside it."""

import os
import platform
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

STAGING = Path("build/pxd")
KERNEL_MODULES = ["_kernels", "_recurrence"]
RUNTIME_MODULES = ["_executor", "_memory", "_pool", "_program", "_taps"]
LIMITED_API = [("Py_LIMITED_API", "0x030B0000")]

# A user's CFLAGS replaces Python's, so the optimisation level is given here. Contraction is off
# because the kernels spell out each fused multiply-add: no bit depends on the optimiser.
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-Wno-attributes"]
# Lets GCC unroll a whole register tile. Clang does so unasked, and ignores this.
FLAGS += ["--param=max-completely-peeled-insns=4000", "-Wno-unused-command-line-argument"]
X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"],
}


def stage(source: Path, target: Path) -> str:
    """Copy a file unless the copy is current, so that an unchanged module is not rebuilt."""
    if not target.exists() or target.read_bytes() != source.read_bytes():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(source.read_bytes())
    return str(target)


def stage_declarations(top: str) -> list[Path]:
    """Cython ignores package_dir, so it is shown the declarations under their import names."""
    declarations = sorted(Path(top).rglob("*.pxd"))
    for path in declarations:
        stage(path, STAGING / "rowband" / path)
        (STAGING / "rowband" / path.parent / "__init__.py").touch()
    (STAGING / "rowband/__init__.py").touch()
    return declarations


def engine_extensions() -> list[Extension]:
    declarations, planned = stage_declarations("engine"), stage_declarations("planner")
    changed = max((STAGING / "rowband" / path).stat().st_mtime for path in declarations)

    def extension(name: str, source: str, flags: list[str]) -> Extension:
        staged = stage(Path("engine", source), STAGING / "rowband/engine" / f"{name}.pyx")
        # Cython misses a change to a file that is reached by `from package cimport module`.
        if os.path.getmtime(staged) < changed:
            os.utime(staged)
        return Extension(
            f"rowband.engine.{name}",
            [staged],
            include_dirs=["engine"],
            depends=["engine/simd.h", *map(str, declarations + planned * (name == "_program"))],
            define_macros=LIMITED_API,
            py_limited_api=True,
            extra_compile_args=[*FLAGS, *flags, "-pthread"],
            extra_link_args=["-pthread"],
        )

    kernel_sets: dict[str, list[str]] = {"baseline": []}
    # The platform is the target's, where a cross build sets _PYTHON_HOST_PLATFORM.
    target = sysconfig.get_platform().replace("universal2", platform.machine())
    if target.endswith(("x86_64", "amd64")):
        kernel_sets |= X86_FLAGS
    return [
        *(
            extension(f"{name}_{isa}", f"{name}.pyx", flags)
            for name in KERNEL_MODULES
            for isa, flags in kernel_sets.items()
        ),
        *(extension(name, f"{name}.pyx", []) for name in RUNTIME_MODULES),
    ]


def planner_extensions() -> list[Extension]:
    """Their source is plain Python. The .pxd files give it C types, which `_program` reads too."""
    sources = [path.with_suffix(".py") for path in stage_declarations("planner")]
    return [
        Extension(
            ".".join(("rowband", *source.with_suffix("").parts)),
            [stage(source, STAGING / "rowband" / source)],
            define_macros=LIMITED_API,
            py_limited_api=True,
            extra_compile_args=["-O2", "-g0", "-ffp-contract=off"],
        )
        for source in sources
    ]


def translated(extensions: list[Extension], **directives: bool) -> list[Extension]:
    return cythonize(
        extensions,
        include_path=[str(STAGING)],
        compiler_directives={"language_level": 3, **directives},
    )


def packages() -> list[str]:
    """src/rowband links to the top-level folders for the type checker; the build needs no link."""
    linked = ["engine", "planner", "machine"]
    own = [path for path in Path("src/rowband").iterdir() if path.name not in linked]
    folders = [path for top in (*own, *map(Path, linked)) for path in top.rglob("__init__.py")]
    names = (".".join(path.parent.parts).removeprefix("src.rowband.") for path in folders)
    return ["rowband", *sorted(f"rowband.{name}" for name in names)]


setup(
    packages=packages(),
    package_dir={
        "rowband": "src/rowband",
        "rowband.engine": "engine",
        "rowband.planner": "planner",
        "rowband.machine": "machine",
    },
    package_data={"rowband": ["py.typed"], "rowband.engine": ["*.pyi"], "": ["standard.json"]},
    include_package_data=False,
    ext_modules=[
        *translated(engine_extensions(), boundscheck=False, cdivision=True, auto_pickle=False),
        *translated(
            planner_extensions(),
            annotation_typing=False,
            infer_types=True,
            overflowcheck=True,
            auto_pickle=True,
        ),
    ],
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build_ext": {"parallel": os.cpu_count() or 1},
    },
)

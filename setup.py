"""Build the Cython modules: the runtime once, the kernels once per instruction set, and each
module of the planner that has a .pxd file beside it."""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

STAGING = Path("build/pxd")
KERNEL_MODULES = ["_kernels", "_recurrence"]
RUNTIME_MODULES = ["_executor", "_files", "_memory", "_pool", "_program", "_taps"]
LIMITED_API = [("Py_LIMITED_API", "0x030B0000")]

# The kernels are compiled for one architecture, which a universal Python would make two.
if sys.platform == "darwin":
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
# A cross build names it in _PYTHON_HOST_PLATFORM.
TARGET = sysconfig.get_platform().replace("universal2", platform.machine())

# A user's CFLAGS replaces Python's, so the optimisation level is given here. Contraction is off
# because the kernels spell out each fused multiply-add: no bit depends on the optimiser.
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-ffp-contract=off", "-fno-math-errno", "-Wno-attributes"]
# A tile's sums stay in registers only if every loop over them is unrolled, however long its body.
GCC_UNROLLING = ["--param=max-completely-peeled-insns=4000"]
CLANG_UNROLLING = ["-mllvm", "-unroll-threshold=1500"]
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
    headers = sorted(Path("engine").glob("*.h"))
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
            depends=[*map(str, headers + declarations + planned * (name == "_program"))],
            define_macros=LIMITED_API,
            py_limited_api=True,
            extra_compile_args=[*FLAGS, *flags, "-pthread"],
            extra_link_args=["-pthread"],
        )

    kernel_sets: dict[str, list[str]] = {"baseline": []}
    if TARGET.endswith(("x86_64", "amd64")):
        kernel_sets |= X86_FLAGS
    return [
        *(
            extension(f"{name}_{isa}", f"{name}.pyx", flags)
            for name in KERNEL_MODULES
            for isa, flags in kernel_sets.items()
        ),
        *(extension(name, f"{name}.pyx", []) for name in RUNTIME_MODULES),
    ]


def machine_extensions() -> list[Extension]:
    source = stage(Path("machine/_cpuid.pyx"), STAGING / "rowband/machine/_cpuid.pyx")
    name = "rowband.machine._cpuid"
    return [Extension(name, [source], define_macros=LIMITED_API, py_limited_api=True)]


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


class Build(build_ext):
    command_name = "build_ext"  # by which it is given its options

    def is_clang(self) -> bool:
        return b"clang" in subprocess.check_output([*self.compiler.compiler_so, "--version"])

    def build_extensions(self) -> None:
        unrolling = CLANG_UNROLLING if self.is_clang() else GCC_UNROLLING
        for extension in self.extensions:
            if extension.name.startswith("rowband.engine."):
                extension.extra_compile_args = unrolling + extension.extra_compile_args
        super().build_extensions()


class BuildForWindows(Build):
    """With Zig's clang, since MSVC has no vector extensions and MinGW's GCC misaligns AVX's spills.

    It links the C runtime that Python uses, so that the two mean the same by a file descriptor.
    """

    def is_clang(self) -> bool:
        return True

    def get_ext_filename(self, name: str) -> str:
        return os.path.join(*name.split(".")) + ".pyd"

    def build_extension(self, extension: Extension) -> None:
        module = Path(self.get_ext_fullpath(extension.name))
        linked = Path(self.build_temp, extension.name, module.name)  # beside what is not shipped
        for path in (module, linked):
            path.parent.mkdir(parents=True, exist_ok=True)
        python = Path(os.environ.get("ROWBAND_WINDOWS_PYTHON", sys.base_prefix))
        command = [sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu"]
        command += ["-shared", "-s", "-DMS_WIN64", *extension.extra_compile_args]
        command += [f"-D{name}={value}" for name, value in extension.define_macros]
        command += [f"-I{folder}" for folder in (python / "include", *extension.include_dirs)]
        subprocess.run(
            [*command, *extension.sources, python / "libs/python3.lib", "-o", linked], check=True
        )
        self.copy_file(str(linked), str(module))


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
    package_data={"rowband": ["py.typed"], "": ["*.pyi", "standard.json"]},
    include_package_data=False,
    ext_modules=[
        *translated(engine_extensions(), boundscheck=False, cdivision=True, auto_pickle=False),
        *translated(machine_extensions()),
        *translated(
            planner_extensions(),
            annotation_typing=False,
            infer_types=True,
            overflowcheck=True,
            auto_pickle=True,
        ),
    ],
    cmdclass={"build_ext": BuildForWindows if TARGET == "win-amd64" else Build},
    options={
        "bdist_wheel": {"py_limited_api": "cp311"},
        "build_ext": {"parallel": os.cpu_count() or 1},
    },
)

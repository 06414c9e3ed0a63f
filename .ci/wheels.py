"""Build abi3 wheels into dist/, on x86-64 Linux. Compilers and Pythons come from conda-forge.

Linux's is built by GCC against glibc 2.17, and the others by Zig's clang.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANYLINUX = "manylinux_2_17_x86_64"


def run(*command: object, **environment: str) -> None:
    words = list(map(str, command))
    subprocess.run(words, env=os.environ | environment, stdout=subprocess.DEVNULL, check=True)


def from_conda_forge(name: str, platform: str, *packages: str) -> Path:
    """The folder that has these packages. It is made once."""
    folder = ROOT / "build/conda" / name
    if not (done := folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        options = "--yes", "--override-channels", "--channel=conda-forge", f"--platform={platform}"
        run("micromamba", "create", *options, "--prefix", folder, *packages)
        done.touch()
    return folder


def gcc(version: int, *flags: str) -> dict[str, str]:
    packages = f"gcc_impl_linux-64={version}", "sysroot_linux-64=2.17"
    folder = from_conda_forge(f"gcc-{version}", "linux-64", *packages)
    compiler = " ".join([f"'{folder}/bin/x86_64-conda-linux-gnu-gcc'", *flags])
    cache = "ccache " if shutil.which("ccache") else ""
    return {"CC": cache + compiler, "LDSHARED": f"{compiler} -shared -s", "CFLAGS": "-DNDEBUG"}


def windows_python() -> Path:
    return from_conda_forge("windows", "win-64", "python=3.11")


def _macos(architecture: str, zig_name: str, conda_name: str) -> dict[str, str]:
    python = from_conda_forge(conda_name, conda_name, "python=3.11")
    compiler = f"'{sys.executable}' -m ziglang cc -target {zig_name}-macos.11.0"
    return {
        "_PYTHON_HOST_PLATFORM": f"macosx-11.0-{architecture}",
        "CC": compiler,
        "LDSHARED": f"{compiler} -shared -undefined dynamic_lookup",
        "CFLAGS": f"-I'{python}/include/python3.11'",
    }


TARGETS = {
    "linux": lambda: gcc(12),
    "windows": lambda: {
        "_PYTHON_HOST_PLATFORM": "win-amd64",
        "ROWBAND_WINDOWS_PYTHON": str(windows_python()),
    },
    "macos-arm64": lambda: _macos("arm64", "aarch64", "osx-arm64"),
    "macos-x86_64": lambda: _macos("x86_64", "x86_64", "osx-64"),
}


def unpacked_sdist(work: Path) -> Path:
    """Wheels are built from this, so that they hold nothing stale, and the sdist is tested too."""
    shutil.rmtree(work, ignore_errors=True)
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", "--outdir", work, ROOT)
    (sdist,) = work.iterdir()
    with tarfile.open(sdist) as archive:
        archive.extractall(work, filter="data")
    return work / sdist.name.removesuffix(".tar.gz")


def built(python: str | Path, source: Path, made: Path, environment: dict[str, str]) -> Path:
    run(python, "-m", "build", "--no-isolation", "--wheel", "--outdir", made, source, **environment)
    (wheel,) = made.iterdir()
    return wheel


def build(target: str, source: Path) -> Path:
    made = source.parent / target
    wheel = built(sys.executable, source, made, TARGETS[target]())
    if target == "linux":
        checked = made / "checked"
        run(sys.executable, "-m", "auditwheel", "repair", "--plat", MANYLINUX, "-w", checked, wheel)
        (wheel,) = checked.iterdir()
    return wheel


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    targets, source = parser.parse_args().targets, unpacked_sdist(ROOT / "build/wheels/all")
    (ROOT / "dist").mkdir(exist_ok=True)
    for target in targets:
        print(shutil.copy(build(target, source), ROOT / "dist"))

"""The slow checks that make wheels: for other systems, and with the oldest tools and packages."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
import types
import zipfile

from sessions import BUILD, BUILDING, HERE, KERNEL_TESTS, ROOT, Session, on_each_isa, output

from rowband.machine.isa import supported_isas

wheels = types.SimpleNamespace(**runpy.run_path(str(ROOT / ".ci/wheels.py")))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]
SYSTEM_TESTS = "@tests/support/system_tests.txt"

# Each environment's extras and tests. The later extras need a later NumPy than the lowest.
LOWEST = {
    "numpy": (
        ["onnx", "calibrate"],
        [
            KERNEL_TESTS,
            *map(
                "tests/rowband/test_{}.py".format,
                ["conv2d", "calibration", "onnx_calls", "onnx_files"],
            ),
        ],
    ),
    "extras": (
        ["onnx", "calibrate", "images", "heic", "dask", "torch"],
        [
            *map("tests/rowband/cli/test_{}.py".format, ["photos", "maps", "scans", "writing"]),
            *map("tests/rowband/test_{}.py".format, ["io", "dask", "torch", "from_torch"]),
            *("-m", ""),
        ],
    ),
}


def uv(*arguments):
    return output(sys.executable, "-m", "uv", "--quiet", *arguments)


def wheel_for(*targets):
    with BUILDING:
        source = wheels.unpacked_sdist(BUILD / "wheels" / targets[0])
        return [wheels.build(target, source) for target in targets]


def wine(*command, **environment):
    """Its Python starts only with pipes or the null device for streams, so it inherits none."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    result = subprocess.run(["wine", *command], env=os.environ | environment, **streams)
    if result.returncode:
        raise OSError(f"{command} failed: {result.stdout.decode(errors='replace')}")


def windows():
    (wheel,), home = wheel_for("windows"), BUILD / "windows"
    shutil.rmtree(python := home / "Python 3.11 é", ignore_errors=True)
    shutil.copytree(wheels.windows_python(), python, symlinks=True)
    packages = python / "Lib/site-packages"
    target = "--target", packages, "--python-platform=windows", "--python-version=3.11"
    uv("pip", "install", *target, "pip", f"{wheel}[test]")
    environment = {
        "WINEPREFIX": str(home / "wine"),
        "WINEDEBUG": "-all",
        # conda-forge's own C runtime, since Wine's lacks some of what NumPy calls.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=d",
        "WINEPATH": f"{python}/Library/bin",
        "LC_ALL": "C.UTF-8",
        "PYTHONPATH": "",
        "ROWBAND_TEST_BUILD": "Z:" + str(packages).replace("/", "\\"),
    }
    wine("winecfg", "-v", "win10", **environment)
    compiler = sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-shared"
    library = home / "wine/drive_c/windows/system32/bcryptprimitives.dll"
    if not library.exists():
        output(*compiler, HERE / "process_prng.c", "-ladvapi32", "-o", library)
    command = "wine", str(python / "python.exe")
    # Again, by Windows' own pip, which also makes the command.
    again = "install", "--quiet", "--no-index", "--no-deps", "--force-reinstall"
    wine(command[1], "-m", "pip", *again, "--no-warn-script-location", f"Z:{wheel}", **environment)
    wine(python / "Scripts/rowband.exe", "machine", **environment)
    sessions = [
        # Under Wine, Dask's scheduler waits for ever for its clock to settle.
        Session("Windows", [SYSTEM_TESTS, "-k", "not on_a_cluster"], environment, 10),
        *on_each_isa("Windows", supported_isas(), [KERNEL_TESTS], environment, 4),
    ]
    return [session._replace(python=command) for session in sessions]


def macos():
    """Nothing can run here. Its headers and libraries must have all that the engine asks for."""
    (wheel,) = wheel_for("macos-arm64")
    with zipfile.ZipFile(wheel) as archive:
        starts = {archive.read(name)[:8] for name in archive.namelist() if name.endswith(".so")}
    if starts != {bytes.fromhex("cffaedfe 0c000001")}:
        raise OSError(f"{wheel} has modules that are not Mach-O for arm64")
    return [Session("macOS", ["tests/machine/test_macos.py"], {})]


def _lowest_environment(name, *requirements):
    shutil.rmtree(folder := BUILD / "lowest" / name, ignore_errors=True)
    uv("venv", "--python", sys.executable, folder)
    python = str(folder / "bin/python")
    options = "--python", python, "--resolution=lowest-direct"
    uv("pip", "install", *options, *requirements)
    return python


def _oldest_build():
    python = _lowest_environment("tools", "build>=1.2", *PROJECT["build-system"]["requires"])
    binutils = wheels.from_conda_forge("binutils", "linux-64", "binutils_impl_linux-64=2.35")
    compiler = wheels.gcc(11, f"-B'{binutils}/x86_64-conda-linux-gnu/bin'")
    with BUILDING:
        source = wheels.unpacked_sdist(BUILD / "wheels/lowest")
        return wheels.built(python, source, source.parent / "oldest", compiler)


def lowest():
    wheel, sessions = _oldest_build(), []
    for name, (extras, tests) in LOWEST.items():
        wanted = [each for extra in extras for each in EXTRAS[extra]]
        python = _lowest_environment(name, *PROJECT["project"]["dependencies"], *wanted)
        uv("pip", "install", "--python", python, wheel, "pytest", "hypothesis", "threadpoolctl")
        environment = {"PYTHONPATH": "", "ROWBAND_TEST_BUILD": str(BUILD / "lowest" / name)}
        sessions.append(Session(f"lowest {name}", tests, environment, 10, (python,)))
    return sessions

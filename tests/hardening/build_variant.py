"""Build the package into build/NAME/lib, with other flags and only some instruction sets.

The compiler and the target are named by the usual variables, such as CC.
"""

import argparse
import os
import shlex
from pathlib import Path

import setuptools  # noqa: F401 (provides distutils)

# isort: split
from distutils.core import run_setup

ROOT = Path(__file__).resolve().parents[2]
ISAS = ["avx512", "avx2", "baseline"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--isas", nargs="+", choices=ISAS, default=ISAS)
    parser.add_argument("--flags", type=shlex.split, default=[], help="these override setup.py's")
    options = parser.parse_args()

    os.chdir(ROOT)
    base = Path("build", options.name)
    for stale in base.glob("lib/**/*.py"):
        stale.unlink()
    command = ["--quiet", "build", f"--build-base={base}", f"--build-lib={base / 'lib'}"]
    distribution = run_setup("setup.py", command, stop_after="commandline")
    left_out = tuple(f"_{isa}" for isa in ISAS if isa not in options.isas)
    modules = distribution.ext_modules
    distribution.ext_modules = [module for module in modules if not module.name.endswith(left_out)]
    for module in distribution.ext_modules:
        module.extra_compile_args += options.flags
        module.extra_link_args += options.flags
    distribution.run_commands()


if __name__ == "__main__":
    main()

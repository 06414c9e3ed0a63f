"""Race this build's kernels against those of another compiler, on the pipelines.

The other is in build/clang/lib after `make test-clang`, or where ROWBAND_OTHER_BUILD says.
"""

import os
import sys
from pathlib import Path

import engines
from contest import Runner, Target, parse_options, race_group
from workloads import GROUPS, Case

OTHER = Path(os.environ.get("ROWBAND_OTHER_BUILD", Path(__file__).parents[1] / "build/clang/lib"))
TARGET = Target(0.9, 0.9)


def other_build(case: Case, threads: int) -> Runner:
    sys.path.insert(0, str(OTHER.resolve()))
    from rowband.engine import _pool

    if not Path(_pool.__file__).is_relative_to(OTHER.resolve()):
        raise FileNotFoundError(f"{OTHER} has no build")
    return engines.rowband(case, threads)


if __name__ == "__main__":
    options = parse_options(__doc__, ["pipelines"])
    field = {"rowband": other_build, "this build": engines.rowband}
    race_group(f"pipelines, built in {OTHER}", GROUPS["pipelines"], field, TARGET, options)

"""`rowband calibrate`: fit the planner's prices to this machine."""

import argparse
import json
import sys

from rowband._api.calibration import calibrate
from rowband._cli.failures import Subparsers


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "calibrate",
        help="fit the planner's prices to this machine",
        description="Time the kernels and fit the planner's prices to them. Prices change "
        "schedules and predicted times, never a result. Nothing else should be running meanwhile.",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="save the prices here (default: print them as JSON)"
    )
    parser.add_argument(
        "--seconds", type=float, default=20.0, help="how long to measure (default: 20)"
    )
    parser.set_defaults(handler=_calibrate)


def _calibrate(options: argparse.Namespace) -> None:
    if sys.stderr.isatty():
        print(f"measuring for about {options.seconds:g} s", file=sys.stderr)
    costs = calibrate(options.output, options.seconds)
    if options.output is None:
        print(json.dumps(costs.to_dict(), indent=2))
    else:
        print(f"wrote {options.output}; name it in ROWBAND_COSTS to plan and run with these prices")

"""`rowband machine`: the hardware as the planner sees it."""

import argparse
import json

from rowband._cli.failures import Subparsers
from rowband.machine.documents import check_writable
from rowband.machine.limits import Machine


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "machine",
        help="describe this machine",
        description="Describe this machine as the planner sees it. With the saved profile, "
        "'rowband plan --machine FILE' plans for it from anywhere.",
    )
    parser.add_argument("--json", action="store_true", help="print the profile as JSON")
    parser.add_argument("-o", "--output", metavar="FILE", help="also save the profile")
    parser.set_defaults(handler=_describe)


def _describe(options: argparse.Namespace) -> None:
    machine = Machine.detect()
    if options.output is not None:
        check_writable(options.output)
        machine.save(options.output)
    print(json.dumps(machine.to_dict(), indent=2) if options.json else machine)

"""Writes the listing of ONNX's schemas from the onnx package that is installed."""

import json

import onnx.defs

from rowband._importers.onnx.protos import OPERATORS, add_rare_operators
from rowband._importers.onnx.schemas import OLDEST_OPSET
from rowband._importers.onnx.standard import LISTING, entry_from_package
from rowband._importers.onnx.upgrades import UPGRADES


def listing(newest):
    """Each operator's versions, the newest first."""
    add_rare_operators()
    found = {"opset": newest}
    for op in sorted(name for name in {*OPERATORS, *UPGRADES} if "." not in name):
        entries = (entry_from_package(op, opset) for opset in range(newest, OLDEST_OPSET - 1, -1))
        found[op] = list({entry[0]: entry for entry in entries if entry}.values())
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    pairs = listing(onnx.defs.onnx_opset_version()).items()
    lines = (f'"{op}":{json.dumps(entries, separators=",:")}' for op, entries in pairs)
    LISTING.write_text("{" + ",\n".join(lines) + "}\n")

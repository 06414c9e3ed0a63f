"""Nodes of opsets 7 to 10 in the form that their operators have had since 11.

The onnx package's converter copies every weight, and gives Upsample other coordinates than ONNX
Runtime does.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rowband._graph.values import FLOAT32, INT64


class Upgraded(NamedTuple):
    op: str
    inputs: Sequence[Any]  # names, and arrays for new constants
    attributes: dict[str, Any]


_Upgrade = Callable[[Sequence[str], dict[str, Any]], Upgraded]


def _to_inputs(op: str, *moved: tuple[str, Any], **added: Any) -> _Upgrade:
    def upgrade(inputs: Sequence[str], given: dict[str, Any]) -> Upgraded:
        arrays = [np.array(given.pop(key), dtype) if key in given else "" for key, dtype in moved]
        return Upgraded(op, [*inputs, *arrays], added | given)

    return upgrade


def _resize(inputs: Sequence[str], given: dict[str, Any]) -> Upgraded:
    scales = np.array(given.pop("scales"), FLOAT32) if "scales" in given else inputs[1]
    attributes = {
        "mode": given["mode"].replace("bilinear", "linear"),
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "simple",
        "cubic_coeff_a": -0.75,
        "exclude_outside": 0,
        "extrapolation_value": 0.0,
    }
    return Upgraded("Resize", [inputs[0], "", scales], attributes)


def _top(inputs: Sequence[str], given: dict[str, Any]) -> Upgraded:
    count = [np.array([given.pop("k")], INT64)] if "k" in given else []
    return Upgraded("TopK", [*inputs, *count], given | {"largest": 1, "sorted": 1})


# For each operator: the first version that needs no upgrade, and the upgrade.
UPGRADES: dict[str, tuple[float, _Upgrade]] = {
    "Clip": (11, _to_inputs("Clip", ("min", FLOAT32), ("max", FLOAT32))),
    "DepthToSpace": (11, _to_inputs("DepthToSpace", mode="DCR")),
    "Pad": (11, _to_inputs("Pad", ("pads", INT64), ("value", FLOAT32))),
    "Resize": (11, _resize),
    "Scatter": (np.inf, _to_inputs("ScatterElements")),
    "Slice": (10, _to_inputs("Slice", ("starts", INT64), ("ends", INT64), ("axes", INT64))),
    "TopK": (11, _top),
    "Upsample": (np.inf, _resize),
}

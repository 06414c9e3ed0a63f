"""Race rowband's layers and pipelines against its peers, and print Markdown tables."""

import argparse
import os

import engines
from contest import Part, Target, parse_options, race_group
from measuring import fma_peak_gflops
from workloads import CASES, GROUPS

TARGETS = {"layers": Target(1.3, 0.9), "pipelines": Target(2.0, 1.2)}
# Winograd's transforms save these little or nothing.
PLAIN = Part(
    "1x1, strided, stem and depthwise layers",
    [
        name
        for name, (_, (first, *rest)) in CASES.items()
        if not rest and (first.size == 1 or first.stride > 1 or first.groups == first.inputs > 1)
    ],
    Target(1.3, 1.0),
)

# Each engine's own switch. ONNX Runtime and ncnn have none.
HELD_TO_AVX2 = {"ROWBAND_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def race_extras(options: argparse.Namespace) -> None:
    options = argparse.Namespace(**vars(options) | {"threads": [1]})
    gray = {name: CASES[name] for name in ["gray filter 7x7"]}
    race_group("scipy.signal", gray, {"rowband": engines.rowband, **engines.SCIPY}, None, options)
    one_shot = {"rowband": engines.rowband_one_shot, "torch": engines.PEERS["torch"]}
    race_group("one-shot conv2d", GROUPS["layers"], one_shot, Target(1.5, 1.0), options)


def race_on_avx2(options: argparse.Namespace) -> None:
    """The contestants inherit the environment, so this comes last."""
    os.environ.update(HELD_TO_AVX2)
    peers = {name: engines.PEERS[name] for name in ("openvino", "torch", "torch nhwc")}
    for group in TARGETS:
        field = {"rowband": engines.rowband, **peers}
        race_group(f"{group} on AVX2", GROUPS[group], field, None, options)


def main() -> None:
    options = parse_options(__doc__, [*GROUPS, "extras", "avx2"])
    peak = fma_peak_gflops()
    print(
        f"FMA peak of one core: {peak:.0f} GFLOP/s. GFLOP/s count direct convolution's arithmetic."
    )
    field = {"rowband": engines.rowband, **engines.PEERS}
    for group in filter(GROUPS.__contains__, options.groups):
        target = TARGETS[group.removeprefix("other ")]
        race_group(group, GROUPS[group], field, target, options, peak, parts=[PLAIN])
    if "extras" in options.groups:
        race_extras(options)
    if "avx2" in options.groups and os.uname().machine == "x86_64":
        race_on_avx2(options)


if __name__ == "__main__":
    main()

"""Published architectures, as their libraries export them: right, and within a limit when large."""

import os

import numpy as np
import pytest
from reference import assert_close, assert_same_bits
from scaffold import machine

import rowband as rb

pytestmark = pytest.mark.peers

SEGMENTATION = [
    *(f"MONAI {name}" for name in ("UNet", "BasicUNet", "DynUNet", "SegResNet")),
    *("Unet, ResNet-18", "Unet, EfficientNet-B0", "FPN", "DeepLabV3+"),
]
RESTORATION = [
    *("SPAN", "SAFMN", "DRUNet", "FBCNN", "Real-CUGAN", "NAFNet", "PLKSR", "RealPLKSR"),
    *("RealPLKSR, DySample", "Restormer", "SwinIR", "SCUNet", "OmniSR", "DAT", "HAT"),
]


def on_onnxruntime(path, x):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("name", "labels"), [*((name, False) for name in SEGMENTATION + RESTORATION), ("FPN", True)]
)
def test_an_architecture(name, labels, tmp_path):
    import architectures

    path = architectures.exported(name, labels)
    model, x = rb.load(path), np.random.default_rng(0).random((1, 3, 128, 192), np.float32)
    y, expected = model.run(None, {"x": x})[0], on_onnxruntime(path, x)
    if labels:
        assert y.dtype == np.uint8 and (y != expected).mean() < 1e-3
    else:
        assert_close(y, expected, 2e-4)
    assert_same_bits(model.run(None, {"x": x}, threads=1, scratch=tmp_path)[0], y)
    size, limit = ((20000, 20000), "1GiB") if name in SEGMENTATION else ((3008, 4032), "512MiB")
    large = machine(memory_bytes=1 << 40)
    plan = model.plan((1, 3, *size), 2, limit, large, scratch=tmp_path, streamed=True)
    assert plan.workspace_bytes <= plan.memory_limit
    for size in ((256, 384), (704, 1088)):
        model.plan((1, 3, *size), 2, "64MiB", scratch=tmp_path)


NETWORKS_OF_VOLUMES = [
    *("nnU-Net", "nnU-Net, anisotropic", "nnU-Net, residual", "video ResNet-18"),
    *(f"MONAI {name}" for name in ("UNet", "BasicUNet", "DynUNet", "SegResNet")),
]


@pytest.mark.parametrize("name", NETWORKS_OF_VOLUMES)
def test_a_network_for_volumes(name, tmp_path):
    import torch
    import volume_networks
    from zoo import export

    module, channels = volume_networks.module(name, True), volume_networks.NETWORKS[name][1][0]
    shape = 1, channels, 16, 32, 48
    if name == "nnU-Net":  # whose norms make a blank example hard to check
        model = rb.from_torch(module, torch.zeros(shape))
    else:
        model = rb.load(export(lambda: module, f"{name} shallow", shape, (2, 3, 4), False))
    x = np.random.default_rng(0).random((1, channels, 32, 48, 32), np.float32)
    with torch.no_grad():
        assert_close(y := model(x), module(torch.from_numpy(x)).numpy(), 2e-4)
    assert_same_bits(model(x, 1, "24MiB", scratch=tmp_path), y)
    plan = model.plan((1, channels, 256, 256, 256), 2, "512MiB", scratch=tmp_path, streamed=True)
    assert plan.workspace_bytes <= plan.memory_limit

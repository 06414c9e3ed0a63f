"""Published networks as their own libraries build them, with seeded weights.

They have their published widths. Most have fewer blocks, since those only repeat.
"""

import copy
import functools
import importlib
import importlib.metadata
import importlib.util
import sys
import types
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from zoo import export

MONAI, SMP = "monai.networks.nets", "segmentation_models_pytorch"
SPANDREL, EXTRA = "spandrel.architectures", "spandrel_extra_arches.architectures"


class Architecture(NamedTuple):
    library: str
    maker: str
    options: dict
    multiple: int  # of the sides that it takes
    dynamo: bool = False  # the older exporter cannot leave its sizes open


def monai(maker, multiple, **options):
    ends = {"spatial_dims": 2, "in_channels": 3, "out_channels": 4}
    return Architecture(MONAI, maker, ends | options, multiple)


def smp(maker, encoder):
    return Architecture(
        SMP, maker, {"encoder_name": encoder, "encoder_weights": None, "classes": 4}, 32
    )


def spandrel(name, multiple, maker="", library=SPANDREL, dynamo=False, **options):
    return Architecture(f"{library}.{name}", maker or name, options, multiple, dynamo)


SEGMENTATION = {
    "MONAI UNet": monai(
        "UNet", 16, channels=(16, 32, 64, 128, 256), strides=[2] * 4, num_res_units=2
    ),
    "MONAI BasicUNet": monai("BasicUNet", 16),
    "MONAI DynUNet": monai(
        "DynUNet", 8, kernel_size=[3] * 4, strides=[1, 2, 2, 2], upsample_kernel_size=[2] * 3
    ),
    "MONAI SegResNet": monai("SegResNet", 8, init_filters=16),
    "Unet, ResNet-18": smp("Unet", "resnet18"),
    "Unet, EfficientNet-B0": smp("Unet", "efficientnet-b0"),
    "FPN": smp("FPN", "resnet18"),
    "DeepLabV3+": smp("DeepLabV3Plus", "resnet18"),
}
PLKSR = {"n_blocks": 3, "upscaling_factor": 2}
WINDOWS = {"embed_dim": 180, "num_heads": [6], "upscale": 2, "upsampler": "pixelshuffle"}
RESTORATION = {
    "SPAN": spandrel("SPAN", 1, num_in_ch=3, num_out_ch=3, upscale=2),
    "SAFMN": spandrel("SAFMN", 8, dynamo=True, dim=36, n_blocks=2, upscaling_factor=2),
    "DRUNet": spandrel("DRUNet", 8, in_nc=3, out_nc=3, nb=1),
    "FBCNN": spandrel("FBCNN", 8, nb=1),
    "Real-CUGAN": spandrel("RealCUGAN", 2, "UpCunet2x"),
    "NAFNet": spandrel(
        "NAFNet", 16, width=32, enc_blk_nums=[2, 2, 4, 8], middle_blk_num=12, dec_blk_nums=[2] * 4
    ),
    "PLKSR": spandrel("PLKSR", 1, **PLKSR),
    "RealPLKSR": spandrel("PLKSR", 1, "RealPLKSR", **PLKSR),
    "RealPLKSR, DySample": spandrel("PLKSR", 1, "RealPLKSR", dysample=True, **PLKSR),
    "Restormer": spandrel(
        "Restormer", 8, library=EXTRA, num_blocks=[1] * 4, num_refinement_blocks=1
    ),
    "SwinIR": spandrel("SwinIR", 8, depths=[2], window_size=8, mlp_ratio=2.0, **WINDOWS),
    "SCUNet": spandrel("SCUNet", 64, config=[2, 1, 1, 2, 1, 1, 2]),
    "OmniSR": spandrel("OmniSR", 8, up_scale=2),
    "DAT": spandrel("DAT", 32, depth=[4], split_size=[8, 32], expansion_factor=2.0, **WINDOWS),
    "HAT": spandrel("HAT", 16, depths=[2], window_size=16, mlp_ratio=2.0, **WINDOWS),
}
ARCHITECTURES = SEGMENTATION | RESTORATION
CLASSIFIERS = {
    "MobileNetV3": Architecture("timm.models", "mobilenetv3_large_100", {}, 32),
    "ConvNeXt": Architecture("timm.models", "convnext_tiny", {}, 32),
}


class Labelling(nn.Sequential):
    def forward(self, x):
        return super().forward(x).argmax(1).to(torch.uint8)


def _allow_torchvision():
    """Its wheel imports beside a CPU build of torch only if two unused operators are declared."""
    if hasattr(torch.ops.torchvision, "nms"):  # as after a checkpoint has been read
        return
    if "+" in torch.__version__ and "+" not in importlib.metadata.version("torchvision"):
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def awaken(network):
    """Biases of attention and gates on residuals begin as zeros, which hide what they scale."""
    for parameter in network.parameters():
        if not parameter.any() or 0.015 < parameter.square().mean().sqrt() < 0.021:
            nn.init.normal_(parameter, std=min(0.3, max(parameter.shape[1:].numel(), 1) ** -0.5))
    return network


def module(name, labels=False):
    _allow_torchvision()
    library, maker, options, *_ = (ARCHITECTURES | CLASSIFIERS)[name]
    torch.manual_seed(0)
    network = awaken(getattr(importlib.import_module(library), maker)(**options))
    return (Labelling if labels else nn.Sequential)(network).eval()


def exported(name, labels=False, dynamo=False):
    """With open height and width."""
    own = (ARCHITECTURES | CLASSIFIERS)[name]
    unit = max(own.multiple, 32)
    make, shape = functools.partial(module, name, labels), (1, 3, 3 * unit, 4 * unit)
    return export(make, name + " labels" * labels, shape, (2, 3), dynamo or own.dynamo)


def nnunet_predictor(folds, patch, classes, overlap=0.5, mirror=(), gaussian=True):
    """nnU-Net's own, for modules of one architecture. The packages that it would read its files
    with need not be installed."""
    _allow_torchvision()
    importlib.import_module("torch._dynamo")  # which would ask the stand-ins where they are from
    absent = [n for n in ("SimpleITK", "blosc2", "pandas") if not importlib.util.find_spec(n)]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    finally:
        for name in absent:
            del sys.modules[name]
    predictor = nnUNetPredictor(
        1 - overlap, gaussian, bool(mirror), False, torch.device("cpu"), allow_tqdm=False
    )
    predictor.network, predictor.allowed_mirroring_axes = copy.deepcopy(folds[0]), mirror
    predictor.list_of_parameters = [fold.state_dict() for fold in folds]
    predictor.configuration_manager = types.SimpleNamespace(patch_size=list(patch))
    predictor.label_manager = types.SimpleNamespace(num_segmentation_heads=classes)
    return predictor

"""Networks for volumes as their own libraries build them, with seeded weights."""

import functools

import architectures
import torch
from torch import nn
from zoo import export

NNUNET_FEATURES = 32, 64, 128, 256, 320, 320
_NNUNET_BLOCKS = {
    "conv_op": nn.Conv3d,
    "conv_bias": True,
    "norm_op": nn.InstanceNorm3d,
    "norm_op_kwargs": {"affine": True},
    "nonlin": nn.LeakyReLU,
    "nonlin_kwargs": {"inplace": True},
}


def nnunet(classes=4, features=NNUNET_FEATURES, thin_stages=0, residual=False):
    """The first `thin_stages` have kernels and strides within the planes alone."""
    from dynamic_network_architectures.architectures import unet

    stages = len(features)
    kernels = [(1 if i < thin_stages else 3, 3, 3) for i in range(stages)]
    strides = [1, *((1 if i < thin_stages else 2, 2, 2) for i in range(stages - 1))]
    shared = {"input_channels": 1, "n_stages": stages, "features_per_stage": list(features)}
    shared |= {"kernel_sizes": kernels, "strides": strides, "num_classes": classes}
    if residual:
        depths = {"n_blocks_per_stage": (1, 3, 4, 6, 6, 6)[:stages], "n_conv_per_stage_decoder": 1}
        return unet.ResidualEncoderUNet(**shared, **depths, **_NNUNET_BLOCKS)
    depths = {"n_conv_per_stage": 2, "n_conv_per_stage_decoder": 2}
    return unet.PlainConvUNet(**shared, **depths, **_NNUNET_BLOCKS)


def _monai(maker, **options):
    from monai.networks import nets

    return getattr(nets, maker)(spatial_dims=3, in_channels=1, out_channels=4, **options)


def _video_resnet():
    from torchvision.models import video

    return video.r3d_18()


def whole_volume_unet(channels=24, levels=5):
    """Of SynthSeg's kind, with batch norms, so that it needs no windows."""
    return _monai(
        "BasicUNet", features=(*(channels << level for level in range(levels)), channels),
        act="elu", norm="batch", upsample="nontrainable",
    )  # fmt: skip


_DYNUNET = {"kernel_size": [3] * 5, "strides": [1, 2, 2, 2, 2], "upsample_kernel_size": [2] * 4}
# Each with the smallest input that shows its sizes to an exporter.
NETWORKS = {
    "nnU-Net": (nnunet, (1, 64, 64, 96)),
    "nnU-Net, anisotropic": (functools.partial(nnunet, thin_stages=2), (1, 16, 64, 96)),
    "nnU-Net, residual": (functools.partial(nnunet, residual=True), (1, 64, 64, 96)),
    "MONAI UNet": (
        functools.partial(
            _monai, "UNet", channels=(16, 32, 64, 128, 256), strides=[2] * 4, num_res_units=2
        ),
        (1, 32, 48, 64),
    ),
    "MONAI BasicUNet": (functools.partial(_monai, "BasicUNet"), (1, 32, 48, 64)),
    "MONAI DynUNet": (functools.partial(_monai, "DynUNet", **_DYNUNET), (1, 32, 48, 64)),
    "MONAI SegResNet": (functools.partial(_monai, "SegResNet", init_filters=16), (1, 16, 24, 32)),
    "video ResNet-18": (_video_resnet, (3, 16, 48, 64)),
    "whole-volume U-Net": (whole_volume_unet, (1, 32, 48, 64)),
}


def module(name, shallow=False):
    """A `shallow` nnU-Net has only its first three stages."""
    architectures._allow_torchvision()
    torch.manual_seed(0)
    options = {"features": NNUNET_FEATURES[:3]} if shallow and "nnU-Net" in name else {}
    return NETWORKS[name][0](**options).eval()


def exported(name):
    """With open sides."""
    return export(
        functools.partial(module, name), f"{name} 3-D", (1, *NETWORKS[name][1]), (2, 3, 4), False
    )

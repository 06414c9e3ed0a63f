"""Every architecture that spandrel knows, as small as its loader still recognises."""

import importlib
import importlib.util

import torch
from architectures import EXTRA, SPANDREL, _allow_torchvision, awaken

SWIN = {"embed_dim": 24, "depths": [2], "num_heads": [2], "upscale": 2}
DIRECT = SWIN | {"window_size": 8, "upsampler": "pixelshuffledirect"}
SHUFFLED = DIRECT | {"upsampler": "pixelshuffle"}
STRIPES = {"embed_dim": 32, "depth": [4], "num_heads": [4]}
UNET = {"width": 8, "middle_blk_num": 1, "enc_blk_nums": [1, 1], "dec_blk_nums": [1, 1]}
LEVELS = {"dim": 8, "num_blocks": [1] * 4, "num_refinement_blocks": 1}
CODEBOOK = {"codebook_params": [[32, 64, 32]]}
STYLE = {"dim_in": 128, "dim_out": 512, "depth": 4}

# By package, and by class where that has another name.
OPTIONS = {
    "ATD": DIRECT | {"category_size": 128, "num_tokens": 16},
    "AuraSR": {"dim": 64, "image_size": 256, "input_image_size": 64, "style_network": STYLE},
    "AdaCode": CODEBOOK,
    "CRAFT": SWIN | {"embed_dim": 48, "num_heads": [6]},
    "CodeFormer": {"n_layers": 1},
    "Compact": {"num_feat": 8, "num_conv": 2},
    "DAT": STRIPES,
    "DCTLSA": {},
    "DDColor": {
        "encoder_name": "convnext-t",
        "num_input_channels": 3,
        "num_output_channels": 2,
        "last_norm": "Spectral",
        "num_queries": 100,
        "dec_layers": 3,
    },
    "DITN": {"dim": 12, "ITL_blocks": 1, "SAL_blocks": 1},
    "DRCT": SHUFFLED | {"embed_dim": 36, "num_heads": [6], "depths": [6], "gc": 8},
    "DRUNet": {"in_nc": 4, "out_nc": 3, "nc": [8, 8, 16, 16]},
    "DnCNN": {},
    "ESRGAN": {"num_filters": 8, "num_blocks": 1},
    "FBCNN": {"nb": 2},
    "FDAT": {"embed_dim": 32, "num_groups": 1, "depth_per_group": 1},
    "FFTformer": LEVELS | {"num_blocks": [2] * 3},
    "FeMaSR": CODEBOOK,
    "GFPGAN": {},
    "GRL": {
        "embed_dim": 24,
        "depths": [4],
        "num_heads_window": [2],
        "num_heads_stripe": [2],
        "upscale": 2,
        "upsampler": "pixelshuffle",
    },
    "HAT": SHUFFLED | {"squeeze_factor": 6},
    "HVICIDNet": {"channels": [8, 8, 16, 32]},
    "IPT": {"num_layers": 1, "n_feats": 8, "scale": [2]},
    "KBNet.KBNet_l": LEVELS | {"dim": 48},
    "KBNet.KBNet_s": UNET,
    "LaMa": {"in_nc": 4},
    "M3SNet": {"enc_blk_nums": [1] * 4},
    "MAT": {},
    "MIRNet2": {"n_feat": 16, "n_MRB": 1},
    "MMRealSR": {"num_in_ch": 3, "num_out_ch": 3, "num_block": 1, "num_feats": [8, 8, 16, 16]},
    "MPRNet": {"n_feat": 8, "scale_unetfeats": 4, "scale_orsnetfeats": 4, "num_cab": 1},
    "MixDehazeNet": {},
    "MoESR": {"dim": 16, "n_blocks": 1, "n_block": 1},
    "MoSR": {"dim": 16, "n_block": 2},
    "NAFNet": UNET,
    "OmniSR": {"num_feat": 16},
    "PLKSR": {"dim": 16, "n_blocks": 1},
    "PLKSR.RealPLKSR": {"dim": 16, "n_blocks": 1, "dysample": True},
    "RCAN": {"n_resgroups": 1, "n_resblocks": 1},
    "RGT": STRIPES,
    "RealCUGAN.UpCunet2x": {},
    "RealCUGAN.UpCunet2x_fast": {},
    "RealCUGAN.UpCunet3x": {},
    "RealCUGAN.UpCunet4x": {},
    "RestoreFormer": {"ch": 32},
    "Restormer": LEVELS,
    "RetinexFormer": {"n_feat": 8, "stage": 1},
    "SAFMN": {"dim": 8, "n_blocks": 1},
    "SAFMNBCIE": {"dim": 8, "n_blocks": 1, "num_layers": 1},
    "SCUNet": {"config": [2, 1, 1, 2, 1, 1, 2]},
    "SPAN": {"num_in_ch": 3, "num_out_ch": 3, "feature_channels": 8},
    "SRFormer": DIRECT,
    "SeemoRe": {"num_experts": 3, "num_layers": 1, "embedding_dim": 16},
    "SwiftSRGAN": {"num_channels": 8, "num_blocks": 1},
    "Swin2SR": DIRECT,
    "SwinIR": DIRECT,
    "Uformer": {"img_size": 128, "embed_dim": 8, "depths": [2] + [1] * 8},
}


def save_checkpoint(name, path):
    _allow_torchvision()
    package, maker = name.split(".")[0], name.split(".")[-1]
    library = SPANDREL if importlib.util.find_spec(f"{SPANDREL}.{package}") else EXTRA
    torch.manual_seed(0)
    network = getattr(importlib.import_module(f"{library}.{package}"), maker)(**OPTIONS[name])
    for layer in awaken(network).modules():
        if hasattr(layer, "weight_u"):  # a spectral norm's estimate, which only training refines
            left, _, right = torch.linalg.svd(layer.weight_orig.detach().flatten(1), False)
            layer.weight_u, layer.weight_v = left[:, 0].clone(), right[0].clone()
    torch.save(network.state_dict(), path)

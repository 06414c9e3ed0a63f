"""Train the demo's denoiser, and save it as ONNX.

pip install torch onnx scikit-image
python examples/train_denoiser.py [--steps N] [-o examples/denoiser.onnx]
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import onnx
import skimage.data
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

# All CC0 or public domain; README.md credits them. Each has its share of the patches.
PHOTOGRAPHS = {
    "coffee": 6,
    "chelsea": 4,
    "camera": 4,
    "rocket": 3,
    "retina": 0.5,
    "hubble_deep_field": 0.5,
    "brick": 0.5,
    "gravel": 0.5,
}
SCALES = (1.0, 0.75, 0.5)
WIDTHS = (3, *[32] * 7, 3)
PATCH, BATCH = 40, 12
NOISE_LEVELS = (5 / 255, 40 / 255)


def photographs() -> tuple[list[torch.Tensor], np.ndarray]:
    """Every photograph at every scale, as CHW in [0, 1], and the chance of drawing each."""
    images, shares = [], []
    for name, share in PHOTOGRAPHS.items():
        pixels = torch.tensor(np.atleast_3d(getattr(skimage.data, name)())).permute(2, 0, 1) / 255
        for scale in SCALES:
            resized = nn.functional.interpolate(
                pixels[None], scale_factor=scale, mode="bicubic", antialias=True
            )
            images.append(resized[0].clamp(0, 1))
            shares.append(share)
    return images, np.array(shares) / sum(shares)


def patch(image: torch.Tensor, rng: np.random.Generator) -> np.ndarray:
    """A random crop, turned and recoloured, since so few photographs hold few colours."""
    top, left = (rng.integers(size - PATCH + 1) for size in image.shape[1:])
    crop = np.rot90(
        image.numpy()[:, top : top + PATCH, left : left + PATCH], rng.integers(4), (1, 2)
    )
    crop = crop[:, :, :: rng.choice([1, -1])]
    if len(crop) == 1:
        dark, light = rng.uniform(0, 0.2, (3, 1, 1)), rng.uniform(0.65, 1, (3, 1, 1))
        return dark + crop * (light - dark)
    if rng.random() < 0.4:
        crop = crop[rng.permutation(3)]
    return np.clip(crop * rng.uniform(0.7, 1.3), 0, 1)


def train(steps: int) -> list[nn.Conv2d]:
    """Convolutions, with a ReLU between each two, that predict the noise in a picture."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    images, chances = photographs()
    convolutions = [nn.Conv2d(a, b, 3, padding=1) for a, b in itertools.pairwise(WIDTHS)]
    with torch.no_grad():
        for convolution in convolutions:
            nn.init.orthogonal_(convolution.weight, 2**0.5)
            convolution.bias.zero_()
        # Start blind to mid-gray, and close to predicting no noise.
        convolutions[0].bias -= convolutions[0].weight.sum((1, 2, 3)) / 2
        convolutions[-1].weight *= 0.05
    layers = [layer for convolution in convolutions for layer in (convolution, nn.ReLU(True))]
    net = nn.Sequential(*layers[:-1]).to(memory_format=torch.channels_last)
    optimiser = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    errors = []
    for step in range(1, steps + 1):
        drawn = rng.choice(len(images), BATCH, p=chances)
        clean = torch.tensor(np.stack([patch(images[i], rng) for i in drawn]), dtype=torch.float32)
        level = torch.empty(BATCH, 1, 1, 1).uniform_(*NOISE_LEVELS)
        noisy = (clean + level * torch.randn_like(clean)).clamp(0, 1)
        with torch.autocast("cpu", torch.bfloat16):
            noise = net(noisy.contiguous(memory_format=torch.channels_last))
        squared = (noisy - noise.float() - clean).square().mean((1, 2, 3))
        optimiser.zero_grad()
        # The root keeps the noisiest patches from deciding every step.
        squared.sqrt().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        errors.append(squared.mean().item())
        if step % 500 == 0 or step == steps:
            psnr = -10 * np.log10(np.mean(errors[-500:]))
            print(f"step {step}: {psnr:.2f} dB, {time.process_time():.0f} s of CPU", flush=True)
    return convolutions


def to_onnx(convolutions: list[nn.Conv2d]) -> onnx.ModelProto:
    nodes, weights, value = [], [], "noisy"
    for number, convolution in enumerate(convolutions, 1):
        name = f"conv{number}"
        own = [
            numpy_helper.from_array(values.detach().contiguous().numpy(), f"{name}.{kind}")
            for kind, values in convolution.named_parameters()
        ]
        weights += own
        inputs = [value, *(tensor.name for tensor in own)]
        nodes.append(helper.make_node("Conv", inputs, [name], name, pads=[1] * 4))
        value = name
        if number < len(convolutions):
            value = f"relu{number}"
            nodes.append(helper.make_node("Relu", [name], [value], value))
    nodes.append(helper.make_node("Sub", ["noisy", value], ["denoised"], "subtract"))
    source, result = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 3, "height", "width"])
        for name in ("noisy", "denoised")
    )
    model = helper.make_model(
        helper.make_graph(nodes, "denoiser", [source], [result], weights),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
        doc_string="Removes Gaussian noise from RGB pictures in [0, 1].",
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("-o", "--output", default=Path(__file__).with_name("denoiser.onnx"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    onnx.save(to_onnx(train(options.steps)), options.output)
    print(f"wrote {options.output}")


if __name__ == "__main__":
    main()

"""Add noise to a photograph, remove it with a small ONNX model, and show before and after.

python examples/demo.py [PHOTOGRAPH] [--noise 25] [-o out/denoised.png]
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import rowband as rb

try:
    from PIL import Image, ImageDraw, ImageFont, ImageOps
except ImportError:
    raise SystemExit("The demo needs Pillow: pip install pillow") from None

HERE = Path(__file__).parent
CALLS = 5
MIB = 1 << 20


def psnr(image: NDArray[np.float32], clean: NDArray[np.float32]) -> float:
    return -10 * np.log10(np.mean(np.square(image.clip(0, 1) - clean)))


def panel(image: NDArray[np.float32], caption: str) -> Image.Image:
    picture = Image.fromarray(np.rint(255 * image.clip(0, 1)).astype(np.uint8))
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(18)
    _, _, right, bottom = draw.textbbox((8, 6), caption, font)
    draw.rectangle((0, 0, right + 8, bottom + 6), "black")
    draw.text((8, 6), caption, "white", font)
    return picture


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", default=HERE / "astronaut.jpg")
    parser.add_argument("--noise", type=float, default=25, help="its deviation, in levels of 255")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/denoised.png"))
    options = parser.parse_args()
    if not 0 < options.noise <= 255:
        parser.error("--noise must be above 0 and at most 255")
    try:
        photograph = ImageOps.exif_transpose(Image.open(options.photograph)).convert("RGB")
    except OSError as error:
        parser.error(str(error))
    clean = np.asarray(photograph, np.float32) / 255
    noise = np.random.default_rng(0).standard_normal(clean.shape, np.float32)
    noisy = (clean + noise * (options.noise / 255)).clip(0, 1)

    denoiser = rb.load(HERE / "denoiser.onnx")
    plan = denoiser.plan(noisy[None].shape, channels_last=True)
    print(plan)

    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        (denoised,) = denoiser(noisy[None], channels_last=True)
        times.append(time.perf_counter() - start)
    before, after = psnr(noisy, clean), psnr(denoised, clean)
    print(f"\nPSNR       {before:.2f} dB -> {after:.2f} dB, a gain of {after - before:.2f} dB")
    print(f"time       {min(times) * 1e3:.1f} ms, the best of {CALLS} calls")
    print(
        f"memory     {plan.workspace_bytes / MIB:.1f} MiB of workspace, where layer by layer would "
        f"need {plan.layer_by_layer_bytes / MIB:.1f} MiB; "
        f"the whole process peaked at {peak_resident_bytes() / MIB:.0f} MiB"
    )

    panels = panel(noisy, f"noisy: {before:.1f} dB"), panel(denoised, f"denoised: {after:.1f} dB")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack(panels)).save(options.output)
    print(f"wrote      {options.output}")


if __name__ == "__main__":
    main()

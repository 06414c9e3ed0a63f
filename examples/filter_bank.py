"""Plan a bank of filters, run it over a photograph, and write the results as one picture.

python examples/filter_bank.py [PHOTOGRAPH] [-o out/filter_bank.png]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import rowband as rb

try:
    from PIL import Image, ImageOps
except ImportError:
    raise SystemExit("The demo needs Pillow: pip install pillow") from None

SIZE = 9
LUMA = np.array([0.299, 0.587, 0.114])


def filter_bank() -> tuple[NDArray[np.float64], list[float]]:
    """Blur, sharpen, two edge directions and spots, on the luma of RGB. Mid-gray is zero."""
    y, x = np.mgrid[:SIZE, :SIZE] - SIZE // 2

    def gaussian(sigma: float) -> NDArray[np.float64]:
        bell = np.exp(-(x**2 + y**2) / (2 * sigma**2))
        return bell / bell.sum()

    fine, coarse = gaussian(1.0), gaussian(2.5)
    filters = [
        coarse,
        3 * gaussian(0.1) - 2 * coarse,
        3 * x * fine,
        3 * y * fine,
        5 * (fine - coarse),
    ]
    return np.stack(filters)[:, None] * LUMA[:, None, None], [0, 0, 128, 128, 128]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photograph", nargs="?", default=Path(__file__).with_name("astronaut.jpg"))
    parser.add_argument("-o", "--output", type=Path, default=Path("out/filter_bank.png"))
    options = parser.parse_args()
    photograph = np.asarray(ImageOps.exif_transpose(Image.open(options.photograph)).convert("RGB"))

    bank = rb.Conv2d(*filter_bank(), padding="same", padding_mode="replicate", name="filters")
    plan = bank.plan(photograph.shape, channels_last=True)
    print(plan)

    # uint8 in and out: each band is converted, and rounded and saturated, as it passes.
    filtered = np.zeros(plan.output_shape, np.uint8)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        bank(photograph, out=filtered, channels_last=True)
        times.append(time.perf_counter() - start)
    print(f"\nmeasured   {min(times) * 1e3:.2f} ms, the best of {len(times)} calls")

    panels = [photograph, *(np.dstack([plane] * 3) for plane in filtered.transpose(2, 0, 1))]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.vstack([np.hstack(panels[:3]), np.hstack(panels[3:])])).save(options.output)
    print(f"wrote      {options.output}")


if __name__ == "__main__":
    main()

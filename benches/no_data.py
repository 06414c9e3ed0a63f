"""What missing data costs a 3x3 layer: its CPU time on one thread, over that on clean data."""

import argparse
import time

import numpy as np

import rowband as rb

MARKERS = {"NaN": np.nan, "-3.4e38": -3.4e38, "1e20": 1e20, "-9999": -9999, "65535": 65535}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, nargs="+", default=[16, 32, 64, 128])
    parser.add_argument("--side", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    print("| channels | clean | marker | 1% of pixels | 1% of values | half the image |")
    print("|---|---|---|---|---|---|")
    for channels in options.channels:
        x = random.standard_normal((channels, options.side, options.side), np.float32)
        weight = random.normal(size=(channels, channels, 3, 3)) / (3 * channels**0.5)
        layer, out = rb.Conv2d(weight, padding=1, activation="relu"), np.empty_like(x)
        masks = [
            random.random(x.shape[1:]) < 0.01,
            random.random(x.shape) < 0.01,
            np.arange(options.side) < options.side // 2,
        ]
        for name, marker in MARKERS.items():
            images = [x, *(np.where(mask, np.float32(marker), x) for mask in masks)]
            seconds = np.empty((options.repeats, len(images)))
            for repeat, index in np.ndindex(seconds.shape):
                started = time.process_time()
                layer(images[index], threads=1, out=out)
                seconds[repeat, index] = time.process_time() - started
            clean, *marked = seconds.min(0)
            ratios = " | ".join(f"{each / clean:.1f}" for each in marked)
            print(f"| {channels} | {1e3 * clean:.1f} ms | {name} | {ratios} |")


if __name__ == "__main__":
    main()

"""The benchmark cases: chains of convolutions and 2x2 max pools, with seeded random weights."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Conv(NamedTuple):
    inputs: int
    outputs: int
    size: int = 3
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    relu: bool = True

    @property
    def padding(self) -> int:
        return self.size // 2 * self.dilation

    def parameters(self, seed: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        rng = np.random.default_rng(seed)
        shape = self.outputs, self.inputs // self.groups, self.size, self.size
        weight = rng.standard_normal(shape, np.float32)
        weight *= (2 / weight[0].size) ** 0.5
        return weight, rng.standard_normal(self.outputs, np.float32) / 10


POOL = None


class Case(NamedTuple):
    shape: tuple[int, int, int, int]
    layers: list[Conv | None]

    def input(self) -> NDArray[np.float32]:
        return np.random.default_rng(0).standard_normal(self.shape, np.float32)

    def flops(self) -> int:
        """Of direct convolution."""
        (images, _, height, width), total = self.shape, 0
        for layer in self.layers:
            if layer is POOL:
                height, width = height // 2, width // 2
                continue
            height, width = -(-height // layer.stride), -(-width // layer.stride)
            terms = layer.size**2 * layer.inputs // layer.groups
            total += 2 * images * height * width * layer.outputs * terms
        return total


def layer(conv: Conv, height: int, width: int = 0, images: int = 1) -> Case:
    return Case((images, conv.inputs, height, width or height), [conv])


def plain(ends: int, channels: int, depth: int) -> list[Conv | None]:
    inner = [Conv(channels, channels)] * (depth - 2)
    return [Conv(ends, channels), *inner, Conv(channels, ends, relu=False)]


def bottleneck(inputs: int, wide: int, outputs: int, size: int = 3) -> list[Conv]:
    return [
        Conv(inputs, wide, 1),
        Conv(wide, wide, size, groups=wide),
        Conv(wide, outputs, 1, relu=False),
    ]


def vgg(*blocks: tuple[int, int]) -> list[Conv | None]:
    layers, inputs = [], 3
    for channels, count in blocks:
        layers += [Conv(inputs, channels), *[Conv(channels, channels)] * (count - 1), POOL]
        inputs = channels
    return layers


DNCNN = plain(1, 64, 17)

GROUPS = {
    "layers": {
        "stem 7x7 s2": layer(Conv(3, 64, 7, stride=2), 224),
        "3x3 64 at 56": layer(Conv(64, 64), 56),
        "3x3 128 at 28": layer(Conv(128, 128), 28),
        "3x3 256 at 14": layer(Conv(256, 256), 14),
        "3x3 512 at 7": layer(Conv(512, 512), 7),
        "3x3 s2 128 at 28": layer(Conv(128, 256, stride=2), 28),
        "3x3 64 at 224": layer(Conv(64, 64), 224),
        "3x3 256 at 56": layer(Conv(256, 256), 56),
        "3x3 rgb at 512": layer(Conv(3, 32), 512),
        "3x3 128 batch 16": layer(Conv(128, 128), 28, images=16),
        "3x3 dilated": layer(Conv(256, 256, dilation=2), 33),
        "5x5 32 at 128": layer(Conv(32, 32, 5), 128),
        "1x1 256 at 56": layer(Conv(256, 64, 1), 56),
        "1x1 1024 at 14": layer(Conv(1024, 256, 1), 14),
        "depthwise 3x3": layer(Conv(144, 144, groups=144), 56),
        "depthwise 5x5 s2": layer(Conv(144, 144, 5, stride=2, groups=144), 56),
        "grouped 3x3": layer(Conv(256, 256, groups=32), 28),
        "gray filter 7x7": layer(Conv(1, 1, 7, relu=False), 1024),
        "tiny": layer(Conv(3, 8), 32),
    },
    "pipelines": {
        "dncnn": Case((1, 1, 384, 512), DNCNN),
        "espcn 720p": Case(
            (1, 1, 720, 1280), [Conv(1, 64, 5), Conv(64, 32), Conv(32, 9, relu=False)]
        ),
        "thin 1080p": Case((1, 3, 1080, 1920), plain(3, 16, 8)),
        "separable 720p": Case(
            (1, 3, 720, 1280),
            [Conv(3, 32, stride=2), *bottleneck(32, 96, 24), *bottleneck(24, 144, 24)],
        ),
        "vgg16 features": Case(
            (1, 3, 224, 224), vgg((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
        ),
    },
    # Other shapes of the same kinds, which show whether the tuning generalises.
    "other layers": {
        "stem 3x3 s2": layer(Conv(3, 24, stride=2), 300, 260),
        "stem 11x11 s4": layer(Conv(3, 96, 11, stride=4), 227),
        "3x3 48 at 75x61": layer(Conv(48, 48), 75, 61),
        "3x3 96 to 160 at 35": layer(Conv(96, 160), 35),
        "3x3 384 at 13": layer(Conv(384, 384), 13),
        "3x3 320 at 8 batch 8": layer(Conv(320, 320), 8, images=8),
        "3x3 s2 64 at 90": layer(Conv(64, 96, stride=2), 90),
        "3x3 64 to 3": layer(Conv(64, 3), 180, 320),
        "3x3 dilated by 4": layer(Conv(128, 128, dilation=4), 50),
        "5x5 48 at 27": layer(Conv(48, 128, 5), 27),
        "7x7 32 at 64": layer(Conv(32, 32, 7), 64),
        "1x1 24 to 144": layer(Conv(24, 144, 1), 80),
        "1x1 64 to 256": layer(Conv(64, 256, 1), 60),
        "1x1 512 at 7": layer(Conv(512, 2048, 1), 7),
        "1x1 s2 256": layer(Conv(256, 512, 1, stride=2), 56),
        "depthwise 32 at 112": layer(Conv(32, 32, groups=32), 112),
        "depthwise 576 at 14": layer(Conv(576, 576, groups=576), 14),
        "depthwise s2 96": layer(Conv(96, 96, stride=2, groups=96), 112),
        "depthwise 7x7": layer(Conv(192, 192, 7, groups=192), 28),
        "grouped by 4 at 56": layer(Conv(128, 128, groups=32), 56),
        "grouped by 16 at 14": layer(Conv(512, 512, groups=32), 14),
        "gray bank 5x5": layer(Conv(1, 6, 5, relu=False), 700, 900),
    },
    "other pipelines": {
        "denoiser 48": Case((1, 3, 300, 450), plain(3, 48, 10)),
        "denoiser 96": Case((1, 3, 200, 270), plain(3, 96, 12)),
        "thin 24": Case((1, 1, 900, 1400), plain(1, 24, 6)),
        "srcnn": Case(
            (1, 1, 500, 700), [Conv(1, 64, 9), Conv(64, 32, 5), Conv(32, 1, 5, relu=False)]
        ),
        "separable 5x5": Case(
            (1, 3, 540, 960),
            [Conv(3, 16, stride=2), *bottleneck(16, 64, 40, 5), *bottleneck(40, 120, 40)],
        ),
        "vgg11 batch 4": Case(
            (4, 3, 128, 160), vgg((64, 1), (128, 1), (256, 2), (512, 2), (512, 2))
        ),
    },
}

CASES = {name: case for group in GROUPS.values() for name, case in group.items()}

"""Random graphs, with the float64 value of each tensor."""

import re

import numpy as np
import reference

import rowband as rb

# Why a random operator may not fit its input. Any other refusal is a fault.
MISFITS = re.compile(
    r"needs a multiple of 4 channels|more than the padded|reflect padding .* must be less than"
    r"|padding removes \d+ from an output|cropping \d+ leaves nothing"
)


class Grower:
    """Grows a graph one random operator at a time, with each tensor's float64 value beside it."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        shape = self.pick(1, 2), self.pick(1, 3, 16, 20), *self.rng.integers(6, (50, 90))
        self.x, self.source = self.normal(*shape), rb.Input(shape[1])
        self.made = [(self.source, self.x.astype(float))]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def pair(self, low, high):
        return tuple(self.rng.integers(low, high + 1, 2).tolist())

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def activation(self, channels):
        slopes = self.normal(channels) / 2
        name = self.pick(*[name for name in reference.ACTIVATIONS if name])
        return self.pick(
            (name, reference.ACTIVATIONS[name]),
            ("relu", reference.ACTIVATIONS["relu"]),
            (rb.PReLU(slopes), lambda v: np.where(v < 0, v * slopes[:, None, None], v)),
            (np.sin, np.sin),
        )

    def conv(self, tensor, value, outputs=None, **fixed):
        inputs, size = value.shape[1], self.pick((3, 3), (3, 3), (1, 1), (5, 5), self.pair(1, 4))
        groups = 1 if outputs else self.pick(1, 1, 1, inputs)
        outputs = outputs or (inputs if groups > 1 else self.pick(1, 3, 8, 16, 24, 36))
        weight = self.normal(outputs, inputs // groups, *size)
        weight, bias = weight / np.sqrt(weight[0].size), self.normal(outputs)
        options = {
            "stride": self.pick(1, 1, 1, 2, self.pair(1, 3)),
            "padding": self.pick("same", "same", 0, (self.pair(0, 3), self.pair(0, 3))),
            "dilation": self.pick(1, 1, 1, 2),
            "groups": groups,
            "padding_mode": self.pick("zeros", "zeros", "zeros", "reflect", "replicate"),
            **fixed,
        }
        given, function = self.pick((None, lambda v: v), self.activation(outputs))
        layer = rb.Conv2d(weight, bias, activation=given, **options)
        layer.plan(value.shape, threads=1)
        return layer(tensor), function(reference.conv(value, weight, bias, **options))

    def conv_transpose(self, tensor, value):
        inputs, stride = value.shape[1], self.pair(1, 3)
        groups = self.pick(1, 1, 2 - inputs % 2)
        weight = self.normal(inputs, self.pick(2, 16), *self.pair(1, 6)) / np.sqrt(4 * inputs)
        extra = tuple(int(self.rng.integers(s)) for s in stride)
        arguments = weight, self.normal(weight.shape[1] * groups), stride, self.pair(0, 2), extra
        options = {"groups": groups, "dilation": self.pick(1, 1, 2)}
        layer = rb.ConvTranspose2d(*arguments, **options)
        layer.plan(value.shape, threads=1)
        return layer(tensor), reference.conv_transpose(value, *arguments, **options)

    def single(self, tensor, value):
        window = (
            self.pair(2, 4),
            self.pick(None, self.pair(1, 3)),
            self.pick("same", self.pair(0, 1)),
        )
        ceil, counted = self.pick(False, True) and window[2] != "same", self.pick(False, True)
        sides = self.pair(0, 3), self.pair(0, 3)
        padding = sides, *self.pick(("constant", 1.5), ("reflect",), ("replicate",))
        scaling = self.pair(1, 3), *self.pick(("nearest",), ("bilinear",), ("bilinear", True))
        given, function = self.activation(value.shape[1])
        layer, compute = self.pick(
            (
                rb.MaxPool2d(*window, ceil_mode=ceil),
                lambda v: reference.max_pool(v, *window, 1, ceil),
            ),
            (
                rb.AvgPool2d(*window, ceil, counted),
                lambda v: reference.avg_pool(v, *window, ceil, counted),
            ),
            (rb.Upsample(*scaling), lambda v: reference.upsample(v, *scaling)),
            (rb.PixelShuffle(2), lambda v: reference.pixel_shuffle(v, 2)),
            (rb.Pad(*padding), lambda v: reference.pad(v, *padding)),
            (rb.Crop(sides), lambda v: reference.crop(v, sides)),
            (rb.Activation(given), function),
        )
        layer.plan(value.shape, threads=1)
        return layer(tensor), compute(value)

    def scale(self, tensor, value):
        mean, gain, shift = self.normal(3, value.shape[1], 1, 1)
        norm = rb.BatchNorm2d(mean, 1 + gain**2, gain, shift, eps=0.25)
        return self.pick(
            (norm(tensor), (value - mean) / np.sqrt(1.25 + gain**2) * gain + shift),
            (gain * tensor - 0.5, gain * value - 0.5),
            (1 - tensor / 2 + shift, 1 - value / 2 + shift),
        )

    def combine(self, a, b):
        operation = self.pick(lambda p, q: p + q, lambda p, q: p - q, lambda p, q: p * q)
        a, b = self.pick((a, b), (b, a))
        return operation(a[0], b[0]), operation(a[1], b[1])

    def residual(self, tensor, value):
        branch = self.conv(tensor, value, value.shape[1], stride=1, padding="same")
        return self.combine(branch, (tensor, value))

    def excite(self, tensor, value):
        pooled = rb.GlobalAvgPool2d()(tensor), value.mean(axis=(2, 3), keepdims=True)
        gate = self.pick(
            pooled, self.conv(*pooled, value.shape[1], padding="same", padding_mode="zeros")
        )
        return self.combine(gate, (tensor, value))

    def skip(self, tensor, value):
        height, width = value.shape[2:]
        other, larger = self.pick(
            *[m for m in self.made if m[1].shape[2] >= height and m[1].shape[3] >= width]
        )
        top, left = (larger.shape[2] - height) // 2, (larger.shape[3] - width) // 2
        middle = larger[:, :, top : top + height, left : left + width]
        other = other if middle.shape == larger.shape else rb.crop_like(other, tensor)
        return rb.concat([tensor, other]), np.concatenate([value, middle], axis=1)

    def grow(self, count):
        operators = self.conv, self.conv, self.conv_transpose, self.single, self.single, self.scale
        while len(self.made) <= count:
            operator = self.pick(*operators, self.residual, self.excite, self.skip)
            try:
                tensor, value = operator(*self.pick(*self.made[-1:] * 4, self.pick(*self.made)))
            except rb.GeometryError as error:
                if not MISFITS.search(str(error)):
                    raise
                continue
            if value.size < 300_000 and np.abs(value).max() < 100:
                self.made.append((tensor, value))
        chosen = [self.made[-1], self.pick(*self.made)]
        return rb.Model(self.source, [tensor for tensor, _ in chosen]), [
            value for _, value in chosen
        ]

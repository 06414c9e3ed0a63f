"""Well-known networks, written in torch, with seeded weights."""

import functools

import torch
from torch import nn
from torch.nn import functional


def conv_norm(inputs, outputs, size=3, stride=1, groups=1, norm=nn.BatchNorm2d):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return conv, norm(outputs)


class ResidualBlock(nn.Module):
    def __init__(self, inputs, width, stride, deep):
        super().__init__()
        outputs = 4 * width if deep else width
        layers = [(inputs, width, 3, stride), (width, width)]
        if deep:
            layers = [(inputs, width, 1), (width, width, 3, stride), (width, outputs, 1)]
        self.depth = len(layers)
        for number, layer in enumerate(layers, 1):
            for name, module in zip(("conv", "bn"), conv_norm(*layer), strict=True):
                self.add_module(f"{name}{number}", module)
        projection = conv_norm(inputs, outputs, 1, stride) if inputs != outputs else ()
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = y.relu() if number < self.depth else y
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """With timm's pretrained weights, whose names it follows."""

    def __init__(self, depth):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        self.conv1, self.bn1 = conv_norm(3, 64, 7, 2)
        channels, deep = 64, depth == 50
        for level, count in enumerate((3, 4, 6, 3) if deep else (2, 2, 2, 2)):
            blocks = []
            for index in range(count):
                stride = 2 if level and not index else 1
                blocks.append(ResidualBlock(channels, 64 << level, stride, deep))
                channels = (256 if deep else 64) << level
            self.add_module(f"layer{level + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(channels, 1000)
        path = hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")
        self.load_state_dict(load_file(path))

    def forward(self, x):
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class SRVGG(nn.Sequential):
    """18 convolutions of 64 channels, enlarging four times."""

    def __init__(self):
        layers = [(nn.Conv2d(n, 64, 3, 1, 1), nn.PReLU(64)) for n in (3, *[64] * 16)]
        last = nn.Conv2d(64, 48, 3, 1, 1), nn.PixelShuffle(4)
        super().__init__(*(module for pair in (*layers, last) for module in pair))

    def forward(self, x):
        return super().forward(x) + functional.interpolate(x, scale_factor=4.0)


class DenseBlock(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Conv2d(32 + 16 * i, 32 if i == 4 else 16, 3, 1, 1) for i in range(5))

    def forward(self, x):
        features = [x]
        for conv in self:
            y = conv(torch.cat(features, 1))
            features.append(functional.leaky_relu(y, 0.2))
        return y * 0.2 + x


class RRDB(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(12, 32, 3, 1, 1), nn.Conv2d(32, 3, 3, 1, 1)
        self.blocks = nn.ModuleList(nn.Sequential(*(DenseBlock() for _ in "abc")) for _ in "ab")
        self.ups = nn.ModuleList(nn.Conv2d(32, 32, 3, 1, 1) for _ in "ab")

    def forward(self, x):
        y = first = self.first(functional.pixel_unshuffle(x, 2))
        for block in self.blocks:
            y = block(y) * 0.2 + y
        y = y + first
        for conv in self.ups:
            y = functional.leaky_relu(conv(functional.interpolate(y, scale_factor=2.0)), 0.2)
        return self.last(y)


def double_conv(inputs, outputs, norm=nn.BatchNorm2d):
    first, second = (conv_norm(each, outputs, norm=norm) for each in (inputs, outputs))
    return nn.Sequential(*first, nn.ReLU(), *second, nn.ReLU())


class UNet(nn.Module):
    def __init__(self, bilinear=False, norm=nn.BatchNorm2d):
        super().__init__()
        widths, block = (32, 64, 128, 256), functools.partial(double_conv, norm=norm)
        self.downs = nn.ModuleList(map(block, (3, *widths), widths))
        self.ups = nn.ModuleList(
            nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
            if bilinear
            else nn.ConvTranspose2d(2 * n, n, 2, 2)
            for n in widths[-2::-1]
        )
        self.joins = nn.ModuleList(block((2 + bilinear) * n, n) for n in widths[-2::-1])
        self.last = nn.Conv2d(32, 2, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            x = down(functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for up, join, skip in zip(self.ups, self.joins, skips[-2::-1], strict=True):
            x = up(x)
            rows, columns = skip.shape[2] - x.shape[2], skip.shape[3] - x.shape[3]
            x = join(torch.cat([skip, functional.pad(x, [0, columns, 0, rows])], 1))
        return self.last(x)


class InvertedResidual(nn.Sequential):
    def __init__(self, inputs, outputs, stride, expansion):
        wide = inputs * expansion
        widen = (*conv_norm(inputs, wide, 1), nn.ReLU6()) if expansion > 1 else ()
        depthwise = *conv_norm(wide, wide, 3, stride, wide), nn.ReLU6()
        super().__init__(*widen, *depthwise, *conv_norm(wide, outputs, 1))
        self.adds = inputs == outputs and stride == 1

    def forward(self, x):
        return x + super().forward(x) if self.adds else super().forward(x)


def mobilenet_v2():
    layers, channels = [*conv_norm(3, 32, 3, 2), nn.ReLU6()], 32
    table = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, count, stride in table:
        for index in range(count):
            expansion = 1 if outputs == 16 else 6
            layers.append(InvertedResidual(channels, outputs, 1 if index else stride, expansion))
            channels = outputs
    return nn.Sequential(*layers, *conv_norm(320, 1280, 1), nn.ReLU6(), *classifier_head(1280))


def classifier_head(channels):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)


def norm_conv(inputs, outputs, size):
    conv = nn.Conv2d(inputs, outputs, size, 1, size // 2, bias=False)
    return nn.BatchNorm2d(inputs), nn.ReLU(), conv


class DenseLayers(nn.ModuleList):
    def __init__(self, inputs, count):
        widths = range(inputs, inputs + 32 * count, 32)
        super().__init__(
            nn.Sequential(*norm_conv(n, 128, 1), *norm_conv(128, 32, 3)) for n in widths
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet_121():
    layers, channels = [*conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        layers.append(DenseLayers(channels, count))
        channels += 32 * count
        if count != 16:
            layers += [*norm_conv(channels, channels // 2, 1), nn.AvgPool2d(2)]
            channels //= 2
    return nn.Sequential(*layers, nn.BatchNorm2d(channels), nn.ReLU(), *classifier_head(channels))


def conv_silu(*arguments):
    return nn.Sequential(*conv_norm(*arguments), nn.SiLU())


class GatedInvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, size, stride, expansion):
        super().__init__()
        wide, narrow = inputs * expansion, inputs // 4
        widen = [conv_silu(inputs, wide, 1)] if expansion > 1 else []
        self.widen = nn.Sequential(*widen, conv_silu(wide, wide, size, stride, wide))
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, narrow, 1), nn.SiLU(),
            nn.Conv2d(narrow, wide, 1), nn.Sigmoid(),
        )  # fmt: skip
        self.project = nn.Sequential(*conv_norm(wide, outputs, 1))
        self.adds = inputs == outputs and stride == 1

    def forward(self, x):
        y = self.widen(x)
        y = self.project(y * self.gate(y))
        return x + y if self.adds else y


def efficientnet_b0():
    layers, channels = [conv_silu(3, 32, 3, 2)], 32
    table = (
        (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 3, 2), (112, 5, 3, 1), (192, 5, 4, 2),
        (320, 3, 1, 1),
    )  # fmt: skip
    for outputs, size, count, stride in table:
        for index in range(count):
            shape = size, 1 if index else stride, 1 if outputs == 16 else 6
            layers.append(GatedInvertedResidual(channels, outputs, *shape))
            channels = outputs
    return nn.Sequential(*layers, conv_silu(320, 1280, 1), *classifier_head(1280))


class CrossStage(nn.Module):
    """YOLOv5's C3 block."""

    def __init__(self, inputs, outputs, depth=1, adds=False):
        super().__init__()
        half, self.adds = outputs // 2, adds
        self.main, self.side = conv_silu(inputs, half, 1), conv_silu(inputs, half, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv_silu(half, half, 1), conv_silu(half, half)) for _ in range(depth)
        )
        self.join = conv_silu(outputs, outputs, 1)

    def forward(self, x):
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.adds else block(y)
        return self.join(torch.cat([y, self.side(x)], 1))


class YOLOv5n(nn.Module):
    """With the head that turns each scale's cells into boxes."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 6, 2, 2), nn.SiLU())
        self.backbone = nn.ModuleList(
            nn.Sequential(conv_silu(n // 2, n, 3, 2), CrossStage(n, n, depth, True))
            for n, depth in ((32, 1), (64, 2), (128, 3), (256, 1))
        )
        self.narrow, self.pyramid = conv_silu(256, 128, 1), conv_silu(512, 256, 1)
        self.laterals = nn.ModuleList(conv_silu(2 * n, n, 1) for n in (128, 64))
        self.ups = nn.ModuleList(CrossStage(2 * n, n) for n in (128, 64))
        self.strides = nn.ModuleList(conv_silu(n, n, 3, 2) for n in (64, 128))
        self.downs = nn.ModuleList(CrossStage(n, n) for n in (128, 256))
        self.heads = nn.ModuleList(nn.Conv2d(n, 3 * 85, 1) for n in (64, 128, 256))
        self.register_buffer("anchors", torch.rand(3, 1, 3, 1, 1, 2) * 100)

    def boxes(self, level, x):
        images, _, height, width = x.shape
        cells = x.view(images, 3, 85, height, width).permute(0, 1, 3, 4, 2).sigmoid()
        rows, columns = (torch.arange(n, dtype=torch.float32) for n in (height, width))
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], 2) - 0.5
        centres, sides, scores = cells.split((2, 2, 81), 4)
        centres, sides = (centres * 2 + grid) * (8 << level), (sides * 2) ** 2 * self.anchors[level]
        return torch.cat([centres, sides, scores], 4).view(images, 3 * height * width, 85)

    def forward(self, x):
        x, skips, tops = self.stem(x), [], []
        for level in self.backbone:
            skips.append(x := level(x))
        pooled = [self.narrow(x)]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        x = self.pyramid(torch.cat(pooled, 1))
        for lateral, up, skip in zip(self.laterals, self.ups, skips[2:0:-1], strict=True):
            tops.append(lateral(x))
            x = up(torch.cat([functional.interpolate(tops[-1], scale_factor=2.0), skip], 1))
        scales = [x]
        for stride, down, top in zip(self.strides, self.downs, tops[::-1], strict=True):
            scales.append(down(torch.cat([stride(scales[-1]), top], 1)))
        return torch.cat([self.boxes(i, self.heads[i](y)) for i, y in enumerate(scales)], 1)


class CRNN(nn.Module):
    """Seven convolutions and two bidirectional LSTMs, for lines of text 32 pixels high."""

    def __init__(self):
        super().__init__()
        square, tall = nn.MaxPool2d(2), nn.MaxPool2d(2, (2, 1), (0, 1))
        self.features = nn.Sequential(
            *conv_norm(1, 64), nn.ReLU(), square, *conv_norm(64, 128), nn.ReLU(), square,
            double_conv(128, 256), tall, double_conv(256, 512), tall,
            nn.Conv2d(512, 512, 2), nn.ReLU(),
        )  # fmt: skip
        self.lstm, self.fc = nn.LSTM(512, 256, 2, bidirectional=True), nn.Linear(512, 37)

    def forward(self, x):
        steps = self.features(x).squeeze(2).permute(2, 0, 1)
        return self.fc(self.lstm(steps)[0]).log_softmax(2)


class EncoderBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, x):
        y = self.norm(x)
        heads = (each(y).unflatten(2, (-1, 64)).transpose(1, 2) for each in self.projections)
        x = x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Encoder(nn.Module):
    """A stem, and then blocks of 384 channels: as in ViT-S, or in the encoder of Whisper tiny."""

    def __init__(self, stem, tokens, depth):
        super().__init__()
        self.stem, self.places = stem, nn.Parameter(0.1 * torch.randn(tokens, 384))
        self.blocks = nn.Sequential(*(EncoderBlock(384) for _ in range(depth)), nn.LayerNorm(384))

    def forward(self, x):
        return self.blocks(self.stem(x).flatten(2).transpose(1, 2) + self.places)


class Tagger(nn.LSTM):
    def forward(self, x):
        return super().forward(x.transpose(0, 1))[0]


def whisper_encoder():
    stem = nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU()
    return Encoder(nn.Sequential(*stem), 1500, 4)


# Each network, the shape that it is exported at, and the axes that are left free.
NETWORKS = {
    "resnet18": (functools.partial(ResNet, 18), (2, 3, 224, 224), (0, 2, 3)),
    "resnet50": (functools.partial(ResNet, 50), (2, 3, 224, 224), (0, 2, 3)),
    "srvgg": (SRVGG, (2, 3, 24, 32), (0, 2, 3)),
    "rrdb": (RRDB, (2, 3, 24, 32), (0,)),
    "unet": (UNet, (2, 3, 68, 100), (0, 2, 3)),
    "bilinear unet": (functools.partial(UNet, True), (2, 3, 68, 100), (0, 2, 3)),
    "mobilenet": (mobilenet_v2, (2, 3, 96, 96), (0, 2, 3)),
    "instance norm unet": (
        functools.partial(UNet, norm=functools.partial(nn.InstanceNorm2d, affine=True)),
        (2, 3, 68, 100),
        (0, 2, 3),
    ),
    "densenet": (densenet_121, (2, 3, 64, 96), (0, 2, 3)),
    "efficientnet": (efficientnet_b0, (2, 3, 64, 96), (0, 2, 3)),
    "yolo": (YOLOv5n, (2, 3, 64, 96), (0, 2, 3)),
    "crnn": (CRNN, (1, 1, 32, 256), ()),
    "vit": (lambda: Encoder(nn.Conv2d(3, 384, 16, 16), 196, 12), (1, 3, 224, 224), ()),
    "lstm 128": (functools.partial(Tagger, 64, 128, 2), (1, 300, 64), ()),
    "lstm 512": (functools.partial(Tagger, 80, 512, 2, bidirectional=True), (1, 100, 80), ()),
    "whisper": (whisper_encoder, (1, 80, 3000), ()),
}


def seeded(name):
    torch.manual_seed(0)
    network = NETWORKS[name][0]()
    # torch's initial weights shrink the signal, until the output is little but the last bias.
    for module in () if isinstance(network, ResNet) else network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, a=0.3)
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.7, 1.3)
    return network.eval()

"""The public names. `rowband` loads them all when the first is asked for."""

from rowband._api.calibration import calibrate
from rowband._calls.allocation import release_memory
from rowband._layers.activations import Activation, Clip, LeakyReLU, PReLU
from rowband._layers.channels import ArgMax, ChannelShuffle, ReduceChannels, SelectChannels
from rowband._layers.convolution import (
    Conv2d,
    Conv3d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from rowband._layers.model import Model, Pipeline, from_torch, load
from rowband._layers.normalisation import (
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    LogSoftmax,
    Softmax,
)
from rowband._layers.one_shot import conv2d, conv3d
from rowband._layers.sampling import (
    AvgPool2d,
    AvgPool3d,
    Crop,
    GlobalAvgPool2d,
    GlobalMaxPool2d,
    MaxPool2d,
    MaxPool3d,
    Pad,
    PixelShuffle,
    PixelUnshuffle,
    Resize,
    Upsample,
)
from rowband._layers.tensors import Input, Tensor, concat, crop_like, maximum, minimum
from rowband._layers.values import GreaterThan, Normalize
from rowband._layers.windows import SlidingWindow
from rowband._recurrent import GRU, LSTM, RNN, Reserve
from rowband.machine import Machine
from rowband.machine.errors import (
    CapacityError,
    FormatError,
    GeometryError,
    RowbandError,
    UnsupportedError,
)
from rowband.planner import Costs, Plan
from rowband.planner.recurrent import RecurrentPlan

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "ArgMax",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CapacityError",
    "ChannelShuffle",
    "Clip",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Costs",
    "Crop",
    "FormatError",
    "GeometryError",
    "GlobalAvgPool2d",
    "GlobalMaxPool2d",
    "GreaterThan",
    "GroupNorm",
    "Input",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LeakyReLU",
    "LogSoftmax",
    "Machine",
    "MaxPool2d",
    "MaxPool3d",
    "Model",
    "Normalize",
    "PReLU",
    "Pad",
    "Pipeline",
    "PixelShuffle",
    "PixelUnshuffle",
    "Plan",
    "RecurrentPlan",
    "ReduceChannels",
    "Reserve",
    "Resize",
    "RowbandError",
    "SelectChannels",
    "SlidingWindow",
    "Softmax",
    "Tensor",
    "UnsupportedError",
    "Upsample",
    "calibrate",
    "concat",
    "conv2d",
    "conv3d",
    "crop_like",
    "from_torch",
    "load",
    "maximum",
    "minimum",
    "release_memory",
]

# Pickles and tracebacks then name the public place of each class, which will not move.
for _name in __all__:
    globals()[_name].__module__ = "rowband"

"""The public names. `rowband` loads them all when the first is asked for."""

from rowband._activations import Activation, Clip, LeakyReLU, PReLU
from rowband._allocation import release_memory
from rowband._calibration import calibrate
from rowband._convolution import Conv2d, ConvTranspose2d, conv2d
from rowband._layers import (
    AvgPool2d,
    BatchNorm2d,
    Crop,
    GlobalAvgPool2d,
    MaxPool2d,
    Pad,
    PixelShuffle,
    Upsample,
)
from rowband._model import Model, Pipeline
from rowband._onnx import load
from rowband._recurrent import GRU, LSTM, RNN, Reserve
from rowband._tensors import Input, Tensor, concat, crop_like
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
    "AvgPool2d",
    "BatchNorm2d",
    "CapacityError",
    "Clip",
    "Conv2d",
    "ConvTranspose2d",
    "Costs",
    "Crop",
    "FormatError",
    "GeometryError",
    "GlobalAvgPool2d",
    "Input",
    "LeakyReLU",
    "Machine",
    "MaxPool2d",
    "Model",
    "PReLU",
    "Pad",
    "Pipeline",
    "PixelShuffle",
    "Plan",
    "RecurrentPlan",
    "Reserve",
    "RowbandError",
    "Tensor",
    "UnsupportedError",
    "Upsample",
    "calibrate",
    "concat",
    "conv2d",
    "crop_like",
    "load",
    "release_memory",
]

# Pickles and tracebacks then name the public place of each class, which will not move.
for _name in __all__:
    globals()[_name].__module__ = "rowband"

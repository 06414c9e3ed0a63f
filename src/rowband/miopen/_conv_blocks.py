"""From the API block of a convolution to its problem."""

import re
from dataclasses import replace
from typing import NamedTuple

from rowband.machine.errors import FormatError
from rowband.miopen._conv_problem import CHANNELS_LAST_LAYOUTS, PLANAR_LAYOUTS, ConvProblem
from rowband.miopen._data_types import DataTypes
from rowband.miopen._problem import Sizes
from rowband.miopen._records import Block
from rowband.miopen._values import Tensor, braced, byte_count, numbers, required, shown, tensor
from rowband.planner.geometry import ceil_div

CONV_CALL = re.compile(
    r"miopen(?:Find)?Convolution(?:BiasActivation)?(Forward|BackwardData|BackwardWeights)"
    r"(?!Bias)\w*"
)
_PASSES = {"Forward": "fwd", "BackwardData": "bwd_data", "BackwardWeights": "bwd_weights"}
_WORDS = re.compile(r"\b(?:conv\dd|miopen\w+)")

_PADDING_MODE = re.compile(r"\bmiopenPadding(Same|Valid)\b")


class _Descriptor(NamedTuple):
    transposed: bool
    pad: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    output_pad: tuple[int, ...]
    groups: int | None


def _descriptor(text: str) -> _Descriptor:
    """Every release prints pads, strides, dilations, groups if above 1, then output pads."""
    transposed, lists = "miopenTranspose" in text, braced(text)
    rank = len(numbers(lists[0], "convDesc", 0)) if lists else 2
    values = numbers(_WORDS.sub("", text).replace("{", " ").replace("}", " "), "convDesc", 0)
    pad, stride, dilation = (values[i * rank : (i + 1) * rank] for i in range(3))
    rest, output_pad = values[3 * rank :], (0,) * rank
    if transposed and len(rest) >= rank:
        rest, output_pad = rest[:-rank], rest[-rank:]
    if rank not in (2, 3) or len(dilation) < rank or len(rest) > 1 or 0 in stride + dilation + rest:
        raise FormatError(
            f"convDesc is {shown(text)}, not the pads, positive strides and positive dilations of "
            "2 or 3 axes"
        )
    return _Descriptor(transposed, pad, stride, dilation, output_pad, rest[0] if rest else None)


def _image(block: Block, name: str, rank: int) -> Tensor:
    name, text = required(block, f"{name}Desc", f"d{name}Desc")
    image = tensor(name, text)
    if len(image.lengths) != rank + 2:
        raise FormatError(f"{name} is {shown(text)}, but convDesc needs {rank + 2} lengths")
    return image


def _layout(image: Tensor | None, rank: int) -> str | None:
    """None where the strides cannot tell: with one channel or one pixel, both layouts are alike."""
    if image is None or len(image.strides) != rank + 2 or image.lengths[1] == 1:
        return None
    spatial = [s for n, s in zip(image.lengths[2:], image.strides[2:], strict=True) if n > 1]
    if not spatial:
        return None
    return (CHANNELS_LAST_LAYOUTS if image.strides[1] < min(spatial) else PLANAR_LAYOUTS)[rank]


def _pad_after(
    text: str, settings: _Descriptor, extents: tuple[int, ...], kernel: tuple[int, ...]
) -> tuple[int, ...] | None:
    """In a plain convolution without dilation, a padding mode sets the output whatever the pads."""
    mode = _PADDING_MODE.search(text)
    if mode is None or settings.transposed or max(settings.dilation) > 1:
        return None
    after = []
    for n, size, step, pad in zip(extents, kernel, settings.stride, settings.pad, strict=True):
        outputs = ceil_div(n if mode[1] == "Same" else n - size + 1, step)
        even = (n + 2 * pad - size) // step + 1 == outputs
        after.append(pad if even else (outputs - 1) * step + size - n - pad)
    return None if tuple(after) == settings.pad else tuple(after)


def decode_conv_block(block: Block, direction: str, types: DataTypes) -> ConvProblem:
    settings = _descriptor(text := required(block, "convDesc")[1])
    rank = len(settings.pad)
    x, w = _image(block, "x", rank), _image(block, "w", rank)
    y = _image(block, "y", rank) if {"yDesc", "dyDesc"} & block.arguments.keys() else None
    # Early releases print no group count, but it follows from the channels.
    if settings.transposed:
        groups = settings.groups or 1
    else:
        groups = settings.groups or max(x.lengths[1] // w.lengths[1], 1)
    layouts = [_layout(image, rank) for image in (x, w, y)]
    usual = next(filter(None, layouts), PLANAR_LAYOUTS[rank])
    dtype, remarks = types.find(x.lengths, w.lengths)
    # A query's workSpaceSize is where the answer will go, not a size.
    workspace = None if "Get" in block.function else byte_count(block, "workSpaceSize")
    problem = ConvProblem(
        **{**settings._asdict(), "groups": groups},
        x=x.lengths,
        out_channels=w.lengths[1] * groups if settings.transposed else w.lengths[0],
        kernel=w.lengths[2:],
        pad_after=_pad_after(text, settings, x.lengths[2:], w.lengths[2:]),
        layouts=tuple(layout or usual for layout in layouts),
        bias="BiasActivation" in block.function,
        dtype=dtype,
        passes=(_PASSES[direction],),
        line=block.line,
        call=block.function,
        logged_bytes=Sizes(workspace=workspace),
        remarks=remarks,
    )
    contradictions = [
        f"{logged.name} is {list(logged.lengths)}, but the other descriptors give {list(shape)}"
        for logged, shape in ((w, problem.w), (y, problem.y))
        if logged is not None and logged.lengths != shape
    ]
    if groups > 1 and settings.groups is None and "{" in block.arguments["convDesc"]:
        contradictions.append(f"convDesc has one group, but the channels need {groups}")
    return replace(problem, contradictions=tuple(contradictions)) if contradictions else problem

"""From an MIOpenDriver command to its problem."""

import itertools
import math
from dataclasses import replace
from typing import Any

from rowband.machine.errors import FormatError
from rowband.miopen import _conv_problem as conv
from rowband.miopen._flags import Flags, FlagTable
from rowband.miopen._problem import DATA_TYPES, PASSES, Problem
from rowband.miopen._records import Command, Form
from rowband.miopen._rnn_problem import (
    CELLS,
    MAX_SEQUENCE_LENGTH,
    RNN_DATA_TYPES,
    RnnProblem,
    batch_fields,
    runs_of,
    sample_fields,
    skip_contradictions,
)
from rowband.miopen._values import LARGEST_INT, numbers, shown

_COMMON = "F forw 0, i iter ?, V verify ?, t time ?, w wall ?, o dump_output ?"
_RECURRENT = f"""{_COMMON}, H hid_h 32, l num_layer 1, m mode tanh, r bidirection 0, b bias 0,
    p inputmode 0, a rnnalgo 0, c fwdtype 0, U use_dropout 0, P dropout 0, L seed_low 0,
    M seed_high 0, f datatype ?"""
_TABLES = {
    # The driver's help says that -k is 10 by default, but its code says 1.
    "rnn": FlagTable(f"{_RECURRENT}, n batchsize 4, k seq_len 1, W in_h 32, q use_padding 0"),
    "rnn_seq": FlagTable(
        f"{_RECURRENT}, n batch_size 4, k seq_len 10, W in_vec 32, K seq_len_array, I io_layout 1"
    ),
    "conv": FlagTable(
        f"""{_COMMON}, n batchsize 100, c in_channels 3, k out_channels 32, _ spatial_dim 2,
        ! in_d 32, H in_h 32, W in_w 32, @ fil_d 3, y fil_h 3, x fil_w 3,
        $ pad_d 0, p pad_h 0, q pad_w 0, # conv_stride_d 1, u conv_stride_h 1, v conv_stride_w 1,
        ^ dilation_d 1, l dilation_h 1, j dilation_w 1,
        % trans_output_pad_d 0, Y trans_output_pad_h 0, X trans_output_pad_w 0,
        g group_count 1, m mode conv, z pad_mode default, b bias 0,
        I in_layout, f fil_layout, O out_layout, Z tensor_vect 0, L vector_length 1,
        U in_cast_type, T out_cast_type, R wei_cast_type, r pad_val ?, s search ?, P printconv ?,
        S solution ?, G gpualloc ?, C verification_cache ?, d in_data ?, e weights ?, a in_bias ?,
        D dout_data ?"""
    ),
}
_GPU_FLAGS = {
    "--tensor_vect": "0",
    "--vector_length": "1",
    "--in_cast_type": "",
    "--wei_cast_type": "",
    "--out_cast_type": "",
}


def _batches(flags: Flags, seq_len: int) -> dict[str, Any]:
    sizes = numbers(flags.text("-n"), flags.label("-n"), 0)[:seq_len]
    if not sizes or not sizes[0]:
        raise FormatError(f"{flags.label('-n')} must start with a positive batch size")
    for before, after in itertools.pairwise(sizes):
        if after > before:
            raise FormatError(f"{flags.label('-n')} rises from {before} to {after}; it may not")
    return {**batch_fields(runs_of(sizes, seq_len)), "padded": flags.switch("-q")}


def _samples(flags: Flags, seq_len: int) -> dict[str, Any]:
    lengths = numbers(flags.text("-K"), flags.label("-K"), 0) or (seq_len,)
    layout = flags.number("-I", 1, 3)
    fields = sample_fields(lengths, flags.number("-n"), seq_len)
    return {**fields, "io_layout": layout, "padded": layout > 1}


def _dropout(flags: Flags) -> dict[str, Any]:
    if not flags.switch("-U"):
        return {}
    try:
        rate = float(flags.text("-P"))
    except ValueError:
        rate = math.nan
    if not 0 <= rate <= 1:
        raise FormatError(f"{flags.label('-P')} is {shown(flags.text('-P'))}, not from 0 to 1")
    seed = tuple(flags.number(half, -(2**31), 2**32 - 1) for half in ("-L", "-M"))
    return {"dropout": rate, "dropout_seed": seed} if rate else {}


def _recurrent(flags: Flags, family: str, common: dict[str, Any]) -> RnnProblem:
    if common["dtype"] not in RNN_DATA_TYPES:
        raise FormatError(f"an RNN cannot be {common['dtype']}, only {', '.join(RNN_DATA_TYPES)}")
    seq_len = flags.number("-k", 1, MAX_SEQUENCE_LENGTH)
    problem = RnnProblem(
        mode=flags.one_of("-m", *CELLS),
        input_size=flags.number("-W"),
        hidden_size=flags.number("-H"),
        num_layers=flags.number("-l"),
        bidirectional=flags.switch("-r"),
        bias=flags.switch("-b"),
        skip_input=flags.switch("-p"),
        seq_len=seq_len,
        inference=flags.switch("-c"),
        algorithm=flags.number("-a", 0, 2),
        **(_batches if family == "rnn" else _samples)(flags, seq_len),
        **_dropout(flags),
        **common,
    )
    contradictions = skip_contradictions(problem)
    return replace(problem, contradictions=contradictions) if contradictions else problem


def _convolution(flags: Flags, logged: bool, common: dict[str, Any]) -> conv.ConvProblem:
    rank = flags.number("--spatial_dim", 2, 3)

    def axes(names: conv.AxisFlags, least: int = 1) -> tuple[int, ...]:
        return tuple(flags.number(name, least) for name in names[-rank:])

    # "group" and "dw" are early drivers' names for a convolution with groups.
    transposed = flags.one_of("-m", "conv", "trans", "group", "dw") == "trans"
    extents, kernel = axes(conv.EXTENT_FLAGS), axes(conv.KERNEL_FLAGS)
    pad, stride = axes(conv.PAD_FLAGS, 0), axes(conv.STRIDE_FLAGS)
    dilation = axes(conv.DILATION_FLAGS)
    pad_mode = flags.one_of("-z", "default", "same", "valid")
    if pad_mode != "default" and not transposed and 1 in (max(dilation), max(kernel)):
        pad = tuple(
            max(size - (extent % step or step), 0) // 2 if pad_mode == "same" else 0
            for extent, size, step in zip(extents, kernel, stride, strict=True)
        )
    # The driver reads every group count below 1 as 1.
    out_channels, groups = flags.number("-k"), max(flags.number("-g", -LARGEST_INT), 1)
    if transposed and logged:
        if not flags.has("-Y"):
            common["remarks"] += ("the log does not tell the output padding; 0 is assumed",)
        if groups > 1:
            common["remarks"] += ("-k is read as one group's output channels, as MIOpen logs it",)
        out_channels *= groups
    planar = conv.PLANAR_LAYOUTS[rank]
    return conv.ConvProblem(
        x=(flags.number("-n"), flags.number("-c"), *extents),
        out_channels=out_channels,
        kernel=kernel,
        pad=pad,
        stride=stride,
        dilation=dilation,
        output_pad=axes(conv.OUTPUT_PAD_FLAGS, 0) if transposed else (0,) * rank,
        groups=groups,
        transposed=transposed,
        layouts=tuple(flags.name(f) if flags.has(f) else planar for f in conv.LAYOUT_FLAGS),
        bias=bool(flags.number("-b", 0)),
        gpu_flags=tuple(
            (flag, flags.name(flag))
            for flag, unset in _GPU_FLAGS.items()
            if flags.text(flag) not in (unset, "-1")
        ),
        **common,
    )


def decode_command(command: Command) -> Problem | None:
    """None if the text only mentions the driver, or asks for its help."""
    family = max((name for name in _TABLES if command.operation.startswith(name)), key=len)
    flags = Flags(command.flags, _TABLES[family])
    if not flags.is_call:
        return None
    dtypes = {family + kind.suffix: name for name, kind in DATA_TYPES.items()}
    if command.operation not in dtypes:
        raise FormatError(f"the data type is unknown; use one of {', '.join(dtypes)}")
    mask = flags.number("-F", 0, 7) or 7
    logged = command.form is Form.LOGGED
    cut_off = "the logged command has no -F, so it is old or cut off; the defaults fill it up"
    common = {
        "dtype": dtypes[command.operation],
        "passes": tuple(name for bit, name in enumerate(PASSES) if mask >> bit & 1),
        "line": command.line,
        "call": command.call,
        "ignored_flags": flags.ignored,
        "remarks": flags.remarks + (cut_off,) * (logged and not flags.has("-F")),
    }
    if family == "conv":
        return _convolution(flags, logged, common)
    return _recurrent(flags, family, common)

"""Arrays of any real type, order, stride and alignment, in and out."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from reference import assert_same_bits
from scaffold import conv, noise, only_kernel

import rowband as rb

INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
TYPES = [*INTEGERS, "?", "f2", "f4", "f8", "g", ">f2", ">f4", ">f8", ">g", ">i2", ">u4", ">i8"]
COPY = rb.Crop(0)
NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def unaligned(array):
    moved = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    moved[...] = array
    return moved


ARRANGEMENTS = [
    np.copy,
    unaligned,
    np.asfortranarray,
    lambda a: a[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
    lambda a: a[:, ::-1, ::-1].copy()[:, ::-1, ::-1],
    lambda a: np.repeat(a, 2, axis=3)[..., ::2],
    lambda a: np.ascontiguousarray(a.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("channels", [3, 32])
def test_any_type_reads_as_its_float32(dtype, channels):
    values = 40 * noise(2, channels, 9, 21)
    x = (np.abs(values) if "u" in dtype else values > 0 if dtype == "?" else values).astype(dtype)
    layer = conv(channels, channels)
    for arrange in ARRANGEMENTS:
        assert_same_bits(layer(arrange(x)), layer(x.astype(np.float32)))


def test_long_doubles_whose_native_order_is_spelt_out():
    x = noise(2, 3, 4)
    assert_same_bits(COPY(x.astype(np.dtype(">g").newbyteorder())), x)


@pytest.mark.parametrize(
    "layer", [conv(32, 32), conv(32, 3), conv(32, 16, 1), conv(32, 32, groups=32)]
)
@pytest.mark.parametrize("arrange", ARRANGEMENTS)
def test_any_arrangement_in_and_out(layer, arrange):
    x = noise(2, 32, 19, 35)
    expected = layer(x)
    out = arrange(np.zeros_like(expected))
    assert layer(arrange(x), out=out) is out
    assert_same_bits(np.ascontiguousarray(out), expected)


@pytest.mark.parametrize("dtype", [*INTEGERS, ">i2", ">u8"])
def test_integers_are_rounded_and_saturated(dtype):
    values = np.array(
        [0.5, 1.5, 2.5, -0.5, -1.5, 126.6, 254.5, 300, -300, 7e4, 2**31, 2**63, 1e30, -1e30], "f4"
    )
    bounds = np.iinfo(dtype)
    expected = [min(max(round(float(value)), bounds.min), bounds.max) for value in values]
    x = np.append(values, [np.inf, -np.inf, np.nan])[None, None]
    assert COPY(x, out=np.ones(x.shape, dtype)).ravel().tolist() == [
        *expected,
        bounds.max,
        bounds.min,
        0,
    ]


def test_every_float16_converts_as_numpy_does():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(1, 256, 256)
    np.testing.assert_array_equal(COPY(halves), halves.astype(np.float32))
    ordered = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, np.float32([65519, 65520, np.inf, np.nan]))
    x = np.stack([ties, np.nextafter(ties, np.float32(1e9)), np.nextafter(ties, np.float32(-1e9))])[
        None
    ]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            COPY(x, out=np.empty(x.shape, np.float16)), x.astype(np.float16)
        )


def fenced(array, at_end):
    """A copy that touches a page which may not be read or written."""
    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        fence = ctypes.c_void_p(memory.ctypes.data + start)
        if sys.platform == "win32":
            no_access, before = 1, ctypes.byref(ctypes.c_uint32())
            assert ctypes.windll.kernel32.VirtualProtect(fence, page, no_access, before)
        else:
            assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(page), 0) == 0
    start = page + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.parametrize(
    ("kernel", "tile", "options"),
    [
        ("gemm", 0, {"size": 1}),
        ("gemm", 0, {"padding": 0, "stride": 2}),
        ("planar", 0, {"stride": 2}),
        ("winograd", 6, {}),
        ("depthwise", 0, {"groups": True}),
        ("stencil", 0, {"groups": True}),
        ("stencil", 0, {"groups": True, "size": 7, "stride": 2}),
    ],
)
@pytest.mark.parametrize("channels", [3, 16, 21])
def test_no_byte_beyond_an_array_is_touched(kernel, tile, options, channels):
    with only_kernel(kernel, tile):
        groups = channels if options.get("groups") else 1
        layer = conv(channels, channels, **options | {"groups": groups}, activation="silu")
        for shape, last in (((channels, 11, 37), False), ((11, 37, channels), True)):
            x = noise(*shape)
            expected = layer(x, channels_last=last)
            for at_end in (False, True):
                out = fenced(np.zeros_like(expected), at_end)
                assert_same_bits(layer(fenced(x, at_end), out=out, channels_last=last), expected)


@pytest.mark.posix
def test_offsets_beyond_32_bits():
    """A small image whose rows lie 64 MiB apart, in address space that is never touched."""
    memory = np.frombuffer(
        mmap.mmap(-1, 9 << 30, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE), "f4"
    )
    x = noise(16, 140, 40)
    far_in, far_out = (
        np.lib.stride_tricks.as_strided(memory[start:], x.shape, (160, 64 << 20, 4))
        for start in (0, 4096)
    )
    far_in[...] = x
    assert_same_bits(conv(16, 16)(far_in, out=far_out).copy(), conv(16, 16)(x))

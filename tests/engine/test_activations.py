import ctypes
import ctypes.util
import sys
import threading

import numpy as np
import pytest
import reference
from reference import ACTIVATIONS, assert_close
from scaffold import conv, noise, only_kernel
from scipy import LowLevelCallable

import rowband as rb
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops.elementwise import Activate

KERNELS = [
    ("gemm", 0, 1),
    ("planar", 0, 1),
    ("winograd", 4, 1),
    ("depthwise", 0, 19),
    ("stencil", 0, 19),
]
SLOPES = noise(19)


def c_function(name, signature=None):
    library = "ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m")
    function = getattr(ctypes.CDLL(library), name)
    function.restype, function.argtypes = ctypes.c_float, [ctypes.c_float]
    return LowLevelCallable(function, signature=signature)


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name])
def test_definitions_over_the_whole_range(name):
    size = np.concatenate(
        [np.linspace(0, 12, 5001), np.logspace(-30, 38, 500), [87.5, 88.5, 89, 104]]
    )
    x = np.concatenate([size, -size, [np.nan]]).astype(np.float32)
    y = rb.Activation(name)(x[None, None])[0, 0]
    absolute = 1e-37 if name in ("sigmoid", "tanh") else 5e-7
    np.testing.assert_allclose(
        y, ACTIVATIONS[name](x.astype(float)), rtol=3e-6, atol=absolute + 1.2e-38
    )


@pytest.mark.parametrize(
    ("name", "limits"), [("sigmoid", [0, 1]), ("tanh", [-1, 1]), ("relu", [0, np.inf])]
)
def test_limits(name, limits):
    np.testing.assert_array_equal(rb.Activation(name)([[[-np.inf, np.inf]]])[0, 0], limits)


@pytest.mark.parametrize(("kernel", "tile", "groups"), KERNELS)
@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("gelu", ACTIVATIONS["gelu"]),
        (rb.LeakyReLU(-2), lambda v: np.where(v < 0, -2 * v, v)),
        (rb.PReLU(SLOPES), lambda v: np.where(v < 0, SLOPES[:, None, None] * v, v)),
        (rb.PReLU(0.25), lambda v: np.where(v < 0, v / 4, v)),
        (rb.Clip(-0.5, 0.25), lambda v: np.clip(v, -0.5, 0.25)),
        (rb.Clip(high=0), lambda v: np.minimum(v, 0)),
        (np.cos, np.cos),
        (lambda v: v.astype(float) + 1, lambda v: v + 1),
        (c_function("cosf"), np.cos),
    ],
)
def test_every_kernel_fuses_every_kind(kernel, tile, groups, activation, function):
    x = noise(2, 19, 23, 37)
    with only_kernel(kernel, tile):
        layer = conv(19, 19, groups=groups, activation=activation)
        sums = reference.conv(x, layer.weight, layer.bias, padding=1, groups=groups)
        assert_close(layer(x), function(sums), scale=np.abs(sums).max())


def test_a_numpy_function_gets_small_copies_on_the_calling_thread():
    seen = []

    def keep(values):
        seen.append((values, threading.get_ident()))
        return values

    layer = conv(3, 32, activation=keep)
    seen.clear()
    y = layer(noise(3, 200, 300))
    assert max(values.size for values, _ in seen) <= 32768
    assert {thread for _, thread in seen} == {threading.get_ident()}
    assert np.abs(np.concatenate([values.ravel() for values, _ in seen])).max() == np.abs(y).max()


def test_a_function_that_fails_later_leaves_the_layer_usable():
    def picky(values):
        if values.max() > 100:
            raise ZeroDivisionError
        return values

    layer, x = conv(3, 8, activation=picky), noise(3, 90, 90)
    with pytest.raises(ZeroDivisionError):
        layer(1000 * x)
    np.testing.assert_array_equal(layer(x), conv(3, 8)(x))


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("swish", rb.GeometryError, "'swish' is unknown; use one of relu"),
        (3, TypeError, "activation=3"),
        (rb.LeakyReLU, TypeError, "an instance"),
        (np.sum, rb.GeometryError, "elementwise"),
        (lambda v: v * 1j, TypeError, "complex"),
        (rb.PReLU([1, 2, 3]), rb.GeometryError, "3 PReLU slopes for 8 channels"),
        (c_function("cosf", "double (double)"), TypeError, r"float \(float\)"),
    ],
)
def test_bad_activations(activation, error, message):
    with pytest.raises(error, match=message):
        conv(3, 8, activation=activation)


@pytest.mark.parametrize("op", ["Sin", "Cos"])
def test_sines_over_the_whole_range(op):
    turns = np.pi / 2 * np.arange(1, 9000)
    size = np.concatenate([np.linspace(0, 12, 5001), np.logspace(-30, 38, 999), turns, [np.inf]])
    x = np.float32([*size, *-size, np.nan])[None, None, None]
    sine = Activate(Activation(op.lower(), op))
    source = rb.Input(1)
    y = rb.Model(source, rb.Tensor(op, sine, [source]))(x)
    with np.errstate(invalid="ignore"):
        expected = getattr(np, op.lower())(x.astype(float))
    np.testing.assert_allclose(y, expected, rtol=4e-7, atol=2e-10)

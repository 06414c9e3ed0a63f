"""The kernels that multiply, look up or regroup images, in memory and in scratch."""

import numpy as np
import pytest
from reference import assert_close, assert_same_bits
from scaffold import in_scratch, noise, other_plans
from scipy import ndimage, special

import rowband as rb
from rowband.engine.weights import Parameters
from rowband.planner.kernels.specs import Activation
from rowband.planner.ops.channels import Across
from rowband.planner.ops.elementwise import Activate, Arithmetic, Where
from rowband.planner.ops.lookup import GridSample, Remap
from rowband.planner.ops.pooling import Moments
from rowband.planner.ops.products import Gram, Mix
from rowband.planner.ops.resizing import DepthToSpace, SpaceToDepth

SIDES = 12, 70
ROWS, COLUMNS = np.arange(12)[::-1], np.array([69, 0, 1, 2, 3, 40, 40])


def applied(op, *inputs, **parameters):
    return rb.Tensor("tested", op, inputs, Parameters(**parameters))


def windows(x, rows, columns, groups):
    """[image, row, column, group, channel, pixel]"""
    images, _, height, width = x.shape
    cut = x.reshape(images, groups, -1, height // rows, rows, width // columns, columns)
    moved = cut.transpose(0, 3, 5, 1, 2, 4, 6)
    return moved.reshape(*moved.shape[:5], -1)


def gram(x, *window):
    own = windows(x, *window, 2)
    return np.moveaxis((own @ own.swapaxes(-1, -2)).reshape(*own.shape[:3], -1), -1, 1)


def mixed(x, rows, columns):
    own = windows(x, rows, columns, 2)
    y = (own @ own.swapaxes(-1, -2) @ own).reshape(*own.shape[:5], rows, columns)
    return y.transpose(0, 3, 4, 1, 5, 2, 6).reshape(x.shape)


def attention(*window):
    return lambda x: applied(Mix(2, window), x, applied(Gram(2, window), x, x))


def in_halves(function):
    return lambda x: np.concatenate([function(half) for half in np.split(x, 2, 1)], 1)


def moments(x):
    return np.concatenate([f(x, (2, 3), keepdims=True) for f in (np.mean, np.var)], 1)


def sampled(x):
    places = (x[:, 1::-1] + 1) / 2 * (np.reshape(SIDES, (2, 1, 1)) - 1)
    pairs = zip(x, places, strict=True)
    return np.array(
        [
            [ndimage.map_coordinates(c, at, order=1, mode="nearest") for c in own]
            for own, at in pairs
        ]
    )


def compared(mode):
    def build(x):
        whole = applied(Activate(Activation("floor", "floor")), x)
        other = applied(Activate(Activation("round", "round")), x)
        return applied(Where(), applied(Arithmetic(mode), other, whole), x, whole)

    return build


CASES = {
    "gram": (lambda x: applied(Gram(2, (3, 5)), x, x), lambda x: gram(x, 3, 5)),
    "mix": (attention(3, 5), lambda x: mixed(x, 3, 5)),
    "mix by one matrix": (attention(*SIDES), lambda x: mixed(x, *SIDES)),
    "space to depth": (
        lambda x: applied(SpaceToDepth((3, 2)), x),
        lambda x: np.concatenate([x[..., i::3, j::2] for i in range(3) for j in range(2)], 1),
    ),
    "depth to space": (
        lambda x: applied(DepthToSpace((3, 2)), applied(SpaceToDepth((3, 2)), x)),
        lambda x: x,
    ),
    "remap": (
        lambda x: applied(Remap((20, 33), (12, 7)), x, places=np.int32([*ROWS, *COLUMNS, 0])),
        lambda x: x[:, :, np.resize(ROWS, 20)][..., np.resize(COLUMNS, 33)],
    ),
    "grid sample": (
        lambda x: applied(GridSample(2, "replicate", True), x, rb.SelectChannels([0, 1])(x)),
        sampled,
    ),
    "moments": (lambda x: applied(Moments(), x), moments),
    "softmax": (
        lambda x: applied(Across("softmax", groups=2), x),
        in_halves(lambda x: special.softmax(x, 1)),
    ),
    "argmax": (
        lambda x: applied(Across("argmax", groups=2), x),
        in_halves(lambda x: x.argmax(1, keepdims=True)),
    ),
    "equal": (compared("equal"), lambda x: np.where(np.rint(x) == np.floor(x), x, np.floor(x))),
    "less or equal": (
        compared("less_equal"),
        lambda x: np.where(np.rint(x) <= np.floor(x), x, np.floor(x)),
    ),
    "truncate": (
        lambda x: applied(Activate(Activation("truncate", "", -128, 128)), x * 256),
        lambda x: (x * 256).astype(int).astype(np.int8),
    ),
}


@pytest.mark.parametrize("channels", [4, 38, 102])
@pytest.mark.parametrize("name", CASES)
def test_against_float64(name, channels, tmp_path):
    (build, expected), x = CASES[name], noise(2 - (channels > 100), channels, *SIDES)
    source = rb.Input(channels)
    # A pool hands its rows on interleaved, and an input's are planar.
    net = rb.Model(source, build(source if channels == 4 else rb.MaxPool2d(1)(source)))
    assert_close(y := net(x), expected(x.astype(float)), 1e-5)
    for plan in other_plans(net, x.shape, 1) + in_scratch(net, x.shape, tmp_path)[1:]:
        assert_same_bits(net(x, plan=plan), y)


def test_the_first_nan_is_the_largest():
    x = np.float32([[1, np.nan, 5], [7, 2, 5], [np.nan, np.nan, -np.inf]])[:, None]
    source = rb.Input()
    assert rb.Model(source, applied(Across("argmax"), source))(x).tolist() == [[[2, 0, 0]]]


def test_points_that_are_not_finite_read_within_the_image():
    source, grid = rb.Input(), np.float32([np.nan, np.inf, -np.inf, 1e30])
    x = np.stack(np.meshgrid(grid, grid))
    for taps in (1, 2, 4):
        for padding in ("constant", "replicate", "reflect"):
            op = GridSample(taps, padding, False)
            y = rb.Model(
                source, applied(op, rb.Clip(1, 1)(rb.Activation("sigmoid")(source)), source)
            )(x)
            assert np.isnan(y[:, 0, 0]).all()

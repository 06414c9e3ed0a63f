"""Models at their extremes: axes of one, very long chains, and sizes that nothing could hold."""

import contextlib
import tracemalloc

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from reference import assert_close, assert_same_bits
from scaffold import noise

import rowband as rb

CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "same": np.eye(3, dtype=np.float32)[:, :, None, None],
    "back": np.int64([-1]),
    "front": np.int64([-(2**62)]),
    **{f"n{n}": np.int64(n) for n in range(4)},
    **{f"at{n}": np.int64([n]) for n in range(5)},
}


def load(nodes, inputs="float[N, 3, H, W] x", **constants):
    text = f'<ir_version: 9, opset_import: ["" : 20]> g ({inputs}) => (y) {{ {nodes} }}'
    model = onnx.parser.parse_model(text)
    for name, array in (CONSTANTS | constants).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return rb.load(model.SerializeToString())


def chain(link, length):
    return " ".join(link.format(i=i, j=i + 1) for i in range(length))


@pytest.mark.parametrize("sides", [(8, 4, 12), (4, 8)])
def test_attention_over_one_key(sides):
    weights = {name: noise(3, 3, 1, 1, seed=seed) for seed, name in enumerate(("wq", "wk", "wv"))}
    net = load(
        """small = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (x)
        q0 = Conv (x, wq) q1 = Reshape (q0, flat) q = Transpose <perm = [0, 2, 1]> (q1)
        k0 = Conv (small, wk) k = Reshape (k0, flat)
        v0 = Conv (small, wv) v1 = Reshape (v0, flat) v = Transpose <perm = [0, 2, 1]> (v1)
        scores = MatMul (q, k) shares = Softmax (scores) y = MatMul (shares, v)""",
        flat=np.int64([0, 3, -1]),
        **weights,
    )
    for side in sides:
        x = noise(2, 3, side, side)
        small = x.astype(float).reshape(2, 3, side // 4, 4, side // 4, 4).mean((3, 5))
        q, k, v = (
            weight[:, :, 0, 0] @ image.reshape(2, 3, -1).astype(float)
            for weight, image in zip(weights.values(), (x, small, small), strict=True)
        )
        powers = np.exp(q.swapaxes(1, 2) @ k)
        assert_close(net(x), powers / powers.sum(2, keepdims=True) @ v.swapaxes(1, 2))


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("rank", [2, 3])
def test_an_affine_grid_with_axes_of_one(rank, align_corners):
    net = load(
        f"size = Shape (x) y = AffineGrid <align_corners = {align_corners}> (theta, size)",
        f"float[N, C, {', '.join('DHW'[-rank:])}] x, float[N, {rank}, {rank + 1}] theta",
    )
    for batch, *sides in [(2, 3, 4, 5), (1, 3, 4, 5), (1, 1, 1, 6), (2, 2, 3, 1), (0, 2, 2, 2)]:
        sides, theta = sides[-rank:], noise(batch, rank, rank + 1)
        lines = [np.linspace(-1, 1, n) * (n > 1 if align_corners else 1 - 1 / n) for n in sides]
        points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sides)], -1)
        grid = net([noise(batch, 1, *sides), theta])
        assert grid.shape == (batch, *sides, rank)
        np.testing.assert_allclose(grid, np.einsum("...j,nij->n...i", points, theta), atol=2e-6)


TRIANGLE = """size = Shape (x) h = Gather (size, n2) w = Gather (size, n3)
    down = Range (n0, h, n1) across = Range (n0, w, n1) rows = Unsqueeze (down, at1)
    m0 = Less (rows, across)"""
FILLED = "size = Shape (x) blank = ConstantOfShape (size) m0 = Less (blank, one)"
NEGATIONS = {
    "not": "m{j} = Not (m{i})",
    "where": "f{i} = Where (m{i}, zero, one) m{j} = Cast <to = 9> (f{i})",
    "shared": "a{i} = Not (m{i}) m{j} = And (a{i}, a{i})",
}


@pytest.mark.parametrize("link", NEGATIONS)
@pytest.mark.parametrize("mask", [TRIANGLE, FILLED], ids=["triangle", "filled"])
def test_a_long_chain_on_a_mask(mask, link):
    nodes = f"c = Conv (x, same) {mask} {chain(NEGATIONS[link], 300)} y = Where (m300, c, zero)"
    x = noise(1, 3, 730, 730) if mask is TRIANGLE else noise(1, 3, 430, 430)
    assert_close(load(nodes)(x), np.triu(x, 1) if mask is TRIANGLE else x)


def test_a_long_chain_of_views():
    flips = chain("m{j} = Slice (m{i}, back, front, back, back)", 1200)
    x = noise(1, 3, 4, 4)
    assert_close(load(f"m0 = Identity (x) {flips} y = MatMul (m1200, x)")(x), x.astype(float) @ x)
    net = load(f"m0 = Identity (x) {flips} y = ScatterND (x, first, m1200)", first=np.int64([[0]]))
    assert_same_bits(net(x), x)


@pytest.mark.parametrize("sides", ["H, W", "7, 7"])
def test_a_long_chain_of_sizes(sides):
    steps = chain("m{j} = Max (m{i}, at1)", 1200)
    net = load(
        f"size = Shape (x) m0 = Slice (size, at2, at3) {steps} end = Sub (m1200, at1) "
        "cut = Slice (x, at0, end, at2) y = Slice (cut, at1, back, at2)",
        f"float[1, 3, {sides}] x",
    )
    x = noise(1, 3, 9, 9)
    assert_same_bits(net(x), x[:, :, 1:-2])


def test_a_size_that_is_squared_without_end_is_refused():
    squares = chain("m{j} = Mul (m{i}, m{i})", 60)
    net = load(f"m0 = Shape (x) {squares} y = Reshape (x, m60)")
    with pytest.raises(rb.GeometryError, match="product of over 63 sizes"):
        net(noise(1, 3, 4, 4))


@contextlib.contextmanager
def allocating_under(size_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size_bytes
    finally:
        tracemalloc.stop()


BILLION = 10**9
GROWTHS = {
    "tile": "b = Tile (a, counts)",
    "repeat": "u = Unsqueeze (a, after) e = Expand (u, spread) b = Reshape (e, merged)",
    "pad": "b = Pad (a, pads)",
    "wrap": 'b = Pad <mode = "wrap"> (a, pads)',
    "reflect": 'b = Pad <mode = "reflect"> (a, pads)',
    "flip": "p = Pad (a, pads) b = Slice (p, back, front, axis, back)",
    "resize": "s = Cast <to = 1> (counts) b = Resize (a, , s)",
    "one hot": "i = Cast <to = 7> (a) b = OneHot (i, billion, pair)",
    "range": "r = Range (zero, far, one) u = Unsqueeze (a, at4) b = Add (u, r)",
    "fill": "f = ConstantOfShape (spread) u = Unsqueeze (a, after) b = Add (u, f)",
}


@pytest.mark.parametrize("source", ["Conv (x, same)", "Identity (picture)"])
@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("growth", GROWTHS)
def test_an_absurd_size_is_refused_before_anything_is_allocated(growth, axis, source):
    def with_one(sizes, place, size):
        return np.int64([size if i == place else n for i, n in enumerate(sizes)])

    x = noise(1, 3, 16, 16)
    constants = {
        "counts": with_one([1] * 4, axis, BILLION),
        "spread": with_one([1] * 5, axis + 1, BILLION),
        "merged": with_one(x.shape, axis, -1),
        "pads": with_one([0] * 8, axis, BILLION),
        "axis": np.int64([axis]),
        "after": np.int64([axis + 1]),
        "billion": np.int64(BILLION),
        "far": np.float32(BILLION),
        "pair": np.float32([0, 1]),
        "picture": x,
    }
    with allocating_under(32 << 20), pytest.raises(rb.CapacityError):
        load(f"a = {source} {GROWTHS[growth]} y = Relu (b)", **constants)(x)


def test_a_size_that_becomes_absurd_at_a_later_call():
    net = load(
        "counts = Shape (n) a = Conv (x, same) y = Tile (a, counts)",
        "float[N, 3, H, W] x, float[A, B, C, D] n",
    )
    x = noise(1, 3, 4, 4)
    assert_close(net([x, np.zeros((1, 2, 1, 1))]), np.tile(x, (1, 2, 1, 1)))
    with allocating_under(32 << 20), pytest.raises(rb.CapacityError):
        net.plan([(1, 3, 4, 4), (1, BILLION, 1, 1)], memory_limit="1GiB")


def test_a_constant_is_not_written_out_for_each_of_many_channels():
    net = load(
        "a = Conv (x, wide) b = Add (a, plane) y = ReduceMax (b, at1)",
        wide=np.ones((4000, 3, 1, 1), np.float32),
        plane=(plane := noise(100, 100)),
    )
    x = noise(1, 3, 100, 100)
    with allocating_under(32 << 20):
        assert_close(net(x, memory_limit="16MiB"), x.sum(1, float, keepdims=True) + plane)


def test_an_axis_too_long_for_a_table_is_rearranged_whole():
    net = load("a = Relu (x) y = Slice (a, back, front, back, back)", "float[N, 1, H, W] x")
    for width in (100, (1 << 23) + 1):
        x = noise(1, 1, 1, width)
        assert_same_bits(net(x), np.maximum(x, 0)[..., ::-1])


@pytest.mark.parametrize(("element", "name"), [(10, "float16"), (16, "bfloat16")])
@pytest.mark.parametrize("side", [8, 900])
def test_a_cast_to_a_half_type_and_back_rounds(element, name, side):
    half = getattr(pytest.importorskip("ml_dtypes"), name, np.float16)
    x = noise(1, 3, side, side) * 100
    x[0, 0, 0, :8] = 2049, 2051, 257, 259, 1e5, 1e-7, np.nan, -np.inf
    net = load(f"a = Neg (x) h = Cast <to = {element}> (a) y = Cast <to = 1> (h)")
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(net(x), (-x).astype(half).astype(np.float32))


def test_inputs_that_leave_an_operator_nothing_to_work_on():
    assert load("y = Hardmax (x)", "float[N, K] x")(noise(4, 0)).shape == (4, 0)
    net = load(
        "y = RNN <hidden_size = 2> (x, w, r)",
        "float[T, N, K] x",
        w=noise(1, 2, 0),
        r=noise(1, 2, 2),
    )
    with pytest.raises(rb.GeometryError, match="must have inputs"):
        net(noise(3, 1, 0))
    net = load("y = ScatterND (x, places, x)", "float[N, K] x", places=np.zeros((2, 0), np.int64))
    with pytest.raises(rb.GeometryError, match="name no place"):
        net(noise(2, 2))

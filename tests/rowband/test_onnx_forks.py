"""Sizes and branches that depend on data, loops, and random numbers."""

import pickle

import numpy as np
import onnx
import pytest
from scaffold import noise, run_python

import rowband as rb


def parsed(text, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    return rb.load(model.SerializeToString())


def traces(holder):
    forks = (built for _, _, built in holder.traces.kept if hasattr(built, "traces"))
    return len(holder.traces.kept) + sum(map(traces, forks))


POSITIVES = """g (float[N] x) => (float[M] y, float[N] all) <float zero = {0}> {
    all = %s  mask = Greater (all, zero)  places = NonZero (mask)  rows = Transpose (places)
    y = GatherND (all, rows) }"""


def test_one_trace_serves_every_count():
    model = parsed(POSITIVES % "Neg (x)")
    for size in range(40, 80):
        x = np.sin(np.arange(size, dtype=np.float32) * size)
        assert model(x)[0].tolist() == (-x[x < 0]).tolist()
    assert traces(model._session.compiler) <= 3
    for x in ([1, 2], [1, -2], [-1], []):
        assert model(np.float32(x))[0].tolist() == [-each for each in x if each < 0]


def test_one_trace_serves_pads_that_are_empty_at_some_sizes():
    model = parsed("""g (float[1, 2, H, W] x) => (float[1, 2, P, Q] y)
        <int64[8] mask = {0, 0, 0, 0, 0, 0, 1, 1}, int64 two = {2}> {
        s = Shape (x)  odd = Mod (s, two)  both = Concat <axis = 0> (odd, odd)
        pads = Mul (both, mask)  r = Relu (x)  y = Pad (r, pads) }""")
    for height, width in (8, 8), (8, 9), (9, 8), (9, 9):
        x = noise(1, 2, height, width)
        sides = (0, 0), (0, 0), (0, height % 2), (0, width % 2)
        assert np.array_equal(model(x), np.pad(np.maximum(x, 0), sides))
    assert traces(model._session.compiler) == 1


def test_random_numbers_before_a_fork_are_drawn_once():
    model, counts = parsed(POSITIVES % "RandomNormalLike (x)"), set()
    for _ in range(20):
        y, drawn = model(np.zeros(300, np.float32))
        assert y.tolist() == drawn[drawn > 0].tolist()
        counts.add(len(y))
    assert len(counts) > 5


def test_random_numbers_before_a_branch_are_drawn_once_however_many():
    model = parsed("""g (float[N] x) => (float[N] y) <float zero = {0}> {
        r = RandomNormalLike (x)  n = Neg (r)  s = ReduceSum (n)  up = Greater (s, zero)
        y = If (up) <then_branch = a () => (float[N] p) { p = Identity (n) },
                     else_branch = b () => (float[N] q) { q = Neg (n) }> }""")
    assert all(model(np.zeros(400_000, np.float32)).sum(dtype=float) > 0 for _ in range(12))


def test_a_plan_has_the_probe_and_can_be_run():
    model, x = parsed(POSITIVES % "Neg (x)"), noise(500)
    with pytest.raises(rb.GeometryError, match=r"values of \['x'\]"):
        model.plan(x.shape)
    plan = model.plan(x)
    assert (plan.input_shapes, plan.output_shape[0]) == ({"x": (500,)}, ((x < 0).sum(),))
    assert "NumPy count" in str(plan)
    assert model(x, plan=plan)[0].tolist() == (-x[x < 0]).tolist()
    with pytest.raises(rb.GeometryError, match="another network, or for other"):
        model(-abs(x), plan=plan)


def test_a_size_from_data_is_held_to_the_limit():
    model = parsed("""g (float[N] x) => (float y) <float one = {1}, float zero = {0}> {
        n = ReduceMax <keepdims = 0> (x)  r = Range (zero, n, one)
        y = ReduceMax <keepdims = 0> (r) }""")
    assert model(np.float32([3, 100]), memory_limit="8MiB") == 99
    grown = parsed("""g (int64[N] x) => (float y) {
        n = ReduceMax (x)  r = ConstantOfShape (n)  s = Cos (r)
        y = ReduceSum <keepdims = 0> (s) }""")
    assert grown(np.int64([3, 100]), memory_limit="8MiB") == 100
    with pytest.raises(rb.CapacityError, match="memory_limit"):
        grown(np.int64([3, 10**8]), memory_limit="8MiB")


def test_forks_in_models_that_are_layers():
    text = """g (float[N, C, H, W] x) => (float[N, C, H, W] y) <float zero = {0}> {
        r = RandomUniformLike <low = -1.0> (x)  t = Add (x, r)  m = ReduceMean (t)
        up = Greater (m, zero)
        y = If (up) <then_branch = a () => (float[] p) { p = Identity (t) },
                     else_branch = b () => (float[] q) { q = Neg (t) }> }"""
    chain = rb.Pipeline([parsed(text), rb.Crop(1), parsed(text)])
    results = [chain(np.zeros((1, 2, 6, 6), np.float32)) for _ in range(20)]
    assert all(y.shape == (1, 2, 4, 4) and y.mean() > 0 for y in results)


def test_an_exported_size_is_still_seen_after_a_fork():
    model = parsed("""g (float[1, 1, 4, 6] x) => (float[1, 4, 6] y, int64[4, M] p)
        <int64[3] to = {1, -1, 6}> { n = Neg (x)  p = NonZero (n)  y = Reshape (n, to) }""")
    assert model(noise(1, 1, 4, 6))[0].shape == (1, 4, 6)
    with pytest.raises(rb.GeometryError, match="exported for"):
        model(noise(1, 1, 6, 4))


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormalLike <mean = 2.0, scale = 3.0, seed = 1.0> (x)", 2, 3),
        ("RandomNormal <shape = [1, 20000], seed = 1.5> ()", 0, 1),
        ("RandomUniformLike <low = 1.0, high = 4.0, seed = -1.0> (x)", 2.5, 0.75**0.5),
        ("RandomUniform <shape = [1, 20000], seed = 0.0> ()", 0.5, 12**-0.5),
        ("Bernoulli <seed = 1.0> (x)", 0.25, 0.1875**0.5),
        ("Multinomial <sample_size = 20000, seed = 1.0> (logits)", 0.75, 0.1875**0.5),
    ],
)
def test_seeded_draws(node, mean, deviation):
    text = "g (float[1, N] x) => (float[1, N] y) <float[1, 2] logits = {0, 1.0986}> { y = %s }"
    model, x = parsed(text % node), np.full((1, 20_000), 0.25, np.float32)
    first, second = model(x), model(x)
    assert abs(first.mean() - mean) < 0.03 * deviation > abs(first.std() - deviation)
    assert not np.array_equal(first, second)
    again = pickle.loads(pickle.dumps(model))
    assert np.array_equal(again(x), first) and np.array_equal(again(x), second)


LOOP = """g (int64 n, float[N] x, float top) => (float[M] last, float[K, 1] sums) <bool yes = {1}> {
    last, sums = Loop (n, yes, x) <body = b (int64 i, bool c, float[A] v) => (bool d, float[B] w, float[1] s) {
        s = ReduceSum (v)  %s }> }"""  # noqa: E501
STEADY = LOOP % "d = Identity (c)  w = Add (v, x)"
UNTIL = LOOP % "d = Less (s, top)  w = Add (v, x)"
GROWING = LOOP % "d = Identity (c)  w = Concat <axis = 0> (v, v)"


@pytest.mark.parametrize(
    ("text", "count", "last", "sums"),
    [
        (STEADY, 3, [4, 8], [3, 6, 9]),
        (STEADY, 0, [1, 2], []),
        (STEADY, -2, [1, 2], []),
        (UNTIL, 100, [5, 10], [3, 6, 9, 12]),
        (UNTIL, 2, [3, 6], [3, 6]),
        (UNTIL, 0, [1, 2], []),
        (GROWING, 2, [1, 2] * 4, [3, 6]),
    ],
)
def test_loops(text, count, last, sums):
    x = np.float32([1, 2])
    for model in (parsed(text), pickle.loads(pickle.dumps(parsed(text)))):
        y, gathered = model([np.array(count), x, np.float32(10)])
        assert (y.tolist(), gathered.shape) == (last, (len(sums), 1))
        assert gathered.ravel().tolist() == sums and not np.shares_memory(x, y)


@pytest.mark.parametrize("text", [STEADY, GROWING])
def test_a_loop_keeps_to_the_limit(text):
    with pytest.raises(rb.CapacityError, match="memory_limit"):
        parsed(text)([np.array(10**8), noise(2), np.float32(0)], memory_limit="4MiB")


def test_ctrl_c_stops_an_endless_loop(tmp_path):
    """In a fresh process: an interrupt is lost if it lands in Hypothesis's collector callback."""
    (tmp_path / "model").write_bytes(pickle.dumps(parsed(UNTIL)))
    code = """
        import pathlib, pickle, signal, sys, time
        import pytest
        model, start = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()), time.monotonic()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            model([np.array(2**62), np.zeros(2, np.float32), np.float32(1)])
        assert time.monotonic() - start < 5
    """
    run_python(code, tmp_path / "model")


def test_a_scan_along_other_axes_is_planned_from_shapes():
    model = parsed("""g (float[A] h, float[A, T] x) => (float[A] last, float[A, T] y) {
        last, y = Scan <num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[A] v, float[A] r) => (float[A] w, float[A] o)
                { w = Add (v, r)  o = Identity (w) }> (h, x) }""")
    for steps in (5, 9, 1, 0):
        x = noise(3, steps)
        assert model.plan([(3,), x.shape]).output_shape == ((3,), x.shape)
        y = model([np.zeros(3, np.float32), x])[1]
        np.testing.assert_allclose(y, x[:, ::-1].cumsum(1)[:, ::-1], atol=1e-6)

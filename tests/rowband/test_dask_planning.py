"""Dask arrays under query planning, which a process must choose before it imports dask.array."""

from scaffold import run_python

CODE = """
    import dask, dask.array as da, onnx.parser
    from recurrent_reference import Net
    from reference import assert_same_bits

    dask.config.set(scheduler="synchronous")
    assert da.array_expr_enabled()
    net, x = chain(), noise(3, 150, 140)

    # Dask renames a rechunked or sliced expression when it lowers it.
    lazy = (da.from_array(x, 31) * 2).rechunk((3, 75, 70))[:, 1:]
    y = net(net(lazy))
    assert isinstance(y, da.Array) and y.numblocks == (1, 2, 2)
    expected = net(net(2 * x[:, 1:]))
    assert_same_bits(y.compute(), expected)
    assert_same_bits(abs(y[:, 60:90]).persist().compute(), abs(expected[:, 60:90]))
    assert_same_bits(net(da.from_array(x, 50), out=np.empty_like(x)), net(x))

    # The older class is still to be had, and is still lazy.
    older = net(da.core.from_array(x, 75))
    assert isinstance(older, da.core.Array)
    assert_same_bits(older.compute(), net(x))

    a, b = rb.Input(3, "a"), rb.Input(3, "b")
    joined = conv(3, 3)(a) + b
    both = rb.Model([a, b], {"full": joined, "small": rb.MaxPool2d(2)(joined)})
    results = dask.compute(*both({"a": da.from_array(x, 76), "b": x}))
    for result, whole in zip(results, both({"a": x, "b": x}), strict=True):
        assert_same_bits(result, whole)

    lstm, steps, lengths = Net("lstm", 3, 8), noise(5, 6, 3), np.array([5, 1, 2, 3, 4, 5])
    layer, state = lstm.build(), lstm.state(6)
    y, last = layer(da.from_array(steps, 2), state, da.from_array(lengths, 2))
    whole, whole_last = layer(steps, state, lengths)
    for result, expected in zip(dask.compute(y, *last), (whole, *whole_last), strict=True):
        assert_same_bits(result, expected)

    model = rb.load(onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
        g (float[] x) => (float[] y) { t = Transpose<perm = [0, 2, 1]>(x) y = MatMul(x, t) }
    ''').SerializeToString())
    y = model(da.from_array(steps, 2))
    assert y.numblocks == (3, 1, 1)
    assert_same_bits(y.compute(), model(steps))
    out = np.empty((5, 6, 6), np.float32)
    assert_same_bits(model(da.from_array(steps, 2), out=out), model(steps))
"""


def test_expression_arrays_give_the_bits_of_the_whole():
    run_python(CODE, DASK_ARRAY__QUERY_PLANNING="True")

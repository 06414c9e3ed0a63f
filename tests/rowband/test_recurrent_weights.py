"""State dicts and flat buffers."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from recurrent_reference import Net
from scaffold import noise

import rowband as rb

STACK = Net("lstm", 3, 5, 2, "both", projection=2)


def test_sizes_are_inferred():
    layer = STACK.build()
    sizes = layer.input_size, layer.hidden_size, layer.proj_size, layer.num_layers
    assert (*sizes, layer.bidirectional) == (3, 5, 2, 2, True)
    y, (h, c) = layer(noise(4, 2, 3))
    assert (y.shape, h.shape, c.shape) == ((4, 2, 4), (4, 2, 2), (4, 2, 5))


def test_cell_names_and_prefixes_are_kept_in_the_gradients():
    net, x = Net("gru", 3, 4), noise(5, 2, 3)
    named = {f"model.cell.{key[:-3]}": value for key, value in net.weights().items()}
    others = {"head.weight": noise(2, 2), "head.bias": noise(2)}
    second = {f"other.{key}": value for key, value in net.weights(seed=1).items()}
    for layer in (rb.GRU(named | others), rb.GRU(second | named, prefix="model.cell")):
        y, _, reserve = layer.forward_training(x)
        assert_equal(y, net.build()(x)[0])
        assert list(layer.backward(reserve, y)[2]) == list(named)
        assert_equal(layer.state_dict(), named)
    with pytest.raises(rb.GeometryError, match=r"several networks.*'other\.', 'model\.cell\.'"):
        rb.GRU(second | named)
    with pytest.raises(rb.GeometryError, match="none under prefix='rnn'"):
        rb.GRU(named, prefix="rnn")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias_hh_l1_reverse": None}, "missing weights 'bias_hh_l1_reverse'"),
        ({"weight_hh_l0": None}, "missing weights 'weight_hh_l0'"),
        ({"weight_ih_l999999999": noise(2, 2)}, "missing weights 'weight_ih_l2'.* and more"),
        ({"gain": noise(2)}, "unexpected weights 'gain'"),
        ({"weight_ih": noise(20, 3)}, "name the same weight"),
        ({"weight_ih_l1": noise(20, 5)}, r"weight_ih_l1 has shape \(20, 5\).*\(20, 4\)"),
        ({"bias_ih_l0": noise(1, 20)}, "bias_ih_l0 has shape"),
        ({"weight_ih_l0": noise(20)}, "must be a matrix"),
    ],
)
def test_bad_weights_are_named(changes, message):
    weights = {k: v for k, v in (STACK.weights() | changes).items() if v is not None}
    with pytest.raises(rb.GeometryError, match=message):
        rb.LSTM.from_state_dict(weights)


def test_weights_of_another_cell():
    with pytest.raises(rb.GeometryError, match="these fit an LSTM"):
        rb.GRU(Net("lstm", 3, 4).weights())
    with pytest.raises(rb.GeometryError, match="unexpected weights 'weight_ih_l0'"):
        rb.GRU(Net("gru", 4, 4).weights(), skip_input=True)


def test_a_layer_owns_its_weights_and_loads_all_or_nothing():
    weights, x = STACK.weights(), noise(4, 2, 3)
    layer = STACK.build(weights)
    weights["weight_hh_l0"][:] = 0
    layer.state_dict()["weight_ih_l0"][:] = 0
    with pytest.raises(rb.GeometryError, match="bias_hh_l1 has shape"):
        layer.load_state_dict(weights | {"bias_hh_l1": noise(3)})
    assert_equal(layer(x), STACK.build()(x))
    layer.load_state_dict(weights)
    assert_equal(layer(x), STACK.build(weights)(x))


def megengine_buffer(net, weights):
    names = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * net.bias]
    ends = [f"_l{layer}{suffix}" for layer in range(net.layers) for suffix in net.suffixes]
    ways, hidden = len(net.suffixes), net.hidden
    columns = ways * (net.inputs + hidden) + (net.layers - 1) * ways * (ways + 1) * hidden
    values = np.concatenate([weights[name + end].ravel() for end in ends for name in names])
    return values.reshape(-1, columns + 2 * ways * net.layers * net.bias)


def miopen_buffer(net, weights):
    ours, theirs = {"lstm": ("ifgo", "ifog"), "gru": ("rzn", "zrn")}.get(net.cell, ("h", "h"))
    values = []
    for kind in ["weight", "bias"][: 1 + net.bias]:
        for layer in range(net.layers):
            for side in ["hh"] if net.skip and (kind, layer) == ("weight", 0) else ["ih", "hh"]:
                for suffix in net.suffixes:
                    blocks = np.split(weights[f"{kind}_{side}_l{layer}{suffix}"], len(ours))
                    values += [blocks[ours.index(gate)].ravel() for gate in theirs]
    ways = len(net.suffixes)
    rows = net.inputs * (not net.skip) + ((net.layers - 1) * (ways + 1) + 1) * net.hidden
    shape = rows + 2 * net.layers * net.bias, ways * len(ours) * net.hidden
    return np.concatenate(values).reshape(shape)


@pytest.mark.parametrize(
    ("layout", "net"),
    [
        ("megengine", Net("lstm", 3, 5, 3, "both")),
        ("megengine", Net("tanh", 3, 5, 2, bias=False)),
        ("miopen", Net("lstm", 3, 5, 3, "both")),
        ("miopen", Net("gru", 3, 5, 2, bias=False)),
        ("miopen", Net("gru", 5, 5, 2, "both", skip=True)),
        ("miopen", Net("tanh", 3, 5, 2, "both")),
    ],
)
def test_flat_layouts(layout, net):
    lay_out = {"megengine": megengine_buffer, "miopen": miopen_buffer}[layout]
    buffer, built = lay_out(net, net.weights()), net.build()
    assert_equal(built.to_flat(layout), buffer.ravel())
    sizes = net.inputs, net.hidden, net.layers
    options = {"bidirectional": net.way == "both", "bias": net.bias, "skip_input": net.skip}
    layer = type(built).from_flat(buffer, *sizes, layout=layout, **options)
    assert_equal(layer.state_dict(), net.weights())
    layer.load_flat(lay_out(net, net.weights(seed=1)), layout)
    assert_equal(layer.state_dict(), net.weights(seed=1))
    with pytest.raises(rb.GeometryError, match=f"hold {buffer.size - 1} values"):
        type(built).from_flat(buffer.ravel()[1:], *sizes, layout=layout, **options)


def test_what_a_layout_cannot_hold():
    with pytest.raises(rb.UnsupportedError, match="megengine layout has no GRU"):
        Net("gru", 3, 4).build().to_flat("megengine")
    with pytest.raises(rb.UnsupportedError, match="no projection"):
        STACK.build().to_flat("miopen")

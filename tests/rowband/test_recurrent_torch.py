"""Outputs and gradients against torch's autograd, in float64."""

import itertools

import pytest
from recurrent_reference import assert_close, parts
from scaffold import noise

import rowband as rb

pytestmark = pytest.mark.peers

CELLS = [
    ("LSTM", {}),
    ("LSTM", {"proj_size": 9}),
    ("GRU", {}),
    ("GRU", {"bias": False}),
    ("RNN", {"nonlinearity": "tanh"}),
    ("RNN", {"nonlinearity": "relu"}),
]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("cell", "both", "lengths"),
    list(itertools.product(CELLS, [False, True], [None, [3, 8, 1, 8, 5]])),
)
def test_autograd(cell, both, lengths):
    import torch
    from torch.nn.utils import rnn as packing

    def leaf(array):
        return torch.tensor(array, dtype=torch.float64, requires_grad=True)

    torch.manual_seed(0)
    torch.set_num_threads(1)
    name, options = cell
    module = getattr(torch.nn, name)(11, 37, 3, bidirectional=both, batch_first=True, **options)
    ours = {"nonlinearity": options["nonlinearity"]} if name == "RNN" else {}
    layer = getattr(rb, name).from_state_dict(module.state_dict(), batch_first=True, **ours)
    shapes = [part.shape for part in parts(layer(noise(5, 8, 11))[1])]
    state, dstate = ([noise(*s, seed=n + i) for i, s in enumerate(shapes)] for n in (1, 3))
    joined = tuple if name == "LSTM" else lambda parts: parts[0]
    y, last, reserve = layer.forward_training(noise(5, 8, 11), joined(state), lengths)
    dy = noise(*y.shape)
    dx, dfirst, dweights = layer.backward(reserve, dy, joined(dstate))

    x, first = leaf(noise(5, 8, 11)), [leaf(part) for part in state]
    packed = packing.pack_padded_sequence(x, lengths or [8] * 5, True, enforce_sorted=False)
    result, end = module.double()(packed, joined(first))
    results = [packing.pad_packed_sequence(result, True)[0], *parts(end)]
    torch.autograd.backward(results, [leaf(gradient) for gradient in (dy, *dstate)])
    assert_close((y, *parts(last)), tuple(each.detach().numpy() for each in results))
    leaves = x, *first, *(getattr(module, key) for key in dweights)
    found = dx, *parts(dfirst), *dweights.values()
    assert_close(found, tuple(each.grad.numpy() for each in leaves), 2e-4)


def test_a_cell_module():
    import torch

    cell, x = torch.nn.LSTMCell(6, 20), torch.from_numpy(noise(3, 6))
    y, _ = rb.LSTM.from_state_dict(dict(cell.named_parameters())).step(x)
    assert_close(y, cell(x)[0].detach().numpy())


def test_bfloat16_weights_are_widened():
    import torch

    module, x = torch.nn.GRU(6, 20).bfloat16(), noise(4, 3, 6)
    y, _ = rb.GRU.from_state_dict(module.state_dict())(x)
    assert_close(y, module.float()(torch.from_numpy(x))[0].detach().numpy())

"""Sliding windows against MONAI's inferer and nnU-Net's predictor."""

import functools

import pytest
from reference import assert_close
from scaffold import noise

import rowband as rb

pytestmark = pytest.mark.peers

PLACEMENTS = [
    ((50, 61), (16, 24), 0.5),
    ((33, 19), (20, 12), 0.7),
    ((9, 45), (16, 24), 0.25),
    ((32, 49), (16, 16), 0),
    ((13, 21, 19), (8, 16, 12), 0.5),
    ((5, 11, 30), (12, 8, 16), 0.25),
]


@pytest.fixture(autouse=True)
def one_thread():
    """On patches this small, torch's threads only wait for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.cache
def network(axes, seed=0):
    """A small nnU-Net, as a module and as a model."""
    import architectures
    import torch

    architectures._allow_torchvision()
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    torch.manual_seed(seed)
    conv, norm = (getattr(torch.nn, f"{kind}{axes}d") for kind in ("Conv", "InstanceNorm"))
    module = PlainConvUNet(
        2, 2, [4, 8], conv, 3, [1, 2], 1, 3, 1, True, norm, {"affine": True},
        nonlin=torch.nn.LeakyReLU, nonlin_kwargs={},
    ).eval()  # fmt: skip
    return module, rb.from_torch(module, torch.rand(1, 2, *[16] * axes))


def monais(module, x, patch, overlap, blend):
    import torch
    from monai.inferers import sliding_window_inference

    with torch.no_grad():
        return sliding_window_inference(torch.tensor(x), patch, 8, module, overlap, blend).numpy()


@pytest.mark.parametrize("blend", ["gaussian", "constant"])
@pytest.mark.parametrize(("size", "patch", "overlap"), PLACEMENTS)
def test_monais_inferer(size, patch, overlap, blend):
    (module, model), x = network(len(size)), noise(2, 2, *size)
    y = rb.SlidingWindow(model, patch, overlap, blend)(x)
    assert_close(y, monais(module, x, patch, overlap, blend), 1e-5)


@pytest.mark.parametrize("size", [(41, 50), (11, 37)])
@pytest.mark.parametrize("scale", [0.25, 0.5, 3])
def test_monais_inferer_on_a_net_that_scales(size, scale):
    import torch

    theirs, ours = (torch.nn.Upsample(scale_factor=3), rb.Upsample(3))
    if scale < 1:
        theirs, ours = torch.nn.AvgPool2d(int(1 / scale)), rb.AvgPool2d(int(1 / scale))
    module, x = torch.nn.Sequential(torch.nn.InstanceNorm2d(2), theirs), noise(1, 2, *size)
    y = rb.SlidingWindow(rb.Pipeline([rb.InstanceNorm2d(), ours]), (16, 20), 0.4)(x)
    assert_close(y, monais(module, x, (16, 20), 0.4, "gaussian"), 1e-5)


@pytest.mark.parametrize(
    ("folds", "mirror", "blend"),
    [(1, (), "gaussian"), (2, (0, 1), "gaussian"), (1, (1,), "constant")],
)
@pytest.mark.parametrize(("size", "patch", "overlap"), PLACEMENTS)
def test_nnunets_predictor(size, patch, overlap, folds, mirror, blend):
    import architectures
    import torch

    modules, models = zip(*(network(len(size), seed) for seed in range(folds)), strict=True)
    predictor = architectures.nnunet_predictor(
        modules, patch, 3, overlap, mirror, blend == "gaussian"
    )
    # Its sums are in half precision. Only scores as large as these survive its least weights.
    predictor.network.register_forward_hook(lambda _, __, scores: scores * 256)
    x = noise(2, *size)
    volume = torch.tensor(x).reshape(2, -1, *size[-2:])
    expected = predictor.predict_logits_from_preprocessed_data(volume).float().numpy() / 256
    y = rb.SlidingWindow(models, patch, overlap, blend, mirror, "nnunet")(x)
    assert_close(y, expected.reshape(y.shape), 4e-3)

"""`torch.compile(module, backend="rowband")` gives torch's answers, by rowband where it can."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import architectures
import pytest
import torch
from reference import assert_close
from torch import nn

from rowband._importers.torch import backend

pytestmark = pytest.mark.peers

LEFT = "rowband leaves a graph to torch"


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """The calls that rowband ran, other than its checks."""
    torch._dynamo.reset()
    backend._say_once.cache_clear()
    torch.manual_seed(0)
    seen, call = [], backend._Export.__call__
    monkeypatch.setattr(backend._Export, "__call__", lambda *x: (call(*x), seen.append(x))[0])
    return seen


def network():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.Conv2d(8, 2, 3)
    return nn.Sequential(*layers).eval()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 3, 3, padding=1), function
        self.register_buffer("scale", torch.rand(3, 1, 1))

    def forward(self, x):
        return self.function(self, x)


def agree(fast, module, *shape, mode=torch.inference_mode):
    x = torch.rand(shape or (1, 3, 12, 16))
    with mode():
        ours, theirs = fast(x.clone()), module(x.clone())
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4, check_stride=True)


def compiled(module):
    return torch.compile(module, backend="rowband")


def test_any_size_runs_and_exports_do_not_grow_with_the_sizes(runs):
    fast = compiled(module := nn.Sequential(network(), nn.InstanceNorm2d(2), nn.GroupNorm(1, 2)))
    for side in range(9, 20):
        agree(fast, module, 1, 3, side, 2 * side + 1)
    assert len(runs) == 11
    assert len({id(export) for export, _ in runs}) == 2


def test_sizes_that_cannot_stay_open_are_exported_when_they_come_again(runs):
    fast = compiled(module := nn.Sequential(network(), nn.AdaptiveMaxPool2d(2)))
    for side in 8, 10, 12, 14, 16, 12, 12:
        agree(fast, module, 1, 3, side, 8)
    assert [inputs[0].shape[2] for _, inputs in runs] == [8, 10, 12, 12]


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.load_state_dict(network().state_dict()),
        lambda module: module[0].weight.data[1, 1, 1].add_(1),
        lambda module: module[1].running_mean.numpy().fill(0.5),
        lambda module: setattr(module[3], "bias", nn.Parameter(torch.rand(2))),
    ],
)
def test_a_change_to_the_weights_is_followed(change, runs):
    fast = compiled(module := network())
    for _ in range(2):
        agree(fast, module)
        agree(fast, module)
        change(module)
    assert len(runs) == 4


def test_folds_that_come_round_again_are_exported_once(runs):
    fast, folds = compiled(module := network()), [network().state_dict() for _ in range(3)]
    for fold in folds * 3:
        module.load_state_dict(fold)
        agree(fast, module)
    assert len(runs) == 7
    assert len({id(export) for export, _ in runs}) == 3


def test_a_float_that_changes_is_followed(runs):
    """In inference mode, the dynamo of torch 2.6 gives such a frame to no backend."""
    fast = compiled(module := Function(lambda self, x: self.conv(x) * self.gain))
    for module.gain in 1.5, 1.5, 2.5, 2.5, 3.5, 3.5:
        agree(fast, module, mode=torch.no_grad)
    assert len(runs) == 6


def reassigns(self, x):
    self.conv.bias.data = self.scale.flatten() * 2
    self.kept = self.scale.type_as(x)
    return self.conv(x) + self.kept


@pytest.mark.parametrize(
    "function",
    [
        reassigns,
        lambda self, x: {"scores": self.conv(x), "given": x, "twice": self.scale * 2},
        lambda self, x: self.conv(x).permute(0, 2, 3, 1),
        lambda self, x: self.conv(x) if x.mean() > 0 else x,
    ],
)
def test_what_modules_do_beside_their_layers(function, runs):
    fast = compiled(module := Function(function))
    twin = copy.deepcopy(module)
    for _ in range(3):
        agree(fast, twin)
    assert len(runs) == 3
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


def writes_to_a_copy(self, x):
    scale = self.scale.clone()
    scale.view(3)[:2].copy_(x[0, :2, 0, 0])
    return self.conv(x) * (scale + 1)


def changes_a_weight_after_its_use(self, x):
    y = self.conv(x) * self.scale
    self.scale.mul_(2)
    return y


def gives_a_view_too(self, x):
    y = self.conv(x)
    return y, y[:, :1]


@pytest.mark.filterwarnings(f"ignore:{LEFT}")
@pytest.mark.parametrize(
    "function", [writes_to_a_copy, changes_a_weight_after_its_use, gives_a_view_too]
)
def test_writes_keep_their_order_and_effects(function):
    fast = compiled(module := Function(function))
    twin = copy.deepcopy(module)
    for _ in range(3):
        agree(fast, twin)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: network().train(), "changes its inputs or weights"),
        (lambda: nn.Sequential(network(), nn.Dropout()), "draws random numbers"),
        (lambda: Function(lambda self, x: self.conv(x.mul_(2))), "changes its inputs"),
        (lambda: Function(lambda self, x: torch.special.i0(self.conv(x))), "i0"),
    ],
)
def test_what_cannot_run_stays_in_torch_and_is_said_once(make, reason, runs):
    fast = compiled(module := make())
    twin, x = copy.deepcopy(module), torch.rand(2, 3, 8, 8)

    def results(function):
        torch.manual_seed(1)
        with torch.no_grad():
            return [(function(given := x.clone()), given) for _ in range(3)]

    with pytest.warns(UserWarning, match=f"{LEFT}.*{reason}") as said:
        ours = results(fast)
    torch.testing.assert_close(ours, results(twin), atol=0, rtol=0)
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert sum(LEFT in str(each.message) for each in said) == 1
    assert not runs


def clamps_a_view(self, x):
    (y := self.conv(x))[:, 0].clamp_(-5, 5)
    return y


def clamps_its_input(self, x):
    x.data.clamp_(0, 1)
    return self.conv(x)


@pytest.mark.filterwarnings(f"ignore:{LEFT}")
@pytest.mark.parametrize(
    "function", [clamps_a_view, clamps_its_input, lambda self, x: self.conv(x // 8) + 9 // (x + 99)]
)
def test_what_shows_only_on_later_values(function):
    fast, x = compiled(module := Function(function)), torch.randn(1, 3, 8, 8) * 30
    with torch.no_grad():
        fast(torch.zeros_like(x))
        ours, theirs = ((call(given := x.clone()), given) for call in (fast, module))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_an_assertion_on_a_tensor_still_fails():
    def asserts(self, x):
        torch._assert_async(x.max() < 50)
        return self.conv(x)

    fast = compiled(Function(asserts))
    with torch.no_grad():
        with pytest.warns(UserWarning, match="asserts"):
            fast(torch.zeros(1, 3, 8, 8))
        with pytest.raises(RuntimeError):
            fast(torch.full((1, 3, 8, 8), 60.0))


@pytest.mark.filterwarnings(f"ignore:{LEFT}")
def test_nearest_pixels_are_torchs_at_every_size():
    fast = compiled(module := nn.Sequential(nn.Upsample((224, 224)), network()))
    for side in 20, 21, 22, 23, 62:
        agree(fast, module, 1, 3, side, side)


def test_weights_that_only_change_places_are_followed():
    fast = compiled(module := nn.Sequential(nn.Linear(2 * backend._CHECKSUM_WORDS, 4)))
    for _ in range(2):
        agree(fast, module, 2, module[0].in_features)
        agree(fast, module, 2, module[0].in_features)
        module[0].weight.data = module[0].weight.data.flip(0)


def test_first_calls_from_several_threads_leave_the_warnings_as_they_were():
    fast = compiled(module := network())
    agree(fast, module)
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda side: agree(fast, module, 1, 3, side, side + 1), range(9, 17)))
    assert warnings.filters == filters


def test_training_stays_in_torch_and_inference_after_it_does_not(runs):
    fast = compiled(module := network())
    with pytest.warns(UserWarning, match="need gradients"):
        fast(torch.rand(1, 3, 8, 8)).sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    assert module[0].weight.grad.any()
    agree(fast, module)
    assert len(runs) == 1


def test_autocast_stays_in_torch(runs):
    fast = compiled(module := network())
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="other than float32"):
        agree(fast, module)
    assert not runs


@pytest.mark.filterwarnings("ignore:torch.meshgrid")
@pytest.mark.parametrize("name", ["MONAI UNet", "MobileNetV3", "SwinIR"])
def test_a_published_network(name, runs):
    module, x = architectures.module(name), torch.rand(1, 3, 64, 64)
    with torch.inference_mode():
        assert_close(compiled(module)(x).numpy(), module(x).numpy(), 1e-4)
    assert len(runs) == 1


def test_monais_sliding_windows(runs):
    module, x = architectures.module("MONAI UNet"), torch.rand(1, 3, 80, 100)
    from monai.inferers import SlidingWindowInferer

    inferer = SlidingWindowInferer((32, 32), sw_batch_size=5, mode="gaussian")
    with torch.no_grad():
        assert_close(inferer(x, compiled(module)).numpy(), inferer(x, module).numpy(), 1e-4)
    assert len(runs) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nnunets_predictor_loads_each_folds_weights(runs):
    pytest.importorskip("nnunetv2")
    architectures._allow_torchvision()
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    stages = 1, 3, [8, 16, 32], nn.Conv2d, 3, [1, 2, 2], 1, 3, 1, True
    ends = {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}}
    folds = [PlainConvUNet(*stages, nn.InstanceNorm2d, {"affine": True}, **ends) for _ in range(3)]
    predictor = architectures.nnunet_predictor(folds, (32, 32), 3, mirror=(0, 1))
    x, logits = torch.rand(1, 2, 40, 32), []
    for predictor.network in compiled(copy.deepcopy(folds[0])), copy.deepcopy(folds[0]):
        logits.append(predictor.predict_logits_from_preprocessed_data(x).float().numpy())
    assert_close(*logits, 5e-3)  # it adds them up in float16
    assert len(runs) == 3 * 2 * 2 * 4  # folds, slices, windows and mirrors

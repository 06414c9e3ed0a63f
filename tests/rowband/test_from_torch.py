"""torch modules and checkpoints."""

import argparse
import copy
import functools
import operator
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scaffold import noise, run_python

import rowband as rb
from rowband._cli import convert
from rowband._importers.torch import checkpoints
from rowband._importers.torch import per_size as sized


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def only_tracing(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)


def module_of(torch, forward):
    module = type("Net", (torch.nn.Module,), {"forward": forward})()
    layers = torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.BatchNorm2d(4), torch.nn.Dropout()
    module.body = torch.nn.Sequential(*layers)
    return module


def test_a_missing_torch_gets_the_install_command():
    code = """
        import sys
        sys.modules["torch"] = None
        try:
            rb.from_torch(None, None)
        except ImportError as error:
            print(error)
    """
    assert "pip install torch" in run_python(code)


@pytest.mark.peers
def test_sizes_are_open_and_the_module_is_left_as_it_was(torch):
    def forward(self, x, other):
        y = self.body(x)
        return {"map": y * other, "scores": y.flatten(2).mean(2)}

    module = module_of(torch, forward)
    model = rb.from_torch(module, (torch.zeros(1, 3, 8, 8), noise(1, 1, 8, 8)))
    assert module.body.training and not module.body[1].num_batches_tracked
    assert model.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    inputs = noise(3, 3, 21, 10), noise(3, 1, 21, 10)
    expected = module.eval()(*map(torch.tensor, inputs)).values()
    for ours, theirs in zip(model(inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


@pytest.mark.peers
def test_a_module_of_one_size_keeps_an_open_batch(torch):
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 2))
    model = rb.from_torch(module, torch.rand(1, 3, 4, 4))
    assert model.get_inputs()[0].shape == ["batch", 3, 4, 4]
    assert model(noise(5, 3, 4, 4)).shape == (5, 2)


@pytest.mark.peers
def test_a_size_that_tracing_freezes_is_not_trusted(torch):
    module = module_of(torch, lambda self, x: self.body(x) / int(x.shape[2]))
    x = torch.rand(1, 3, 14, 9)
    y = rb.from_torch(module, torch.rand(1, 3, 8, 8))(x.numpy())
    np.testing.assert_allclose(y, module.eval()(x).detach(), atol=1e-5)
    module = module_of(torch, lambda self, x: self.body(x) * {8: 1.0}.get(int(x.shape[2]), 2.0))
    with pytest.warns(UserWarning, match=r"all new sizes.* by tracing, .* not the module's"):
        model = rb.from_torch(module, torch.rand(1, 3, 8, 8))
    assert_agrees(torch, module.eval(), model, x.numpy())


def by_count(x, axis):
    """Divided by a size in a way that both exporters freeze."""
    return x / operator.index(x.shape[axis])


def assert_agrees(torch, module, model, *inputs, **options):
    y = model(list(inputs) if inputs[1:] else inputs[0], **options)
    np.testing.assert_allclose(y, module(*map(torch.tensor, inputs)).detach(), atol=1e-5)


def per_size(module, example, match="exported again"):
    with pytest.warns(UserWarning, match=match):
        return rb.from_torch(module, example)


def function_module(torch, function):
    return type("Net", (torch.nn.Module,), {"forward": function})()


@pytest.mark.peers
def test_floor_division_rounds_down_below_zero(torch, only_tracing):
    module = function_module(torch, lambda self, x: x // 0.25 + -x.shape[2] // 8)
    model = rb.from_torch(module, torch.rand(1, 3, 8, 8))
    assert_agrees(torch, module, model, noise(1, 3, 13, 9))


@pytest.mark.peers
def test_a_write_through_a_view_is_kept_though_the_example_does_not_show_it(torch):
    def forward(self, x):
        (y := x * 2)[:, 0].clamp_(-50, 50)
        return y + 1

    model = rb.from_torch(module := function_module(torch, forward), noise(1, 3, 8, 8))
    assert_agrees(torch, module, model, noise(1, 3, 9, 9) * 64)


@pytest.mark.peers
def test_writes_that_tracing_follows_need_no_other_exporter(torch, only_tracing):
    def forward(self, x):
        (y := x * 2)[:, 0] += 1
        y[:, 1] = x[:, 2]
        return y.flatten(2).relu_() * y.shape[2]

    model = rb.from_torch(module := function_module(torch, forward), noise(1, 3, 8, 8))
    assert_agrees(torch, module, model, noise(1, 3, 9, 9))


@pytest.mark.peers
@pytest.mark.parametrize("counts", [2, (3, 6), (None, 5), (7, 1)])
def test_an_adaptive_pool_takes_any_size(torch, only_tracing, counts):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.AdaptiveAvgPool2d(counts))
    model = rb.from_torch(module, noise(1, 3, 48, 60))
    for shape in (2, 3, 96, 120), (1, 3, 37, 43), (1, 3, 2, 4):
        x = noise(*shape)
        x[0, 0, 0, 0] = np.nan  # which stays in its own windows
        assert_agrees(torch, module, model, x)


@pytest.mark.peers
def test_an_adaptive_pool_takes_any_volume(torch, only_tracing):
    module = torch.nn.Sequential(torch.nn.Conv3d(3, 4, 1), torch.nn.AdaptiveAvgPool3d((1, 2, 3)))
    model = rb.from_torch(module, noise(1, 3, 8, 10, 12))
    assert_agrees(torch, module, model, noise(2, 3, 9, 13, 11))


@pytest.mark.peers
def test_a_tensors_data_is_no_constant(torch, only_tracing):
    module = function_module(torch, lambda _, x: torch.cat([x.relu().data, x], 1))
    assert_agrees(torch, module, rb.from_torch(module, noise(1, 3, 8, 8)), noise(1, 3, 9, 7))


@pytest.mark.peers
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1, 4000), 1), ((2, 3, 8, 8), 1), ((2, 5, 6), 1), ((2, 2, 3, 4, 5, 6), 5)],
)
def test_an_axis_that_python_has_decided_on_is_never_taken_on_trust(torch, shape, axis, request):
    module = function_module(torch, lambda self, x: by_count(x.tanh(), axis))
    if shape[2:]:  # the slower exporter freezes it too, as the first case shows
        request.getfixturevalue("only_tracing")
    model = per_size(module, noise(*shape), "some new sizes")
    assert_agrees(torch, module, model, noise(3, *shape[1:]))
    other = noise(*shape[:axis], 3 * shape[axis], *shape[axis + 1 :])
    assert_agrees(torch, module, model, other)
    with pytest.raises(rb.GeometryError, match="exported for"):  # this class cannot be pickled
        pickle.loads(pickle.dumps(model))(other)


@pytest.mark.peers
def test_other_axes_stay_open_where_the_export_agrees(torch):
    conv = torch.nn.Conv1d(1, 8, 9, stride=4)
    module = function_module(torch, lambda self, x: self.conv(x[:, None]).relu().mean(2))
    module.conv = conv
    model = rb.from_torch(module, noise(1, 400))
    assert_agrees(torch, module, model, noise(2, 1601))
    lines = torch.nn.Sequential(torch.nn.Flatten(1, 2), torch.nn.Conv1d(12, 2, 3))
    model = rb.from_torch(lines, noise(1, 3, 4, 10))
    assert_agrees(torch, lines, model, noise(2, 3, 4, 31))


@pytest.mark.peers
@pytest.mark.parametrize(
    ("forward", "shapes"),
    [
        (lambda self, x: by_count(x, 2), [(1, 1, 60_000)]),
        (
            lambda self, a, b: a.mean(2) * (2 + int(a.shape[2] - b.shape[2])) + b.mean(2),
            [(1, 2, 8)] * 2,
        ),
        (lambda self, x: x * (1 + (int(x.shape[0]) == 1)), [(2, 3, 8)]),
    ],
    ids=["a long axis", "two lengths", "a batch of one"],
)
def test_what_a_small_change_of_every_size_would_hide(torch, only_tracing, forward, shapes):
    module = function_module(torch, forward)
    model = per_size(module, [noise(*shape) for shape in shapes], "not the module's")
    others = [noise(1, shape[1], 5 + place) for place, shape in enumerate(shapes)]
    assert_agrees(torch, module, model, *others)


@pytest.mark.peers
def test_what_python_reads_of_the_values_is_not_frozen(torch, only_tracing):
    def checked(self, x):
        assert x.isfinite().all() and not x.new_zeros(1).item()
        return x * 2

    x = 255 * abs(noise(1, 3, 8, 8))
    module, example = function_module(torch, checked), torch.rand(1, 3, 8, 8)
    assert_agrees(torch, module, rb.from_torch(module, example), x)
    for forward in (lambda _, x: x / 255 if x.max() > 1 else x, lambda _, x: x / x.max().item()):
        with pytest.raises(rb.UnsupportedError, match="Python reads the input's values"):
            rb.from_torch(function_module(torch, forward), example)


@pytest.mark.peers
def test_what_cannot_be_traced_goes_to_the_other_exporter(torch, capfd):
    module = module_of(torch, lambda self, x: torch.deg2rad(self.body(x)))
    x = torch.rand(1, 3, 12, 20)
    y = rb.from_torch(module, torch.rand(1, 3, 8, 8))(x.numpy())
    np.testing.assert_allclose(y, module.eval()(x).detach(), atol=1e-5)
    assert not capfd.readouterr().out


@pytest.mark.peers
@pytest.mark.parametrize(
    ("example", "error", "cause"),
    [((1, 3, 8, 8), TypeError, "a tensor or an array"), (noise(1, 5, 8, 8), ValueError, "refuses")],
)
def test_wrong_examples(torch, example, error, cause):
    with pytest.raises(error, match=cause):
        rb.from_torch(torch.nn.Conv2d(3, 4, 1), example)


@pytest.fixture
def exports(monkeypatch, only_tracing):
    """The first input's shape, for each export after `from_torch`."""
    seen, export = [], sized.exported_for

    def noting(module, inputs):
        seen.append(tuple(inputs[0].shape))
        return export(module, inputs)

    monkeypatch.setattr(sized, "exported_for", noting)
    return seen


def counting(torch):
    return module_of(torch, lambda self, x: by_count(self.body(x), 2)).eval()


@pytest.mark.peers
def test_a_size_is_exported_once_for_plans_calls_and_threads(torch, exports):
    model = per_size(module := counting(torch), noise(1, 3, 8, 8))
    assert model.get_inputs()[0].shape == ["batch", 3, "height", "width"]
    assert model.get_outputs()[0].shape[1] == 4
    x, y = noise(1, 3, 9, 12), noise(2, 3, 12, 9)
    assert_agrees(torch, module, model, x, plan=model.plan(x.shape))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(functools.partial(assert_agrees, torch, module, model), [y, y, x, y]))
    np.testing.assert_allclose(model(x[0]), model(x)[0], atol=1e-6)
    np.testing.assert_allclose(rb.Pipeline([model, rb.Clip(0, 9)])(x), model(x).clip(0), atol=1e-6)
    assert_agrees(torch, module, model, noise(1, 3, 8, 8))
    assert exports == [x.shape, y.shape]
    with pytest.raises(rb.GeometryError, match="the module refuses 1x5x9x9"):
        model(noise(1, 5, 9, 9))


@pytest.mark.peers
def test_sizes_share_the_weights_that_the_module_had(torch, exports):
    model = per_size(module := counting(torch), noise(1, 3, 8, 8))
    before = copy.deepcopy(module)
    module.train().body[0].weight.data.zero_()
    for side in range(9, 19):
        assert_agrees(torch, before, model, noise(1, 3, side, 8))
    kept = list(model._body._exports.values())
    weights = [x for each in kept for x in each._source.body.constants.values() if x.ndim == 4]
    assert len(weights) == len(kept) == 8 and len(set(map(id, weights))) == 1


@pytest.mark.peers
def test_an_input_that_gives_only_its_size_is_kept(torch, exports):
    module = function_module(torch, lambda self, a, b: a * int(b.shape[2]))
    model = per_size(module, [noise(1, 2, 8)] * 2)
    for length in 8, 5:
        assert_agrees(torch, module, model, noise(1, 2, 8), noise(1, 2, length))


@pytest.mark.peers
def test_data_may_steer_a_shape_in_an_export_for_one_size(torch, exports):
    module = function_module(torch, lambda self, x: by_count(x, 2)[x > 0] + x.mean())
    model = per_size(module, noise(1, 2, 8))
    for x in noise(1, 2, 8), noise(1, 2, 11), -noise(1, 2, 11):
        assert_agrees(torch, module, model, x)


@pytest.mark.peers
def test_padding_to_fit_exports_only_the_size_that_it_chooses(torch, exports):
    def forward(self, x):
        return by_count(self.body(x), 2) + torch.pixel_unshuffle(x, 4).mean()

    model = per_size(module := module_of(torch, forward).eval(), noise(1, 3, 8, 8))
    x = noise(1, 3, 10, 17)
    expected = module(torch.nn.functional.pad(torch.tensor(x), (0, 3, 0, 2), "reflect")).detach()
    np.testing.assert_allclose(model(x, pad_to_fit="reflect"), expected[..., :10, :17], atol=1e-5)
    assert exports == [(1, 3, 12, 20)]


@pytest.mark.peers
def test_a_pickle_holds_the_module(torch, exports):
    nn = torch.nn
    module = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveMaxPool2d(2))
    model = pickle.loads(pickle.dumps(per_size(module, noise(1, 3, 8, 8))))
    assert_agrees(torch, module, model, noise(2, 3, 12, 20))
    assert exports == [(2, 3, 12, 20)]


@pytest.mark.peers
def test_windows_whose_batch_python_counts_keep_their_sides_open(torch, exports):
    def forward(self, x):
        rows = self.body(x).flatten(0, 2)
        return rows.view(int(len(rows) / 4 / x.shape[2]), -1, *x.shape[2:])

    model = per_size(module := module_of(torch, forward).eval(), noise(1, 3, 8, 8), "some new")
    for shape in (1, 3, 9, 12), (2, 3, 9, 12):
        assert_agrees(torch, module, model, noise(*shape))
    assert exports == [(2, 3, 9, 12)]


@pytest.mark.peers
@pytest.mark.parametrize("by_size", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_halving_takes_any_size(torch, exports, mode, by_size):
    def forward(self, x):
        half = ([n // 2 for n in x.shape[2:]], None) if by_size else (None, 0.5)
        return torch.nn.functional.interpolate(x, *half, mode, antialias=True)

    model = rb.from_torch(module := function_module(torch, forward), noise(1, 3, 16, 20))
    for shape in (1, 3, 32, 24), (2, 3, 37, 43):
        assert_agrees(torch, module, model, noise(*shape))
    assert not exports


@pytest.mark.peers
def test_a_module_may_catch_an_operators_error(torch, exports):
    def forward(self, x):
        try:
            return torch.nn.functional.pad(x, (0, 9), "reflect")
        except RuntimeError:
            return torch.nn.functional.pad(x, (0, 9))

    model = per_size(module := function_module(torch, forward), noise(1, 3, 8))
    for length in 5, 12:
        assert_agrees(torch, module, model, noise(1, 3, length))


@pytest.mark.peers
@pytest.mark.parametrize("keywords", [{}, {"stable": False}, {"stable": True}])
def test_a_sort_keeps_the_order_of_equal_values(torch, only_tracing, keywords):
    module = function_module(torch, lambda _, x: x.long().sort(dim=2, **keywords).indices)
    model, x = rb.from_torch(module, noise(1, 1, 1500)), noise(2, 1, 999)
    np.testing.assert_array_equal(model(x), x.astype(int).argsort(2, "stable"))


@pytest.mark.peers
def test_stacks_side_by_side(torch, only_tracing):
    module = function_module(torch, lambda _, x: torch.dstack([torch.hstack([x, -x])] * 2))
    assert_agrees(torch, module, rb.from_torch(module, noise(1, 3, 8)), noise(2, 3, 5))


@pytest.mark.peers
def test_the_number_of_tokens_stays_open(torch, only_tracing):
    module = function_module(
        torch, lambda self, ids: self.words(ids) + self.places(torch.arange(ids.shape[1]))
    )
    module.words, module.places = torch.nn.Embedding(100, 8), torch.nn.Embedding(64, 8)
    model = rb.from_torch(module, torch.randint(100, (1, 16)))
    assert repr(model).endswith("ONNX>") and isinstance(model.get_inputs()[0].shape[1], str)
    assert_agrees(torch, module, model, np.arange(82).reshape(2, 41))


@pytest.mark.peers
@pytest.mark.parametrize("unpools", [False, True])
def test_a_near_tie_in_a_max_pool_is_no_reason_to_refuse(torch, unpools):
    def forward(self, x):
        """Rounding alone decides among the equal pixels that a flat example gives."""
        y, indices = torch.nn.functional.max_pool2d(self.conv(x), 2, return_indices=True)
        return torch.nn.functional.max_unpool2d(y, indices, 2) if unpools else indices

    module = function_module(torch, forward)
    if unpools and torch.__version__ < "2.7":
        pytest.skip("its exporters lack max_unpool2d")
    module.conv = torch.nn.Conv2d(32, 32, 3, padding=1)
    model = rb.from_torch(module, torch.ones(1, 32, 24, 24))
    assert_agrees(torch, module, model, noise(1, 32, 6, 8))


@pytest.mark.peers
def test_a_module_that_is_random_is_told_so(torch, only_tracing):
    with pytest.raises(rb.UnsupportedError, match="another result at each call"):
        rb.from_torch(function_module(torch, lambda _, x: x + torch.rand_like(x)), noise(1, 3, 8))


@pytest.fixture
def spandrel(torch):
    try:
        return checkpoints._import_spandrel()
    except ImportError:
        pytest.skip("spandrel is not installed")


@pytest.mark.peers
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_an_upscaler_is_converted(torch, spandrel, tmp_path, suffix):
    from safetensors.torch import save_file
    from spandrel.architectures.ESRGAN import ESRGAN

    path, parser = tmp_path / f"twice{suffix}", argparse.ArgumentParser()
    weights = ESRGAN(in_nc=12, num_filters=8, num_blocks=1, shuffle_factor=2).state_dict()
    torch.save({"params_ema": weights}, path) if suffix == ".pth" else save_file(weights, path)
    convert.add_parser(parser.add_subparsers())
    options = parser.parse_args(["convert", str(path)])
    options.handler(options)
    model, described = rb.load(tmp_path / "twice.onnx"), spandrel.ModelLoader().load_from_file(path)
    for x in (torch.rand(1, 3, 17, 22), torch.rand(1, 3, 1, 2)):
        np.testing.assert_allclose(model(x.numpy()), described(x), atol=1e-5)
    with pytest.raises(rb.FormatError, match="rowband convert"):
        rb.load(path)
    with pytest.raises(ValueError, match="exists"):
        options.handler(options)


@pytest.mark.peers
def test_checkpoints_that_are_refused(torch, spandrel, tmp_path):
    class Active:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "model.pth"
    for content, cause in ((Active(), "Python objects"), (torch.ones(2), "knows no architecture")):
        torch.save({"weight": content}, path)
        with pytest.raises(rb.RowbandError, match=cause):
            checkpoints.converted(path)
    for is_archive in True, False:
        options = {"pickle_protocol": 4, "_use_new_zipfile_serialization": is_archive}
        torch.save({"weight": torch.ones(2)}, path, **options)
        with pytest.raises(rb.FormatError, match="does not read as weights only"):
            checkpoints.converted(path)
    torch.jit.trace(torch.nn.ReLU(), torch.ones(2)).save(str(path))
    with pytest.raises(rb.FormatError, match="TorchScript"):
        checkpoints.converted(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(rb.FormatError, match="truncated"):
        checkpoints.converted(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.peers
def test_the_slower_exporter_is_asked_for_by_name(torch, monkeypatch):
    """Before torch 2.9, the default was to trace."""
    monkeypatch.setattr(torch.onnx, "export", functools.partial(torch.onnx.export, dynamo=False))
    module = function_module(torch, lambda self, x: torch.logaddexp2(x, 2 * x))
    model = rb.from_torch(module, noise(1, 3, 8, 8))
    assert_agrees(torch, module, model, noise(1, 3, 9, 12))

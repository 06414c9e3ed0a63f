"""`--patch`: a model in sliding windows, and when to tell of them."""

import argparse
from collections.abc import Sequence

import rowband as rb
from rowband._cli import arguments
from rowband._cli.failures import UsageError
from rowband._cli.models import Loaded, load_model
from rowband._cli.steps import as_channels_first
from rowband._graph.bodies import Port
from rowband._graph.image_ports import channels_of, fixed_size
from rowband._layers.chains import Chain, Link

_NORMS = {"InstanceNormalization", "GroupNormalization"}
_SETTINGS = "overlap", "blend", "convention", "mirror"


def _patch(text: str) -> tuple[int, ...]:
    name, sides = arguments.shape(text)
    if name is not None or len(sides) not in (2, 3) or not all(sides):
        raise argparse.ArgumentTypeError(f"{text!r} must be HxW or DxHxW, such as 128x128x128")
    return sides


def _overlap(text: str) -> float:
    if not 0 <= (value := arguments.number(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be at least 0 and under 1, such as 0.5")
    return value


def _axes(text: str) -> tuple[int, ...]:
    return tuple(sorted({arguments.index(part) for part in text.strip("()[] ").split(",")}))


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sliding windows, for a model that was trained on patches")
    add = group.add_argument
    add("--patch", type=_patch, metavar="[Dx]HxW", help="run MODEL on windows of this size")
    add("--overlap", type=_overlap, metavar="SHARE", help="of neighbours (default: 0.5)")
    add("--blend", choices=("gaussian", "constant"), help="a window's weights (default: gaussian)")
    add(
        "--convention",
        choices=("monai", "nnunet"),
        help="whose way to place, pad and weigh the windows (default: monai)",
    )
    mirror = group.add_mutually_exclusive_group().add_argument
    mirror("--mirror", action="store_const", const=True, help="average over all flips")
    mirror(
        "--mirror-axes",
        dest="mirror",
        type=_axes,
        metavar="A[,A...]",
        help="the same, along only these axes of the patch, from 0",
    )
    add(
        "--fold",
        dest="folds",
        action="append",
        default=[],
        metavar="MODEL",
        help="a further model, whose results are averaged with MODEL's",
    )


def _check_fold(fold: Loaded, first: Loaded, patch: Sequence[int]) -> None:
    (port, *others), outputs = fold.model.get_inputs(), fold.model.get_outputs()
    if others or len(outputs) > 1:
        raise UsageError(f"--patch needs {fold.path} to have one input and one output")
    if len(port.shape) not in (0, 2 + len(patch)):
        raise UsageError(f"--patch has {len(patch)} sides, but {fold.path} takes {port.shape}")
    if channels_of(port) != channels_of(first.model.get_inputs()[0]):
        raise UsageError(f"{fold.path} and {first.path} take different channels")


def first_model(options: argparse.Namespace, may_write: bool = True) -> Loaded:
    """MODEL, in windows if they are asked for."""
    given = {key: value for key in _SETTINGS if (value := getattr(options, key)) is not None}
    if (patch := options.patch) is None:
        if given or options.folds:
            raise UsageError(f"--{next(iter(given), 'fold')} goes with --patch")
        return load_model(options.model, may_write)
    if (options.pad_to_fit or options.full_size) and not getattr(options, "then", None):
        raise UsageError("windows have their own padding; leave out --pad-to-fit and --full-size")
    if options.mirror is True:
        given["mirror"] = tuple(range(len(patch)))
    elif max(options.mirror or [0]) >= len(patch):
        raise UsageError(f"--mirror-axes counts the patch's {len(patch)} axes from 0")
    folds = tuple(load_model(path, may_write) for path in (options.model, *options.folds))
    for fold in folds:
        _check_fold(fold, folds[0], patch)
    windows = rb.SlidingWindow([as_channels_first(fold.model) for fold in folds], patch, **given)
    (port,), (output,) = folds[0].model.get_inputs(), folds[0].model.get_outputs()
    taken = port._replace(shape=[None, channels_of(port), *[None] * len(patch)])
    link = Link(rb.Pipeline([windows]), [port.name], [output.name])
    return Loaded(options.model, Chain([taken], [link], [Port(output.name, [])]), folds)


def size_advice(loaded: Loaded, size: Sequence[int]) -> str | None:
    """For a model that declares one size, which gives an image, if it is given another."""
    (port, *others), (output, *more) = loaded.model.get_inputs(), loaded.model.get_outputs()
    own = fixed_size(port)
    if not own or own == tuple(size) or others or more or 0 < len(output.shape) < len(port.shape):
        return None
    spelled = "x".join(map(str, own))
    return f"{loaded.path} declares one size; --patch {spelled} runs it in windows of that size"


def norm_advice(loaded: Loaded) -> str | None:
    if loaded.folds or not _NORMS & {node.op for node in loaded.source.body.nodes}:
        return None
    return (
        f"{loaded.path} normalises each image; if it was trained on patches, the whole image gives "
        "another answer, and --patch runs it in sliding windows"
    )

"""`rowband plan`: a dry run from the input's shape."""

import argparse
import json
import os

from rowband._cli import arguments, patches
from rowband._cli.failures import Subparsers, UsageError
from rowband._cli.guards import check_spared
from rowband._cli.models import call_keywords, fitted
from rowband._cli.steps import Finish, finished
from rowband._graph.image_ports import axes_of
from rowband.machine.documents import check_writable


def _mesh(text: str) -> int | tuple[int, ...]:
    sizes = tuple(map(arguments.count, text.split("x")))
    return sizes if len(sizes) > 1 else sizes[0]


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "plan",
        help="show what a run would do and need, without running",
        description="Check a model against an input shape, and report the schedule, the memory and "
        "the predicted time. Nothing is allocated or run.",
        epilog="example: rowband plan model.onnx --shape 1x3x8000x8000 --memory-limit 256MiB",
    )
    parser.add_argument("model", metavar="MODEL", help="an .onnx, .pth or .safetensors file")
    parser.add_argument(
        "--shape",
        type=arguments.shape,
        action="append",
        default=[],
        metavar="[NAME=]SHAPE",
        help="such as 1x3x480x640; once for each input whose size the model leaves open",
    )
    arguments.add_limits(parser)
    arguments.add_padding(parser)
    patches.add_options(parser)
    parser.add_argument(
        "--labels", action="store_true", help="end with the number of each pixel's largest channel"
    )
    parser.add_argument(
        "--machine", metavar="FILE", help="plan for the machine that 'rowband machine -o' saved"
    )
    parser.add_argument(
        "--costs", metavar="FILE", help="use the prices that 'rowband calibrate -o' saved"
    )
    parser.add_argument(
        "--channels-last", action="store_true", help="the shape is NHWC or HWC, not NCHW or CHW"
    )
    parser.add_argument(
        "--streamed",
        action="store_true",
        help="count the windows in which 'rowband run' reads and writes large files",
    )
    parser.add_argument(
        "--mesh",
        type=_mesh,
        metavar="N[xM...]",
        help="plan for N workers, or for a grid of them, each like the machine",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--full", action="store_true", help="print every line of a long plan")
    form.add_argument("--json", action="store_true", help="print the plan as JSON")
    form.add_argument("--svg", metavar="FILE", help="draw the plan in this file instead")
    parser.set_defaults(handler=_plan)


def _shapes(options: argparse.Namespace, declared: dict[str, list[object]]) -> dict[str, object]:
    named = {name for name, _ in options.shape}
    unnamed = (name for name in declared if name not in named)
    shapes: dict[str, object] = {}
    for name, shape in options.shape:
        name = next(unnamed, None) if name is None else name
        if name not in declared or name in shapes:
            raise UsageError(f"give --shape once for each of the model's inputs, {list(declared)}")
        shapes[name] = shape
    for name, sizes in declared.items():
        if name not in shapes and not all(isinstance(size, int) and size > 0 for size in sizes):
            raise UsageError(f"the input {name!r} is {sizes}; give its size with --shape")
    return {name: shapes.get(name, tuple(sizes)) for name, sizes in declared.items()}


def _plan(options: argparse.Namespace) -> None:
    model = (loaded := patches.first_model(options)).model
    if options.svg:
        read = [*loaded.files, options.machine, options.costs]
        check_spared([options.svg], filter(None, read), "--svg does not overwrite it")
    if options.pad_to_fit or options.full_size:
        model = fitted(model, options.pad_to_fit, options.full_size)
    if options.labels:
        finish = Finish(axes_of(model.get_inputs()[0]), labels=True)
        model = finished(model, tuple((port.name, finish) for port in model.get_outputs()))
    plan = model.plan(
        _shapes(options, {port.name: port.shape for port in model.get_inputs()}),
        **call_keywords(options, os.curdir),
        machine=options.machine,
        costs=options.costs,
        channels_last=options.channels_last,
        streamed=options.streamed,
        mesh=options.mesh,
    )
    if options.svg is None:
        print(json.dumps(plan.to_dict(), indent=2) if options.json else plan.report(options.full))
        return
    check_writable(options.svg)
    plan.to_svg(options.svg)

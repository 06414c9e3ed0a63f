"""`rowband convert`: turn the checkpoint of an upscaler into an ONNX file."""

import argparse
import os
import sys
from pathlib import Path

from rowband._cli.failures import Subparsers, UsageError
from rowband._io.staging import Staged
from rowband.machine.documents import identity


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "convert",
        help="turn a .pth or .safetensors upscaler into ONNX",
        description="Find a checkpoint's architecture with spandrel, export it with open sizes and "
        "check it against torch. Only weights are read: no code in the file is run.",
    )
    parser.add_argument("checkpoint", help="a .pth, .pt, .ckpt or .safetensors file")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the ONNX file (default: beside the checkpoint)"
    )
    parser.set_defaults(handler=_convert)


def _convert(options: argparse.Namespace) -> None:
    from rowband._importers.torch.checkpoints import onnx_file

    os.stat(options.checkpoint)
    output = options.output or str(Path(options.checkpoint).with_suffix(".onnx"))
    if identity(output) == identity(options.checkpoint):
        raise UsageError(f"{output} is the checkpoint itself; name another file with -o")
    if os.path.exists(output) and not options.output:
        raise UsageError(f"{output} exists; to replace it, name it with -o")
    with Staged(output) as staged:
        if sys.stderr.isatty():
            print("exporting, and checking against torch", file=sys.stderr)
        staged.unnamed().write(onnx_file(options.checkpoint))
        staged.commit()
    print(f"wrote {output}")

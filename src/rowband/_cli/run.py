"""`rowband run`: the options."""

import argparse

from rowband._cli import arguments, cluster
from rowband._cli.failures import Subparsers
from rowband._cli.folders import run
from rowband._cli.levels import DEPTHS

_DESCRIPTION = """\
Run a model on a picture, a map, a microscope's stack or an array, or on a
folder of them. A picture reaches the model upright, as gray or RGB from 0 to 1;
an array reaches it as it is. Files are streamed, whatever their size. An output
appears only when it is complete, so a failed run leaves an old one intact."""

_EXAMPLES = """\
examples:
  rowband run denoiser.onnx photo.jpg -o clean.png
  rowband run upscaler.onnx photos/ -o large/ --format webp --memory-limit 256MiB
  rowband run landcover.onnx scene.tif -o classes.tif --bands 3,2,1 --labels
  rowband run resnet.onnx cat.png -o scores.npy --mean .485,.456,.406 --std .229,.224,.225
  rowband run two.onnx left.npy --input right=right.npy -o depth=d.npy -o mask=m.png"""


def _quality(text: str) -> int:
    if (value := arguments.count(text)) > 100:
        raise argparse.ArgumentTypeError(f"{text!r} must be from 1 to 100")
    return value


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what the model is given").add_argument
    add(
        "--range",
        type=arguments.number,
        nargs=2,
        default=(0.0, 1.0),
        metavar=("BLACK", "WHITE"),
        help="the model's scale, such as 0 255 or -1 1 (default: 0 1)",
    )
    add(
        "--white",
        type=arguments.positive,
        metavar="VALUE",
        help="the value of white in the input, such as 4095 for 12 bits stored in 16 (default: "
        "the full depth of a picture; 1 for floats and arrays)",
    )
    add(
        "--mean",
        type=arguments.numbers,
        default=(0.0,),
        metavar="M[,M...]",
        help="subtract this next: one value, or one for each of the model's channels",
    )
    add(
        "--std",
        type=arguments.positives,
        default=(1.0,),
        metavar="S[,S...]",
        help="then divide by this",
    )
    add("--bgr", action="store_true", help="the model takes and gives blue first, as OpenCV does")
    add(
        "--gray",
        choices=("luma", "each"),
        help="run a one-channel model on a colour picture's brightness, or on each channel",
    )
    add(
        "--channels-last",
        action="store_true",
        help="array files are HWC or NHWC, not CHW or NCHW",
    )
    add(
        "--page",
        type=arguments.page,
        metavar="N|all|channels",
        help="of a file with several pages: page N, from 1; all, as a batch; or as channels",
    )
    add("--series", type=arguments.count, metavar="N", help="of an OME file with several, from 1")
    add(
        "--level",
        type=arguments.index,
        default=0,
        metavar="N",
        help="of a pyramid, from 0, the finest (default: 0)",
    )
    add(
        "--bands",
        type=arguments.counts,
        metavar="B[,B...]",
        help="the bands or channels to use, in this order, counted from 1",
    )
    add(
        "--input",
        dest="further_inputs",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="a further input of the model; the options above apply to it if it is a picture",
    )


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    title = "how a picture is written (an array takes the model's values as they are)"
    add = parser.add_argument_group(title).add_argument
    add(
        "--output-range",
        type=arguments.number,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="the scale of the model's result (default: that of --range)",
    )
    add("--denormalise", "--denormalize", action="store_true", help="first undo --mean and --std")
    add("--depth", choices=tuple(DEPTHS), help="bits per sample (default: the input's)")
    add("--drop-alpha", action="store_true", help="leave out the input's transparency")
    add("--keep-gray", action="store_true", help="a gray picture comes out of a colour model gray")
    add("--labels", action="store_true", help="write the number of each pixel's largest channel")
    add(
        "--quality",
        type=_quality,
        default=95,
        metavar="N",
        help="of JPEG, WebP and AVIF; WebP is lossless at 100 (default: 95)",
    )
    add(
        "--compression",
        type=str.lower,
        choices=("none", "deflate", "lzw", "zstd", "jpeg"),
        help="of a TIFF (default: deflate if the input is compressed)",
    )
    add(
        "--tile",
        type=arguments.index,
        metavar="N",
        help="the side of tiles or chunks, or 0 for strips (default: 256 for a compressed TIFF)",
    )
    add("--overviews", action="store_true", help="add smaller levels to a TIFF, for a GIS")


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a model on pictures or arrays",
        usage="%(prog)s MODEL INPUT... -o OUTPUT [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("model", metavar="MODEL", help="an .onnx, .pth or .safetensors file")
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help=".npy, .zarr, PNG, JPEG, TIFF, WebP, AVIF, HEIC, BMP or GIF, or a folder of them",
    )
    parser.add_argument(
        "-o",
        "--output",
        dest="outputs",
        action="append",
        required=True,
        metavar="OUTPUT",
        help=".npy, .zarr, .png, .jpg, .webp, .avif or .tif, or a folder; for a model with several "
        "outputs, NAME=FILE for each that is wanted",
    )
    parser.add_argument(
        "--format",
        type=lambda text: text.lower().lstrip("."),
        metavar="SUFFIX",
        help="of the results in a folder, such as webp or ome.tif (default: each input's own)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="in a folder, do not skip results that exist"
    )
    arguments.add_limits(parser)
    arguments.add_padding(parser)
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a progress bar (default: on a terminal)",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    _add_input_options(parser)
    _add_output_options(parser)
    cluster.add_options(parser)
    parser.set_defaults(handler=lambda options: run(options, cluster.spread(options)))

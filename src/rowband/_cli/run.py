"""`rowband run`: the options."""

import argparse
from typing import Any

from rowband._cli import arguments, cluster, patches
from rowband._cli.failures import Subparsers
from rowband._cli.folders import run
from rowband._cli.levels import DEPTHS

_DESCRIPTION = """\
Run a model on a picture, a map, a microscope's stack, a scan or an array, or on
a folder of them. A picture reaches the model upright, as gray or RGB from 0 to
1; a scan or an array reaches it as it is. Files are streamed, whatever their
size. An output appears only when it is complete, so a failed run leaves an old
one intact."""

_EXAMPLES = """\
examples:
  rowband run denoiser.onnx photo.jpg -o clean.png
  rowband run denoiser.onnx photos/ --then 4x.pth --scale 2 -o large/ --recursive --dry-run
  rowband run landcover.onnx B4.jp2 B3.jp2 B2.jp2 --stack --white 1e4 --labels -o classes.tif
  rowband run nuclei.onnx cells.ome.tif --percentiles 1,99.8 --sigmoid --threshold .5 -o mask.tif
  rowband run organs.onnx ct.nii.gz --patch 128x128x128 --mirror --labels -o organs.nii.gz
  rowband run resnet.onnx cat.png -o scores.npy --mean .485,.456,.406 --std .229,.224,.225
  rowband run two.onnx left.npy --input right=right.npy -o depth=d.npy -o mask=m.png"""


def _quality(text: str) -> int:
    if (value := arguments.count(text)) > 100:
        raise argparse.ArgumentTypeError(f"{text!r} must be from 1 to 100")
    return value


def _add_input_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what the model is given")
    add = group.add_argument
    add(
        "--stack",
        "--separate",
        action="store_true",
        help="the INPUTs are the bands of one image, in this order",
    )
    add(
        "--clip",
        type=arguments.number,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="first hold the file's own values between these, such as -1000 400 for a CT",
    )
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
        "the full depth of a picture; 1 for floats, scans and arrays)",
    )
    stretch = group.add_mutually_exclusive_group().add_argument
    stretch(
        "--percentiles",
        type=arguments.percentiles,
        metavar="LOW,HIGH",
        help="these percentiles of each channel of each image are black and white, such as 1,99.8",
    )
    stretch(
        "--zscore",
        action="store_true",
        help="each channel of each image gets a mean of 0 and a deviation of 1",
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
        help="array files have their channels last, as HWC, NHWC or DHWC",
    )
    add(
        "--voxel-order",
        type=arguments.voxel_order,
        metavar="AXES",
        help="in which the model sees a NIfTI or MGH file: xyz as in nibabel and MONAI (default: "
        "zyx, as in SimpleITK and nnU-Net)",
    )
    add(
        "--page",
        type=arguments.page,
        metavar="N|all|channels",
        help="of a file with several pages: page N, from 1; all, as a batch; or as channels",
    )
    add("--series", type=arguments.count, metavar="N", help="of a file with several, from 1")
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


def _add_steps(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("steps after the model, in this order")
    add = group.add_argument
    add(
        "--then",
        action="append",
        default=[],
        metavar="MODEL",
        help="a further model, on the result",
    )
    add(
        "--scale",
        type=arguments.positive,
        metavar="FACTOR",
        help="resample the result to this many times the input's size",
    )
    activation = group.add_mutually_exclusive_group().add_argument
    for name, what in ("softmax", "each pixel's channels"), ("sigmoid", "each value"):
        settings: dict[str, Any] = {"dest": "activation", "action": "store_const", "const": name}
        activation(f"--{name}", **settings, help=f"turn {what} into probabilities")
    add("--scores", metavar="FILE", help="also write the values that labels or a mask came from")
    decision = group.add_mutually_exclusive_group().add_argument
    decision(
        "--labels", action="store_true", help="write the number of each pixel's largest channel"
    )
    decision("--threshold", type=arguments.number, metavar="T", help="write 1 where over T, else 0")
    add(
        "--region",
        type=arguments.region,
        metavar="TOP,LEFT,HEIGHT,WIDTH",
        help="compute only this part of the result, given in the input's pixels; a 3-D model also "
        "takes FRONT,TOP,LEFT,DEPTH,HEIGHT,WIDTH",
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
    add(
        "--denormalise",
        "--denormalize",
        action="store_true",
        help="first undo --mean, --std, --percentiles and --zscore",
    )
    add("--depth", choices=tuple(DEPTHS), help="bits per sample (default: the input's)")
    add("--drop-alpha", action="store_true", help="leave out the input's transparency")
    add("--keep-gray", action="store_true", help="a gray picture comes out of a colour model gray")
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
    add("--overviews", action="store_true", help="add smaller levels to a TIFF or an OME-Zarr")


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
        help=".npy, .zarr, a picture, NIfTI, MGZ, any raster that GDAL reads, or a folder of them",
    )
    parser.add_argument(
        "-o",
        "--output",
        dest="outputs",
        action="append",
        required=True,
        metavar="OUTPUT",
        help=".npy, .zarr, .png, .jpg, .webp, .avif, .tif, .nii, .nii.gz or .mgz, or a folder; "
        "for a model with several outputs, NAME=FILE for each that is wanted",
    )
    parser.add_argument(
        "--format",
        type=lambda text: text.lower().lstrip("."),
        metavar="SUFFIX",
        help="of the results in a folder, such as webp or ome.tif (default: each input's own)",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="let OUTPUT replace an input; in a folder, do not skip results that exist",
    )
    parser.add_argument(
        "-r", "--recursive", action="store_true", help="take inner folders too, and keep their tree"
    )
    parser.add_argument(
        "-n",
        "--dry-run",
        action="store_true",
        help="print the time, memory and disk; write nothing",
    )
    parser.add_argument(
        "--profile", action="store_true", help="print the plan with each step's measured time"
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
    patches.add_options(parser)
    _add_steps(parser)
    _add_output_options(parser)
    cluster.add_options(parser)
    parser.set_defaults(handler=lambda options: run(options, cluster.spread(options)))

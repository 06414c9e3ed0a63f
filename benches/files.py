"""Real files through `rowband run`: the whole process's memory, and the time of writing.

Linux only. Each run has a fresh process. The inputs are made by their users' libraries.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from engines import onnx_bytes
from measuring import print_heading, print_row, verdict
from workloads import Conv

import rowband as rb
import rowband.io

PHOTOGRAPH = Path(__file__).resolve().parents[1] / "examples/astronaut.jpg"
THREADS = 2
SLACK_MIB = 150
SIZE = 8000, 8000
PHOTO_SIZE, PHOTO_LIMIT_MIB = (3000, 4000), 256
TIMED_SHARE = 10  # the upscaler is timed alone on one in so many of the photo's rows

# The command, and then its peak in KiB.
COMMAND = """
import sys
from rowband._cli import main
status = main()
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""


def scene(height: int, width: int, bands: int = 3) -> Any:
    """A photograph, repeated, with a sensor's noise. HWC."""
    from PIL import Image

    with Image.open(PHOTOGRAPH) as image:
        tile = np.asarray(image.resize((1999, 1001)))[..., np.arange(bands) % 3]
    noisy = tile + np.random.default_rng(0).normal(0, 2, tile.shape)
    tile = noisy.clip(0, 255).astype(np.uint8)[:height, :width]
    return np.pad(tile, ((0, height - len(tile)), (0, width - tile.shape[1]), (0, 0)), "symmetric")


def save_photo(path: Path, size: tuple[int, int] = SIZE, bands: int = 3) -> None:
    from PIL import Image

    Image.fromarray(scene(*size, bands)).save(path, quality=90, compress_level=1)


def save_map(path: Path, size: tuple[int, int] = SIZE, **options: Any) -> None:
    import rasterio

    bands = scene(*size, 4).transpose(2, 0, 1) * np.uint16(40)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    form = {"height": size[0], "width": size[1], "count": 4, "dtype": "uint16"}
    with rasterio.open(path, "w", compress="deflate", zlevel=1, **form, **place, **options) as file:
        file.write(bands)


def save_tiff(path: Path, size: tuple[int, int] = SIZE, **options: Any) -> None:
    import tifffile

    tifffile.imwrite(path, scene(*size), **options)


def save_stack(path: Path) -> None:
    import tifffile

    planes = np.broadcast_to(scene(2048, 2048).transpose(2, 0, 1), (2, 5, 3, 2048, 2048))
    options = {"compression": "zstd", "metadata": {"axes": "TZCYX"}, "photometric": "minisblack"}
    tifffile.imwrite(path, planes * np.uint16(16), **options)


def save_ome_zarr(path: Path) -> None:
    import zarr

    axes = [{"name": "c", "type": "channel"}, *({"name": a, "type": "space"} for a in "yx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    pixels = scene(*SIZE).transpose(2, 0, 1)
    group = zarr.create_group(path, attributes={"ome": ome})
    group.create_array("0", data=pixels, chunks=(1, 1024, 1024), dimension_names=list("cyx"))


def save_rows(path: Path) -> None:
    import zarr

    pixels = scene(4000, 4000).transpose(2, 0, 1) / np.float32(255)
    zarr.create_array(path, data=pixels, chunks=(3, 8, 4000))


class Case(NamedTuple):
    source: str
    save: Callable[[Path], None]
    result: str  # with any options
    model: str = "filter3"
    limit_mib: int = 128


PHOTO = partial(save_photo, size=PHOTO_SIZE)
SLIDE = partial(save_tiff, size=(8000, 16000), compression="jpeg", tile=(240, 240))
CASES = {
    "GeoTIFF, deflate tiles": Case(
        "tiles.tif", partial(save_map, tiled=True), "out.tif", "filter4"
    ),
    "GeoTIFF, deflate strips, no-data, overviews": Case(
        "strips.tif",
        partial(save_map, size=(4000, 8000), nodata=65535),
        "out.tif --overviews",
        "filter4",
        32,
    ),
    "GeoTIFF, 60,000 wide": Case(
        "wide.tif", partial(save_map, size=(512, 60_000), tiled=True), "out.tif", "filter4", 32
    ),
    "TIFF, LZW strips": Case("lzw.tif", partial(save_tiff, compression="lzw"), "out.tif --tile 0"),
    "JPEG slide": Case("slide.tif", SLIDE, "out.tif --compression jpeg"),
    "PNG": Case("in.png", save_photo, "out.png", limit_mib=32),
    "PNG with alpha": Case("alpha.png", partial(save_photo, bands=4), "out.png", limit_mib=32),
    "baseline JPEG": Case("in.jpg", save_photo, "out.jpg", limit_mib=32),
    "OME-TIFF, 10 planes": Case("in.ome.tif", save_stack, "out.ome.tif"),
    "OME-Zarr": Case("in.ome.zarr", save_ome_zarr, "out.ome.zarr"),
    "GeoTIFF to 64 labels": Case(
        "small.tif", partial(save_map, size=(3000, 3000)), "out.tif --labels", "classes", 64
    ),
    "zarr in chunks of 8 rows": Case("rows.zarr", save_rows, "out.zarr", limit_mib=16),
    "photo enlarged four times": Case("photo.jpg", PHOTO, "out.png", "enlarger", PHOTO_LIMIT_MIB),
}


def save_model(path: Path, layers: list[Conv], enlarges: bool) -> None:
    """The input plus a small correction, so that the result compresses as a photograph does."""
    from onnx import helper

    nodes, weights, last = [], {"scales": np.array([1, 1, 4, 4], np.float32)}, "x"

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for seed, layer in enumerate(layers):
        weights[f"w{seed}"] = layer.parameters(seed)[0] / (1 if layer.relu else 200)
        last = add("Conv", last, f"w{seed}", pads=[layer.padding] * 4)
        last = add("LeakyRelu", last) if layer.relu else last
    if enlarges:
        last = add("DepthToSpace", last, blocksize=4, mode="CRD")
    if enlarges or layers[0].inputs == layers[-1].outputs:
        last = add("Add", last, add("Resize", "x", "", "scales") if enlarges else "x")
    shape = ["n", layers[0].inputs, "h", "w"]
    path.write_bytes(onnx_bytes(nodes, {"x": shape}, {last: [None] * 4}, weights))


def save_models(folder: Path) -> None:
    for channels in 3, 4:
        layers = [Conv(channels, 8), Conv(8, channels, relu=False)]
        save_model(folder / f"filter{channels}.onnx", layers, False)
    save_model(folder / "classes.onnx", [Conv(4, 64, relu=False)], False)
    save_model(folder / "enlarger.onnx", [Conv(3, 8), Conv(8, 48, relu=False)], True)
    # The layers of Real-ESRGAN's smallest model.
    layers = [Conv(3, 64), *[Conv(64, 64)] * 16, Conv(64, 48, relu=False)]
    save_model(folder / "srvgg.onnx", layers, True)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(folder: Path, case: Case) -> tuple[int, float]:
    """The process's peak in bytes, and its seconds."""
    line = f"run -q {case.model}.onnx {case.source} -o {case.result} --threads {THREADS}"
    arguments = [
        sys.executable,
        "-c",
        COMMAND,
        *line.split(),
        f"--memory-limit={case.limit_mib}MiB",
    ]
    start = time.perf_counter()
    done = subprocess.run(arguments, cwd=folder, stdout=subprocess.PIPE, check=True)
    return int(done.stdout) << 10, time.perf_counter() - start


def prepared(folder: Path, case: Case) -> Case:
    if not (folder / case.source).exists():
        in_fresh_process(case.save, folder / case.source)
    return case


def memory(folder: Path, chosen: str) -> None:
    columns = ["file", "shape", "limit (MiB)", "peak (MiB)", "time (s)", f"limit + {SLACK_MIB} MiB"]
    print_heading(f"The whole process, from a file to one like it, {THREADS} threads", columns)
    for name, case in CASES.items():
        if chosen in name:
            peak_bytes, seconds = run(folder, prepared(folder, case))
            with rowband.io.open_image(folder / case.source) as image:
                shape = "x".join(map(str, image.shape))
            met = verdict(peak_bytes <= (case.limit_mib + SLACK_MIB) << 20)
            print_row([name, shape, case.limit_mib, peak_bytes >> 20, f"{seconds:.1f}", met])


def upscaling_seconds(folder: Path) -> float:
    """From memory to memory."""
    net = rb.load(folder / "srvgg.onnx")
    with rowband.io.open_image(folder / "photo.jpg") as photo:
        x = photo[:, : PHOTO_SIZE[0] // TIMED_SHARE] / np.float32(255)
    y = np.ones(net.plan(x.shape).output_shape, np.float32)
    start = time.perf_counter()
    net(x, out=y, threads=THREADS, memory_limit=PHOTO_LIMIT_MIB << 20)
    return TIMED_SHARE * (time.perf_counter() - start)


def writing(folder: Path) -> None:
    prepared(folder, CASES["photo enlarged four times"])
    upscaling = upscaling_seconds(folder)
    pixels = scene(*(4 * side for side in PHOTO_SIZE)).transpose(2, 0, 1)
    title = f"A 12-megapixel photo enlarged four times, {THREADS} threads"
    print_heading(title, ["part", "time (s)", "less than upscaling"])
    print_row([f"SRVGG alone, {TIMED_SHARE} times a share of the rows", f"{upscaling:.1f}", ""])
    for suffix in "png", "jpg", "tif":
        start, path = time.perf_counter(), folder / f"out.{suffix}"
        with rowband.io.create_image(path, pixels.shape, np.uint8, compression="deflate") as target:
            target[...] = pixels
        seconds = time.perf_counter() - start
        print_row([f"writing .{suffix} alone", f"{seconds:.1f}", verdict(seconds < upscaling)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("memory", "writing"), help="(default: both)")
    parser.add_argument("--only", default="", help="the files whose row's name has this text")
    parser.add_argument("--folder", type=Path, help="keep the files here, for another run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        folder.mkdir(exist_ok=True)
        save_models(folder)
        if options.part != "writing":
            memory(folder, options.only)
        if options.part != "memory":
            writing(folder)


if __name__ == "__main__":
    main()

"""Real files through `rowband run`: the whole process's memory, and the time of writing. Linux only.

Each run has a fresh process. The inputs are made by the libraries that users make them with.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from engines import onnx_bytes
from measuring import print_heading, print_row, status_bytes, verdict
from workloads import Conv

import rowband as rb
import rowband.io
from rowband import _cli

PHOTOGRAPH = Path(__file__).resolve().parents[1] / "examples/astronaut.jpg"
THREADS = 2
SLACK_MIB = 150
PHOTO_SIZE, PHOTO_LIMIT_MIB = (3000, 4000), 256


def scene(height: int, width: int, bands: int = 3) -> Any:
    """A photograph, repeated, with a sensor's noise. HWC."""
    from PIL import Image

    with Image.open(PHOTOGRAPH) as image:
        tile = np.asarray(image.resize((1999, 1001)))[..., np.arange(bands) % 3]
    noisy = tile + np.random.default_rng(0).normal(0, 2, tile.shape)
    sides = (0, height - len(tile)), (0, width - tile.shape[1]), (0, 0)
    return np.pad(noisy.clip(0, 255).astype(np.uint8), sides, "symmetric")


def save_photo(path: Path, size: tuple[int, int] = (10000, 10000), bands: int = 3) -> None:
    from PIL import Image

    Image.fromarray(scene(*size, bands)).save(path, quality=90, compress_level=1)


def save_map(path: Path, size: tuple[int, int] = (8000, 8000), **options: Any) -> None:
    import rasterio

    bands = scene(*size, 4).transpose(2, 0, 1) * np.uint16(40)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 5e6)}
    form = {"height": size[0], "width": size[1], "count": 4, "dtype": "uint16"}
    with rasterio.open(path, "w", compress="deflate", zlevel=1, **form, **place, **options) as file:
        file.write(bands)


def save_tiff(path: Path, size: tuple[int, int] = (10000, 10000), **options: Any) -> None:
    import tifffile

    tifffile.imwrite(path, scene(*size), **options)


def save_stack(path: Path) -> None:
    import tifffile

    planes = np.broadcast_to(scene(2048, 2048).transpose(2, 0, 1), (3, 8, 3, 2048, 2048))
    options = {"compression": "zstd", "metadata": {"axes": "TZCYX"}, "photometric": "minisblack"}
    tifffile.imwrite(path, planes * np.uint16(16), **options)


def save_ome_zarr(path: Path) -> None:
    import zarr

    axes = [{"name": "c", "type": "channel"}, *({"name": a, "type": "space"} for a in "yx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1]}]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": [level]}]}
    pixels = scene(10000, 10000).transpose(2, 0, 1)
    group = zarr.create_group(path, attributes={"ome": ome})
    group.create_array("0", data=pixels, chunks=(1, 1024, 1024), dimension_names=list("cyx"))


class Case(NamedTuple):
    source: str
    save: Callable[[Path], None]
    result: str  # with any options
    model: str = "filter3"
    limit_mib: int = 128


PHOTO = partial(save_photo, size=PHOTO_SIZE)
SLIDE = partial(save_tiff, size=(20000, 30000), compression="jpeg", tile=(240, 240))
CASES = {
    "GeoTIFF, deflate tiles": Case(
        "tiles.tif", partial(save_map, tiled=True), "out.tif", "filter4"
    ),
    "GeoTIFF, deflate strips, no-data, overviews": Case(
        "strips.tif", partial(save_map, nodata=0), "out.tif --overviews", "filter4"
    ),
    "GeoTIFF, 100,000 wide": Case(
        "wide.tif", partial(save_map, size=(1024, 100_000), tiled=True), "out.tif", "filter4", 32
    ),
    "TIFF, LZW strips": Case("lzw.tif", partial(save_tiff, compression="lzw"), "out.tif --tile 0"),
    "TIFF, one deflate strip": Case(
        "strip.tif", partial(save_tiff, compression="zlib", rowsperstrip=10000), "out.tif"
    ),
    "JPEG slide": Case("slide.tif", SLIDE, "out.tif --compression jpeg"),
    "PNG": Case("in.png", save_photo, "out.png", limit_mib=32),
    "PNG with alpha": Case("alpha.png", partial(save_photo, bands=4), "out.png", limit_mib=32),
    "baseline JPEG": Case("in.jpg", save_photo, "out.jpg", limit_mib=32),
    "OME-TIFF, 24 planes": Case("in.ome.tif", save_stack, "out.ome.tif"),
    "OME-Zarr": Case("in.ome.zarr", save_ome_zarr, "out.ome.zarr"),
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
    last = add("Add", last, add("Resize", "x", "", "scales") if enlarges else "x")
    shape = ["n", layers[0].inputs, "h", "w"]
    path.write_bytes(onnx_bytes(nodes, {"x": shape}, {last: [None] * 4}, weights))


def save_models(folder: Path) -> None:
    for channels in 3, 4:
        layers = [Conv(channels, 8), Conv(8, channels, relu=False)]
        save_model(folder / f"filter{channels}.onnx", layers, False)
    save_model(folder / "enlarger.onnx", [Conv(3, 8), Conv(8, 48, relu=False)], True)
    # The layers of Real-ESRGAN's smallest model.
    layers = [Conv(3, 64), *[Conv(64, 64)] * 16, Conv(64, 48, relu=False)]
    save_model(folder / "srvgg.onnx", layers, True)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(folder: Path, case: Case) -> tuple[int, float, str]:
    """The process's peak in bytes, the command's seconds, and its warnings."""
    line = f"run -q {case.model}.onnx {case.source} -o {case.result} --threads {THREADS}"
    start, said = time.perf_counter(), io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stderr(said):
        if _cli.main([*line.split(), "--memory-limit", f"{case.limit_mib}MiB"]):
            raise SystemExit(said.getvalue())
    return status_bytes("VmHWM"), time.perf_counter() - start, said.getvalue()


def prepared(folder: Path, case: Case) -> Case:
    if not (folder / case.source).exists():
        in_fresh_process(case.save, folder / case.source)
    return case


def memory(folder: Path, chosen: str) -> None:
    columns = ["file", "shape", "limit (MiB)", "peak (MiB)", "time (s)", f"limit + {SLACK_MIB} MiB"]
    print_heading(f"The whole process, from a file to one like it, {THREADS} threads", columns)
    for name, case in CASES.items():
        if chosen in name:
            peak_bytes, seconds, said = in_fresh_process(run, folder, prepared(folder, case))
            with (
                warnings.catch_warnings(action="ignore"),
                rowband.io.open_image(folder / case.source) as image,
            ):
                shape = "x".join(map(str, image.shape))
            met = verdict(peak_bytes <= (case.limit_mib + SLACK_MIB) << 20)
            met = "says that it cannot stream" if "cannot stream" in said else met
            print_row([name, shape, case.limit_mib, peak_bytes >> 20, f"{seconds:.0f}", met])


def computing_seconds(folder: Path) -> tuple[float, Any]:
    """From memory to memory. Gives the result too."""
    net = rb.load(folder / "srvgg.onnx")
    with rowband.io.open_image(folder / "photo.jpg") as photo:
        x = photo[...][None] / np.float32(255)
    y = np.ones(net.plan(x.shape).output_shape, np.float32)
    start = time.perf_counter()
    net(x, out=y, threads=THREADS, memory_limit=PHOTO_LIMIT_MIB << 20)
    seconds = time.perf_counter() - start
    return seconds, np.stack([(plane.clip(0, 1) * 255).round().astype(np.uint8) for plane in y[0]])


def writing(folder: Path) -> None:
    case = prepared(folder, Case("photo.jpg", PHOTO, "out.png", "srvgg", PHOTO_LIMIT_MIB))
    computing, pixels = computing_seconds(folder)
    title = f"A 12-megapixel photo enlarged four times by SRVGG, {THREADS} threads"
    print_heading(title, ["part", "time (s)", "less than computing"])
    print_row(["computing alone", f"{computing:.1f}", ""])
    for suffix in "png", "jpg", "tif":
        start, path = time.perf_counter(), folder / f"out.{suffix}"
        with rowband.io.create_image(path, pixels.shape, np.uint8, compression="deflate") as target:
            target[...] = pixels
        seconds = time.perf_counter() - start
        print_row([f"writing .{suffix} alone", f"{seconds:.1f}", verdict(seconds < computing)])
    print_row(["the command, to .png", f"{in_fresh_process(run, folder, case)[1]:.1f}", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("memory", "writing"), help="(default: both)")
    parser.add_argument("--only", default="", help="the files whose row's name has this text")
    parser.add_argument("--folder", type=Path, help="keep the 5 GB of files here, for another run")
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

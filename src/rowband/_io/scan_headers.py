"""Where the voxels of a NIfTI or MGH file lie, between its header and a `Stack`.

A stack follows crops and changes of size by its spacing and origin. Set against the voxel sizes in
the header that it came with, those give the map from new voxels to old, which each affine takes on.
"""

import math
from typing import Any

import numpy as np

from rowband._io.arrays import Array
from rowband._io.metadata import Stack
from rowband._io.units import LENGTHS, TIMES, converted
from rowband.machine.errors import FormatError, GeometryError, import_extra

# NIfTI's codes, which add up to its xyzt_units.
_LENGTH_CODES = {"m": 1, "mm": 2, "µm": 3}
_TIME_CODES = {"s": 8, "ms": 16, "µs": 24}
_LENGTH_BITS, _TIME_BITS = 0o7, 0o70

_LARGEST_NIFTI_1_SIDE = 32767
_NIFTI_KEPT = (
    *("dim_info", "xyzt_units", "toffset", "qform_code", "sform_code"),
    *("quatern_b", "quatern_c", "quatern_d"),
)
_MGH_KEPT = "tr", "flip_angle", "te", "ti"


def is_mgh(header: Any) -> bool:
    return header is not None and "Mdc" in header.keys()  # noqa: SIM118


def _zooms(header: Any) -> Array:
    """Along x, y and z."""
    return np.array(header["delta"] if is_mgh(header) else header["pixdim"][1:4], float)


def spacing_in(header: Any, voxel_order: str, path: str) -> dict[str, tuple[float, str | None]]:
    zooms = _zooms(header)
    length: str | None = "mm"
    time: str | None = "ms"
    if not (np.isfinite(header.get_best_affine()).all() and all(0 < n < math.inf for n in zooms)):
        raise FormatError(f"{path} is damaged: its affine or its voxel sizes are no proper numbers")
    if not is_mgh(header):
        header.get_qform(coded=True)  # which refuses a bad quaternion
        code = int(header["xyzt_units"])
        length, time = (
            {own: unit for unit, own in codes.items()}.get(code & bits)
            for codes, bits in ((_LENGTH_CODES, _LENGTH_BITS), (_TIME_CODES, _TIME_BITS))
        )
    sizes = dict(zip("xyz", zooms.tolist(), strict=True))
    spacing = {axis: (sizes[side], length) for axis, side in zip("ZYX", voxel_order, strict=True)}
    interval = float(header["tr"] if is_mgh(header) else header["pixdim"][4])
    has_time = math.prod(header.get_data_shape()[3:4]) > 1 and 0 < interval < math.inf
    return {**spacing, **({"T": (interval, time)} if has_time else {})}


def _length_unit(stack: Stack) -> str | None:
    """One that NIfTI has."""
    unit = stack.spacing.get("X", (1.0, None))[1]
    return unit if unit in _LENGTH_CODES else "µm" if unit in LENGTHS else None


def _movement(stack: Stack) -> Array:
    """From the stack's voxels to those of its header, or to lengths if it has none."""
    zooms = np.ones(3) if stack.header is None else _zooms(stack.header)
    matrix, wanted = np.eye(4), _length_unit(stack)
    for axis, side in zip("ZYX", stack.voxel_order, strict=True):
        (step, unit), at = stack.spacing.get(axis, (1.0, None)), "xyz".index(side)
        lengths = step, stack.origin.get(axis, 0.0)
        matrix[at, [at, 3]] = [converted(each, unit, wanted) / zooms[at] for each in lengths]
    return matrix


def affine_of(stack: Stack) -> Array:
    """From the numbers of a voxel along x, y and z to its place, in the stack's unit."""
    own = np.eye(4) if stack.header is None else stack.header.get_best_affine()
    return np.asarray(own @ _movement(stack))


def _interval(stack: Stack, wanted: str) -> float | None:
    step, unit = stack.spacing.get("T", (1.0, None))
    return step * TIMES[unit][1] / TIMES[wanted][1] if unit in TIMES else None


def _keep_forms(header: Any, old: Any, movement: Array) -> None:
    """Field by field, so that what has not moved keeps its bits."""
    for key in _NIFTI_KEPT:
        header[key] = old[key]
    header["pixdim"][:4] = old["pixdim"][0], *(_zooms(old) * movement.diagonal()[:3])
    if old["qform_code"]:
        for side, place in zip("xyz", old.get_qform() @ movement[:, 3], strict=False):
            header[f"qoffset_{side}"] = place
    if old["sform_code"]:
        header.set_sform(old.get_sform() @ movement)
    elif not old["qform_code"] and not np.array_equal(movement, np.eye(4)):
        header.set_sform(old.get_best_affine() @ movement)


def _nifti(nibabel: Any, shape: tuple[int, ...], stack: Stack) -> Any:
    old, (times, channels) = stack.header, shape[3:]
    before = (1, 1, 1) if old is None else tuple(old.get_data_shape())
    is_vector = channels > 1 and (times > 1 or len(before) > 4)
    if not is_vector:  # channels take the place of time, where most programs look for them
        shape = *shape[:3], times * channels
        least = len(before) if len(before) < 3 or before[3:] == (1,) else 3
        while len(shape) > least and shape[-1] == 1:
            shape = shape[:-1]
    is_large = isinstance(old, nibabel.Nifti2Header) or max(shape) > _LARGEST_NIFTI_1_SIDE
    header = (nibabel.Nifti2Header if is_large else nibabel.Nifti1Header)()
    header.set_data_shape(shape)
    header.set_data_offset(header.single_vox_offset)
    header.set_intent("vector" if is_vector else "none")
    if isinstance(old, nibabel.Nifti1Header):
        _keep_forms(header, old, _movement(stack))
        interval = old["pixdim"][4]
    else:
        code = "aligned" if old is None else "scanner"
        header.set_qform(affine_of(stack), code)
        header.set_sform(affine_of(stack), code)
        interval = _interval(stack, "s")
        codes = _LENGTH_CODES.get(_length_unit(stack) or "", 0), _TIME_CODES["s"] * bool(interval)
        header["xyzt_units"] = sum(codes)
    if times > 1 and interval is not None:
        header["pixdim"][4] = interval
    elif channels > 1:
        header["xyzt_units"] &= _LENGTH_BITS
    return header


def _mgh(nibabel: Any, shape: tuple[int, ...], stack: Stack, path: str) -> Any:
    if min(shape[3:]) > 1:
        raise GeometryError(f"{path} cannot hold both time points and channels; write .nii.gz")
    affine, frames = affine_of(stack), math.prod(shape[3:])
    affine[:3] *= converted(1, _length_unit(stack), "mm")
    form = np.broadcast_to(np.uint8(0), (*shape[:3], frames)[: 3 + (frames > 1)])
    header = nibabel.MGHImage(form, affine).header
    header["tr"] = _interval(stack, "ms") or 0
    for key in _MGH_KEPT if is_mgh(stack.header) else ():
        header[key] = stack.header[key]
    return header


def new_header(
    path: str, kind: str, shape: tuple[int, ...], dtype: np.dtype[Any], stack: Stack
) -> Any:
    """`shape` is x, y, z, time and channels. Nothing said of the old values is kept."""
    nibabel = import_extra("nibabel", "nibabel", f"writing {path}")
    header = _mgh(nibabel, shape, stack, path) if kind == "MGH" else _nifti(nibabel, shape, stack)
    try:
        header.set_data_dtype(dtype)
    except (nibabel.spatialimages.HeaderDataError, nibabel.freesurfer.mghformat.MGHError):
        raise GeometryError(f"{kind} cannot hold {dtype}; write .npy or .ome.zarr") from None
    return header

"""The suffixes of the formats that are written."""

import os

FORMATS = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".png": "PNG",
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".webp": "WebP",
    ".avif": "AVIF",
    ".tif": "TIFF",
    ".tiff": "TIFF",
    ".nii": "NIfTI",
    ".nii.gz": "NIfTI",
    ".mgh": "MGH",
    ".mgz": "MGH",
}


def split_suffix(path: str) -> tuple[str, str]:
    """As `os.path.splitext`, but .nii.gz is one suffix."""
    stem, suffix = os.path.splitext(path)
    inner_stem, inner = os.path.splitext(stem)
    return (inner_stem, inner + suffix) if (inner + suffix).lower() in FORMATS else (stem, suffix)

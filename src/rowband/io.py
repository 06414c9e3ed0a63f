"""Image files as array-likes, which a network reads and writes by regions."""

from rowband._io.image import Image, ImageWarning, StreamingWarning
from rowband._io.metadata import Georeference, Metadata, Stack
from rowband._io.sources import READ_SUFFIXES, open_image
from rowband._io.statistics import moments, percentiles
from rowband._io.targets import Target, create_image, format_of, output_files

__all__ = [
    "READ_SUFFIXES",
    "Georeference",
    "Image",
    "ImageWarning",
    "Metadata",
    "Stack",
    "StreamingWarning",
    "Target",
    "create_image",
    "format_of",
    "moments",
    "open_image",
    "output_files",
    "percentiles",
]

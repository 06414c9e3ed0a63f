"""Units of length and time, which each format spells in its own way. Inside, OME-XML's symbols."""

_PREFIXES = {
    "atto": ("a", 1e-18),
    "femto": ("f", 1e-15),
    "pico": ("p", 1e-12),
    "nano": ("n", 1e-9),
    "micro": ("µ", 1e-6),
    "milli": ("m", 1e-3),
    "centi": ("c", 1e-2),
    "deci": ("d", 1e-1),
    "": ("", 1.0),
    "hecto": ("h", 1e2),
    "kilo": ("k", 1e3),
}


def _prefixed(symbol: str, name: str) -> dict[str, tuple[str, float]]:
    return {own + symbol: (word + name, size) for word, (own, size) in _PREFIXES.items()}


# By symbol: the name that OME-Zarr uses, and the size in metres or seconds.
LENGTHS = _prefixed("m", "meter") | {
    "Å": ("angstrom", 1e-10),
    "in": ("inch", 0.0254),
    "ft": ("foot", 0.3048),
    "yd": ("yard", 0.9144),
    "mi": ("mile", 1609.344),
}
TIMES = _prefixed("s", "second") | {
    "min": ("minute", 60.0),
    "h": ("hour", 3600.0),
    "d": ("day", 86400.0),
}
_UNITS = LENGTHS | TIMES

# In ImageJ a unit is free text, and ASCII in the file.
_SPELLINGS = {name: symbol for symbol, (name, _) in _UNITS.items()}
_SPELLINGS |= {"um": "µm", "micron": "µm", "us": "µs", "usec": "µs", "msec": "ms", "sec": "s"}
_SPELLINGS |= {"hr": "h", "inche": "in", "a": "Å", "å": "Å"}
_IMAGEJ = {"µm": "um", "µs": "us", "Å": "angstrom", "s": "sec", "in": "inch"}


def unit_symbol(text: object) -> str | None:
    """A unit that is not known stays as it is written. Pixels are no unit."""
    name = str(text or "").strip().replace("\\u00B5", "µ").replace("\\u00C5", "Å")
    name = name.replace("\N{GREEK SMALL LETTER MU}", "µ").replace("\N{ANGSTROM SIGN}", "Å")
    word = name.lower().replace("metre", "meter")
    if word in ("", "pixel", "pixels", "px", "reference frame"):
        return None
    if name in _UNITS:
        return name
    return _SPELLINGS.get(word) or _SPELLINGS.get(word.removesuffix("s"), name)


def unit_name(symbol: str) -> str:
    return _UNITS[symbol][0] if symbol in _UNITS else symbol


def imagej_unit(symbol: str) -> str:
    escaped = (each if each.isascii() else f"\\u{ord(each):04X}" for each in symbol)
    return _IMAGEJ.get(symbol, "".join(escaped))


def converted(length: float, unit: str | None, wanted: str | None) -> float:
    """Unchanged, unless both are known units."""
    if unit == wanted or unit not in LENGTHS or wanted not in LENGTHS:
        return length
    return length * LENGTHS[unit][1] / LENGTHS[wanted][1]

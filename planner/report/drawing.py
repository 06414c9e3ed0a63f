"""The picture of a plan, from its `to_dict()`: memory at the top, then a panel for each stage."""

import html
import math
from collections.abc import Iterator

from rowband.machine.sizes import format_bytes
from rowband.planner.report.text import describe_arrays, describe_bands, describe_threads
from rowband.planner.wording import Summary, count, format_seconds, format_shape, printable

_WIDTH, _MARGIN, _LINE = 900, 20, 17
_MAP_SIDE, _MOST_MAP_LINES = 150, 40
_BAR_LEFT, _BAR_WIDTH = 150, 620
_INK, _FAINT, _PAPER = "#1f2933", "#66727f", "#f3f5f8"
_PARTS = {
    "band_bytes": ("bands", "#2f6fde"),
    "halo_bytes": ("carried rows", "#f0a030"),
    "stored_bytes": ("stored images", "#8a5cd0"),
    "other": ("scratch and regions", "#3aa88a"),
}
_THREAD_TINTS = ("#d5e3fb", "#d3eee5", "#fbe9cd", "#e7dcf7")


def _text(x: float, y: float, words: str, most: int = 120, style: str = "") -> str:
    words = printable(words)
    if len(words) > most:
        words = words[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return (
        f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{fill}"/>'
    )


def _memory(plan: Summary, y: float) -> Iterator[str]:
    stage = max(plan["stages"], key=lambda stage: stage["workspace_bytes"])
    sizes = {part: stage.get(part, 0) for part in _PARTS}
    sizes["other"] = stage["workspace_bytes"] - sum(sizes.values())
    whole = plan["layer_by_layer_bytes"]
    per_byte, x = _BAR_WIDTH / max(whole, plan["workspace_bytes"]), float(_BAR_LEFT)
    yield _text(_MARGIN, y + 12, "workspace")
    for index, (part, (label, colour)) in enumerate(_PARTS.items()):
        yield _box(x, y, max(sizes[part] * per_byte, sizes[part] > 0), 16, colour)
        x += max(sizes[part] * per_byte, sizes[part] > 0)
        yield _box(_BAR_LEFT + 170 * index, y + 49, 10, 10, colour)
        yield _text(_BAR_LEFT + 170 * index + 15, y + 58, f"{label} {format_bytes(sizes[part])}")
    yield _text(x + 8, y + 12, format_bytes(plan["workspace_bytes"]))
    yield _text(_MARGIN, y + 34, "layer by layer")
    yield _box(_BAR_LEFT, y + 22, whole * per_byte, 16, "#b8c0ca")
    yield _text(_BAR_LEFT + whole * per_byte + 8, y + 34, format_bytes(whole))


def _map_size(stage: Summary) -> tuple[float, float]:
    """Width and height, in the proportions of the stage's largest image."""
    if stage.get("whole"):
        return 0, 0
    rows, columns = max((layer["shape"][1:3] for layer in stage["layers"]), key=math.prod)
    zoom = min(_MAP_SIDE / max(rows, columns), 4)
    return max(columns * zoom, 24), max(rows * zoom, 24)


def _band_map(stage: Summary, x: float, y: float) -> Iterator[str]:
    """The stage's image, tinted by thread and ruled by strip and band, with one band marked."""
    if stage.get("whole"):
        return
    rows, columns = stage["extent"]
    width, height = _map_size(stage)
    band, strip = height * stage["band_rows"] / rows, width * stage["strip_columns"] / columns
    yield _box(x, y, width, height, _THREAD_TINTS[0])
    if not stage["shared_bands"] and stage["split"] in ("rows", "columns"):
        by_rows = stage["split"] == "rows"
        size = height * stage["piece_rows"] / rows if by_rows else strip
        length = height if by_rows else width
        size = max(size, length / _MOST_MAP_LINES)
        for piece in range(int(length / size + 0.999)):
            tint = _THREAD_TINTS[piece % stage["threads"] % len(_THREAD_TINTS)]
            start, extent = piece * size, min(size, length - piece * size)
            if by_rows:
                yield _box(x, y + start, width, extent, tint)
            else:
                yield _box(x + start, y, extent, height, tint)
    for line in range(1, stage["bands"], -(-stage["bands"] // _MOST_MAP_LINES)):
        yield _box(x, y + line * band, width, 0.6, "#ffffff")
    for line in range(1, stage["strips"], -(-stage["strips"] // _MOST_MAP_LINES)):
        yield _box(x + line * strip, y, 0.7, height, _FAINT)
    top = y + stage["bands"] // 3 * band
    yield _box(x, top, max(strip, 2), max(band, 2), _PARTS["band_bytes"][1])
    yield _text(x, y + height + 14, format_shape(stage["extent"]), style=f'fill="{_FAINT}"')


def _layers(stage: Summary, x: float, y: float) -> Iterator[str]:
    most_rows = max(layer["band_rows"] + layer["halo_rows"] for layer in stage["layers"])
    per_row = 110 / max(most_rows, 1)
    columns = (0, 135, 255, 455, 615)
    for left, heading in zip(
        columns, ("layer", "output", "algorithm", "band + halo rows", "time"), strict=True
    ):
        yield _text(x + left, y, heading, style=f'fill="{_FAINT}"')
    for layer in stage["layers"]:
        y += _LINE
        band, halo = layer["band_rows"] * per_row, layer["halo_rows"] * per_row
        yield _text(x, y, layer["name"], 19)
        yield _text(x + columns[1], y, format_shape(layer["shape"]), 17)
        yield _text(x + columns[2], y, " + ".join([layer["algorithm"], *layer["fused"]]), 30)
        yield _box(x + columns[3], y - 10, band, 11, _PARTS["band_bytes"][1])
        yield _box(x + columns[3] + band, y - 10, halo, 11, _PARTS["halo_bytes"][1])
        yield _text(
            x + columns[3] + band + halo + 5, y, f"{layer['band_rows']}+{layer['halo_rows']}"
        )
        yield _text(x + columns[4], y, format_seconds(layer["predicted_seconds"]))


def draw(plan: Summary) -> str:
    bold = 'font-weight="bold"'
    parts = [
        _text(_MARGIN, 28, describe_arrays(plan), 90, f'font-size="15" {bold}'),
        _text(
            _MARGIN,
            48,
            f"{format_seconds(plan['predicted_seconds'])} predicted on "
            f"{count(plan['threads'], 'thread')}, bound by {plan['binding_limit']}; "
            f"memory limit {format_bytes(plan['memory_limit'])}",
        ),
        *_memory(plan, 64),
    ]
    y = 140.0
    for number, stage in enumerate(plan["stages"], 1):
        notes = [
            f"stores {each['name']} ({format_bytes(each['bytes'])})" for each in stage["stores"]
        ]
        notes += [f"recomputes {count(len(stage['recomputes']), 'layer')}"] * bool(
            stage["recomputes"]
        )
        height = 56 + max(_map_size(stage)[1] + 4, _LINE * len(stage["layers"]))
        title = f"Stage {number}: {describe_bands(stage)}, {describe_threads(stage)}"
        parts += [
            _box(_MARGIN, y, _WIDTH - 2 * _MARGIN, height, _PAPER),
            _text(_MARGIN + 10, y + 20, title, style=bold),
            *_band_map(stage, _MARGIN + 10, y + 34),
            *_layers(stage, _MARGIN + _MAP_SIDE + 30, y + 44),
        ]
        y += height + 12
        if notes:
            parts.append(_text(_MARGIN + 10, y + 5, "; ".join(notes)))
            y += _LINE
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y + 8}" '
        f'viewBox="0 0 {_WIDTH} {y + 8}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="12" fill="{_INK}">\n'
        + "\n".join([_box(0, 0, _WIDTH, y + 8, "#ffffff"), *parts])
        + "\n</svg>\n"
    )

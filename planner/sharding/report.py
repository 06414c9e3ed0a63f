"""The printed report of a sharding, from its `to_dict()`."""

from collections.abc import Iterator, Mapping, Sequence

from rowband.machine.sizes import format_bytes
from rowband.planner.wording import Summary, aligned, count, format_seconds, format_shape, printable

_HEADINGS = ("worker", "piece", "halo", "memory", "traffic", "time")
_MOST_ROWS = 16


def _describe_splits(splits: Mapping[str, int]) -> str:
    named = [f"{axis} ({number})" for axis, number in splits.items() if number > 1]
    return f"split by {' and '.join(named)}" if named else "not split"


def _box(box: Sequence[Sequence[int]]) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def _halo(halo: Sequence[Sequence[int]], mapping: Sequence[int]) -> str:
    """Before and after the worker's own share, along each split axis."""
    pairs = zip(halo, mapping, strict=True)
    sides = [f"{before}+{after}" for (before, after), dimension in pairs if dimension >= 0]
    return ", ".join(sides) if any(map(any, halo)) else "none"


def _row(worker: Summary, mappings: Summary) -> tuple[str, ...]:
    place = ",".join(map(str, worker["coordinates"]))
    if worker["idle"]:
        return place, "idle", "", "", "", ""
    return (
        place,
        " ".join(map(_box, worker["piece"].values())),
        "; ".join(_halo(halo, mappings[name]) for name, halo in worker["halo"].items()),
        format_bytes(worker["memory_bytes"]),
        format_bytes(worker["traffic_bytes"]),
        format_seconds(worker["predicted_seconds"]),
    )


def _table(sharding: Summary) -> Iterator[str]:
    workers = sharding["workers"]
    shown = workers if len(workers) <= _MOST_ROWS else [*workers[: _MOST_ROWS - 2], workers[-1]]
    rows = [_row(worker, sharding["input_mappings"]) for worker in shown]
    lines = list(aligned([_HEADINGS, *rows], range(3, 6)))
    if len(shown) < len(workers):
        lines.insert(-1, f"... {len(workers) - len(shown)} more, all listed in to_dict()")
    yield from lines


def format_sharding(sharding: Summary) -> str:
    workers = sharding["workers"]
    idle = sum(worker["idle"] for worker in workers)
    mappings = (
        ", ".join(f"{printable(name)} {mapping}" for name, mapping in sharding[side].items())
        for side in ("input_mappings", "output_mappings")
    )
    lines = [
        f"mesh       {format_shape(sharding['mesh'])}, {count(len(workers), 'worker')}"
        + f" ({idle} idle)" * bool(idle)
        + f", {_describe_splits(sharding['splits'])}",
        f"mappings   {' -> '.join(mappings)}",
        f"memory     at most {format_bytes(max(each['memory_bytes'] for each in workers))} "
        "a worker, with its input, output and weights",
        f"traffic    {format_bytes(sharding['traffic_bytes'])} in all, and "
        f"{format_bytes(sharding['weight_bytes'])} of weights once to each worker",
        f"predicted  {format_seconds(sharding['predicted_seconds'])} for the slowest worker, "
        "without storage and scheduling",
        *(f"  {printable(note)}" for note in sharding["notes"]),
        *(
            f"  {each['operation']} of {printable(each['array'])} along mesh dimension "
            f"{each['mesh_dimension']}: {format_bytes(each['moved_bytes'])}"
            for each in sharding["repartitions"]
        ),
        *(f"  {line}" for line in _table(sharding)),
        *(
            f"  alternative: {_describe_splits(each['splits'])}: {each['relative_time']:.2f}x"
            for each in sharding["alternatives"]
        ),
    ]
    return "\n".join(lines)

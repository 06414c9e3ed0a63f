"""The printed report of a plan, from its `to_dict()`."""

from collections.abc import Iterator, Sequence

from rowband.machine.limits import Machine
from rowband.machine.sizes import format_bytes
from rowband.planner.wording import Summary, aligned, count, format_seconds, format_shape, printable

_HEADINGS = ("layer", "output", "algorithm", "band", "halo", "bytes")
_TIMES = "predicted_seconds", "measured_seconds"  # only a profile has both
_MOST_NAMES = 6

# A report of more lines is folded to its slowest stages, and to the slowest layers of those.
_MOST_LINES, _SHOWN_STAGES, _SHOWN_LAYERS = 60, 3, 6


def _price(part: Summary) -> str:
    return f"{_seconds([part])}, {format_bytes(part['workspace_bytes'])}"


def describe_bands(layout: Summary) -> str:
    if layout.get("whole"):
        return "sliding windows" if layout["windows"] else "whole arrays"
    return (
        f"{count(layout['bands'], 'band')} of {count(layout['band_rows'], 'row')}, "
        f"{count(layout['strips'], 'strip')} of {count(layout['strip_columns'], 'column')}"
    )


def describe_threads(layout: Summary) -> str:
    threads = count(layout["threads"], "thread")
    if layout["shared_bands"]:
        axis = "" if layout["split"] == "steps" else f" by {layout['split']}"
        return f"{threads} sharing each band{axis}"
    return threads if layout["threads"] == 1 else f"{threads} split by {layout['split']}"


def describe_arrays(plan: Summary) -> str:
    inputs, outputs = (
        ", ".join(f"{printable(name)} {format_shape(shape)}" for name, shape in plan[side].items())
        for side in ("inputs", "outputs")
    )
    return f"{inputs} -> {outputs}"


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(printable, names[:_MOST_NAMES])) + more


def _notes(layer: Summary) -> str:
    notes = [f"repartition to {layer['split']}"] * layer["repartition"]
    notes += ["recomputed"] * layer["recomputed"]
    if layer["alternatives"][1:]:
        best = layer["alternatives"][0]["seconds_per_image"]
        notes.append(
            "beat "
            + ", ".join(
                f"{other['algorithm']} {other['seconds_per_image'] / best:.2f}x"
                for other in layer["alternatives"][1:3]
            )
        )
    return "; ".join(notes)


def _slowest(parts: Sequence[Summary], shown: int | None) -> tuple[list[int], list[Summary]]:
    """The places of so many, in order, and the other parts."""
    places = sorted(range(len(parts)), key=lambda place: -_times([parts[place]])[-1])
    kept = places[:shown]
    return sorted(kept), [parts[place] for place in places[len(kept) :]]


def _times(parts: Sequence[Summary]) -> list[float]:
    return [sum(part[key] for part in parts) for key in _TIMES if key in parts[0]]


def _seconds(parts: Sequence[Summary]) -> str:
    return " predicted, ".join(map(format_seconds, times := _times(parts))) + " measured" * len(
        times[1:]
    )


def _row(layer: Summary) -> tuple[str, ...]:
    return (
        printable(layer["name"]),
        format_shape(layer["shape"]),
        printable(" + ".join([layer["algorithm"], *layer["fused"]])),
        str(layer["band_rows"]),
        str(layer["halo_rows"]),
        format_bytes(layer["band_bytes"] + layer["halo_bytes"]),
        *map(format_seconds, _times([layer])),
        _notes(layer),
    )


def _table(layers: Sequence[Summary], full: bool) -> Iterator[str]:
    places, rest = _slowest(layers, None if full else _SHOWN_LAYERS)
    times = ("predicted", "measured") if _TIMES[1] in layers[0] else ("time",)
    rows = [(*_HEADINGS, *times, "notes"), *(_row(layers[place]) for place in places)]
    if rest:
        rows.append((f"... {len(rest)} more", *[""] * 5, *map(format_seconds, _times(rest)), ""))
    return aligned(rows, range(3, len(_HEADINGS) + len(times)))


def _stage(stage: Summary, full: bool) -> Iterator[str]:
    if arrival := stage["arrival"]:
        if arrival["moved_bytes"]:
            yield (
                f"repartitions from {arrival['arriving_split']} to {stage['split']}: "
                f"{arrival['operation']} of {format_bytes(arrival['moved_bytes'])}, "
                f"{format_seconds(arrival['seconds'])}"
            )
        else:
            yield f"keeps the arriving split ({arrival['arriving_split']})"
    if stage["region"]:
        yield f"reads and writes regions of {format_shape(stage['region'])}"
    if stage["recomputes"]:
        yield f"recomputes {_names(stage['recomputes'])} instead of storing"
    yield from _table(stage["layers"], full)
    if stage["stores"]:
        stores = [
            f"{each['name']} ({format_bytes(each['bytes'])}{' in scratch' * each['in_scratch']})"
            for each in stage["stores"]
        ]
        yield f"stores {_names(stores)}"
    for other in stage["alternatives"] if full else ():
        yield (f"alternative: {describe_threads(other)}, {describe_bands(other)}: {_price(other)}")


def _stages(stages: Sequence[Summary], full: bool) -> Iterator[str]:
    places, rest = _slowest(stages, None if full else _SHOWN_STAGES)
    for place in places:
        stage = stages[place]
        layout = f"{describe_bands(stage)}, {describe_threads(stage)}"
        yield from ("", f"stage {place + 1}: {layout}: {_price(stage)}")
        yield from (f"  {line}" for line in _stage(stage, full))
    if rest:
        yield from ("", f"... {count(len(rest), 'more stage')}: {_seconds(rest)}")
    if not full:
        yield from ("", "These are the slowest. --full, or report(full=True), shows all.")


def format_report(plan: Summary, sharding: str, full: bool) -> str:
    whole = plan["layer_by_layer_bytes"]
    lines = [
        f"plan       {describe_arrays(plan)}",
        f"machine    {Machine.from_dict(plan['machine'])}",
        f"workspace  {format_bytes(plan['workspace_bytes'])} "
        f"(limit {format_bytes(plan['memory_limit'])})"
        + (f"; layer by layer would need {format_bytes(whole)}" if whole else ""),
        f"beside it  weights {format_bytes(plan['weight_bytes'])}, "
        f"output {format_bytes(plan['output_bytes'])}",
        f"predicted  {format_seconds(plan['predicted_seconds'])} on "
        f"{count(plan['threads'], 'thread')}, bound by {plan['binding_limit']}",
    ]
    if "measured_seconds" in plan:
        lines.append(f"measured   {format_seconds(plan['measured_seconds'])}")
    if plan["scratch_bytes"]:
        lines.insert(3, f"scratch    {format_bytes(plan['scratch_bytes'])} on disk")
    if plan["precision"] == "fast":
        kinds = [layer["precision"] for stage in plan["stages"] for layer in stage["layers"]]
        lines.append(f"precision  fast: {count(kinds.count('int16'), 'step')} in int16")
    if sharding:
        lines += ["", sharding, "", "Each worker runs these stages; times are for all together."]
    stages = list(_stages(plan["stages"], True))
    if not full and len(stages) > _MOST_LINES:
        stages = list(_stages(plan["stages"], False))
    return "\n".join(lines + stages)

"""The parts of a plan in JSON's types. The printed report and the picture are made from this."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from rowband.planner.geometry import ceil_div
from rowband.planner.kernels.specs import ARITHMETIC_NAMES
from rowband.planner.schedule.schedules import Schedule
from rowband.planner.schedule.tuning import Stage
from rowband.planner.sharding.mesh import mapping_of_split
from rowband.planner.sharding.repartition import between_threads
from rowband.planner.wholes import WholePlan

_TRANSFERS = ("load", "store", "relayout")


def _layers(stage: Stage, schedule: Schedule, passes: int, done: set[int]) -> Iterator[Any]:
    """`done` has the steps that earlier stages computed."""
    tiling, splits = stage.tiling, stage.price.by_channels
    carries = stage.model.rows.bands(tiling.band_rows) if tiling.band_rows else []
    for index, (step, buffer) in enumerate(
        zip(stage.model.steps, stage.memory.buffers, strict=True)
    ):
        method, spec, split = step.method, step.spec, tiling.split
        if tiling.team_size > 1:
            split = "channels" if splits[index] else "rows"
        algorithm, computes = method.label, method.name not in _TRANSFERS
        if not computes and not method.is_store:
            algorithm += " planar" if method.planar else " interleaved"
        yield {
            "name": step.name,
            "kind": "layer" if computes else method.name,
            "shape": list(step.shape)[: 3 + schedule.request.is_volume],
            "algorithm": algorithm,
            "precision": ARITHMETIC_NAMES[method.arithmetic],
            "fused": ["residual"] * spec.has_residual
            + ([spec.activation.label] if spec.activation else []),
            "band_rows": buffer.band_rows,
            "halo_rows": min(carries[index].carried, buffer.ring_rows) if carries else 0,
            "columns": buffer.columns,
            "band_bytes": 4 * buffer.row_stride * buffer.band_rows,
            "halo_bytes": 4 * buffer.row_stride * buffer.ring_rows,
            "split": split,
            "repartition": any(splits[source] != splits[index] for source in step.sources),
            "recomputed": computes and step.image in done,
            "predicted_seconds": stage.price.step_seconds[index] * passes,
            "alternatives": [
                {"algorithm": name, "seconds_per_image": seconds}
                for name, seconds in (schedule.network.alternatives(step.image) if computes else ())
            ],
        }


def _tiling(stage: Stage, passes: int, stored_bytes: int) -> dict[str, Any]:
    tiling = stage.tiling
    band_rows = tiling.band_rows or tiling.piece_rows
    return {
        "band_rows": band_rows,
        "bands": ceil_div(stage.model.rows.extent, band_rows),
        "strip_columns": tiling.strip_columns,
        "strips": ceil_div(stage.model.columns.extent, tiling.strip_columns),
        "piece_rows": tiling.piece_rows,
        "threads": tiling.threads,
        "shared_bands": tiling.team_size > 1,
        "split": tiling.split,
        "predicted_seconds": stage.seconds * passes,
        "workspace_bytes": stored_bytes + stage.size_bytes,
    }


def _arrival(stage: Stage) -> dict[str, Any] | None:
    if not stage.arriving_split:
        return None
    return {
        "arriving_split": stage.arriving_split,
        "operation": between_threads(stage.arriving_split, stage.split),
        "moved_bytes": stage.moved_bytes,
        "seconds": stage.moving_seconds,
    }


def _band_stages(schedule: Schedule, held_bytes: int) -> Iterator[dict[str, Any]]:
    outcome, done = schedule.outcome, set[int]()
    passes = ceil_div(schedule.request.images, outcome.pass_images)
    for number, (stage, section) in enumerate(zip(outcome.stages, outcome.sections, strict=True)):
        stored_bytes, region = held_bytes + outcome.tops[number], stage.region
        layers = list(_layers(stage, schedule, passes, done))
        done.update(section.computed)
        stored = map(outcome.stored.__getitem__, section.stored)
        others = schedule.alternatives[number] if schedule.alternatives else ()
        yield {
            "extent": [stage.model.rows.extent, stage.model.columns.extent],
            **_tiling(stage, passes, stored_bytes),
            "split": stage.split,
            "mapping": mapping_of_split(stage.split),
            "band_bytes": stage.tiling.teams * stage.memory.band_bytes,
            "halo_bytes": stage.tiling.teams * stage.memory.ring_bytes,
            "stored_bytes": stored_bytes,
            "region": [region.rows, region.columns] if region else None,
            "arrival": _arrival(stage),
            "stores": [
                {"name": image.name, "bytes": image.size_bytes, "in_scratch": image.in_file}
                for image in stored
            ],
            "recomputes": [layer["name"] for layer in layers if layer["recomputed"]],
            "layers": layers,
            "alternatives": [
                _tiling(other, passes, stored_bytes)
                for other in others
                if other.tiling is not stage.tiling
            ],
        }


def _whole_stage(members: Sequence[tuple[WholePlan, int]]) -> dict[str, Any]:
    """With the keys of a band stage, so that one report serves both."""
    layers = [
        {
            "name": plan.name,
            "kind": "whole",
            "shape": list(plan.shape),
            "algorithm": plan.algorithm,
            "precision": plan.precision,
            **dict.fromkeys(("band_rows", "halo_rows", "columns", "halo_bytes"), 0),
            **{"fused": [], "alternatives": [], "repartition": False, "recomputed": False},
            "band_bytes": plan.result_bytes + plan.workspace_bytes,
            "split": "nothing",
            "predicted_seconds": plan.predicted_seconds,
        }
        for plan, _ in members
    ]
    peak, held = max(members, key=lambda member: member[0].workspace_bytes + member[1])
    return {
        "whole": True,
        "windows": peak.blended_bytes > 0,
        "extent": [1, 1],
        **dict.fromkeys(("band_rows", "bands", "strip_columns", "strips", "piece_rows"), 1),
        **{"band_bytes": 0, "halo_bytes": 0, "region": None, "arrival": None},
        **{"stores": [], "recomputes": [], "alternatives": [], "shared_bands": False},
        "threads": max(plan.threads for plan, _ in members),
        "split": "its kernels",
        "stored_bytes": held,
        "workspace_bytes": held + peak.workspace_bytes,
        "predicted_seconds": sum(plan.predicted_seconds for plan, _ in members),
        "layers": layers,
    }


def _kind(part: Schedule | WholePlan) -> tuple[bool, int]:
    return (True, part.blended_bytes) if isinstance(part, WholePlan) else (False, 0)


def summarise_parts(
    parts: Sequence[Schedule | WholePlan], held_bytes: Sequence[int]
) -> Iterator[dict[str, Any]]:
    """As stages. Operators on whole arrays that follow one another make one."""
    members: Any = zip(parts, held_bytes, strict=True)
    for (whole, _), group in itertools.groupby(members, lambda each: _kind(each[0])):
        if whole:
            yield _whole_stage(list(group))
        for schedule, held in () if whole else group:
            yield from _band_stages(schedule, held)


def add_measured(plan: dict[str, Any], seconds: Sequence[float]) -> dict[str, Any]:
    """`seconds` are those of its stages' layers, in order."""
    each = iter(seconds)
    for stage in plan["stages"]:
        for layer in stage["layers"]:
            layer["measured_seconds"] = next(each)
        stage["measured_seconds"] = sum(layer["measured_seconds"] for layer in stage["layers"])
    return plan | {"measured_seconds": sum(seconds)}
